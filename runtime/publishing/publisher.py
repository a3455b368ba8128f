"""Publishing, from any process. It appends to the outbox and wakes a worker, so it needs no running cluster."""

import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self
from uuid import UUID

from restante.runtime.messages.chunks import Chunker
from restante.runtime.messages.codec import Codecs
from restante.runtime.messages.drafts import Accepted, Draft, Drafter
from restante.runtime.messages.keys import MAX_KEY_BYTES
from restante.runtime.messages.timing import due_time
from restante.runtime.messages.trace_marks import current_origin
from restante.runtime.ports.outbox import OutboxWriter, open_outbox
from restante.runtime.processes import loading
from restante.runtime.publishing import sql_outbox, webhooks
from restante.runtime.publishing.calls import Call, Progress, Registration
from restante.runtime.publishing.decoding import Decoding
from restante.runtime.publishing.framework_outbox import FrameworkOutbox
from restante.runtime.publishing.sql_detour import Detour
from restante.runtime.scheduling.layout import Layout
from restante.runtime.scheduling.pool import KeyLane, Worker
from restante.runtime.store import deliveries, ids, opening, registered_keys, schedule
from restante.runtime.store.folder import Folder
from restante.runtime.store.outbox import Outbox
from restante.runtime.store.unformed import Received
from restante.topology.app import Topology
from restante.topology.classes import Deletion
from restante.topology.errors import InvalidMessage, UsageError, WouldOvertake, brief
from restante.topology.validation import validate

if TYPE_CHECKING:
    from restante.runtime.publishing.remote import Remote


class Publisher:
    """Publishes the messages of one source. Whatever a call has accepted is on disk when it returns.

    It is safe to share between threads, and to use after a fork. A call raises `InvalidMessage` for a message that does
    not fit its class, and `StoreFull` when there is no room for it.

    With `url` and `token` it needs no data folder, and sends each call to a cluster's HTTP API. It retries for
    `timeout` seconds, and no retry publishes twice.
    """

    _framework: FrameworkOutbox | None = None

    def __init__(
        self, app: Topology, source: str, *, url: str | None = None, token: str | None = None, timeout: float = 30
    ) -> None:
        loading.refuse_while_importing("Publisher")
        self._set_up(app, source, url, token, timeout)
        self._framework = FrameworkOutbox.of(app.name, self._source)
        self._open_store()

    @classmethod
    def unopened(cls, app: Topology, source: str, url: str | None, token: str | None, timeout: float) -> Self:
        """For `AsyncPublisher`: it touches neither the data folder nor the network until its first commit."""
        publisher = cls.__new__(cls)
        publisher._set_up(app, source, url, token, timeout)
        publisher._refuse_framework("An AsyncPublisher", "call a Publisher through sync_to_async")
        return publisher

    @classmethod
    def within(
        cls, app: Topology, folder: Folder, source: str, clock: Callable[[], float], *, is_patient: bool = False
    ) -> Self:
        """For Restante's own use, on a topology that is known to be valid and a folder that its cluster reads.

        `is_patient` says that the cluster runs beside the caller, who may thus wait for it.
        """
        publisher = cls.__new__(cls)
        publisher._bind(app, folder, source, clock)
        publisher._open_store()
        if detour := publisher._detour:
            detour.is_folder_read, detour.is_patient = True, is_patient
        return publisher

    def _bind(self, app: Topology, folder: Folder, source: str, clock: Callable[[], float]) -> None:
        self._app = app
        self._source = app.source_named(source)
        self._folder = folder
        self._clock = clock
        self._layout = Layout(app)
        self._outbox: Outbox | None = None
        self._writer: OutboxWriter | None = None
        self._detour: Detour | None = None
        self._remote: Remote | None = None
        self._is_closed = False
        self.drafter = Drafter(Codecs(app), source)
        if self._source.database:
            self._writer = open_outbox(self._source.database, sql_outbox.reader_name(app.name, source))
            self._detour = Detour(app, source, folder, self._writer, clock) if self._source.has_outbox else None

    def _set_up(self, app: Topology, source: str, url: str | None, token: str | None, timeout: float) -> None:
        validate(app)
        source = getattr(source, "name", source)
        if app.bus and source in app.whole.sources:
            app = app.at(app.whole.sources[source].node)
        self._bind(app, Folder(app.data_dir), source, time.time)
        if url is not None or token is not None:
            self._refuse_framework("A call to url=", "leave url= out, since the database is all that it needs")
            from restante.runtime.publishing.remote import Remote  # only then is the HTTP client loaded

            self._remote = Remote(app.name, source, self.drafter, url, token, timeout)

    def _refuse_framework(self, what: str, way_out: str) -> None:
        if self._source.database and self._source.database.framework:
            raise UsageError(f"{what} could not join the atomic() of source {self._source.name!r}; {way_out}.")

    def _open_store(self) -> None:
        if not (self._source.database or self._remote):  # such a program may run where there is no data folder
            self._opened()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        self._outbox, self._detour, self._is_closed = None, None, True
        if self._remote:
            self._remote.close()

    def publish(
        self,
        message: Any,
        *,
        at: datetime | None = None,
        after: timedelta | None = None,
        id: str | int | UUID | None = None,
        db: Any = None,
    ) -> bool:
        """Returns False, and publishes nothing, if the source has accepted this `id` (or `once` key) before.

        With `db`, a connection or session on the source's database, the message commits or rolls back with that
        transaction. Duplicates are then recognised later, and the result is always True. Without `db`, such a source's
        message goes through its database as well until a cluster has read the data folder here, and while earlier ones
        wait there. On a Django source, `db` is by default Django's connection.

        With `at`, a datetime with a time zone, or `after`, counted from this call, the message is scheduled. It is sent
        once, never early, and at once if that time has passed. It takes its place in its object's order only then, and
        until then `cancel` can call it off. Its `id` is checked now, and stays known after a cancel.
        """
        return not self._deliver(self.call_for(message, id, self.due_time(at, after)), db).duplicates

    def publish_many(
        self, messages: Iterable[Any], *, at: datetime | None = None, after: timedelta | None = None, db: Any = None
    ) -> int:
        """Publishes any iterable, a few thousand messages to a commit, and returns how many were new.

        If it raises, the messages before some point are published and the rest are not. The error says how many.
        With `at` or `after` all get one due time, at which they are sent in their order.
        """
        return self.publish_stream(messages, self.due_time(at, after), db)

    def publish_stream(self, messages: Iterable[Any], due: float | None, db: Any = None) -> int:
        with Progress() as progress:
            for chunk in self.chunker().cut(messages):
                progress.add(len(chunk), len(self._deliver(Call(self.drafter.drafts(chunk, None, due)), db).duplicates))
        return progress.new

    def delete(
        self,
        cls: type | str,
        key: Any,
        *,
        version: Any = None,
        at: datetime | None = None,
        after: timedelta | None = None,
        id: str | int | UUID | None = None,
        db: Any = None,
    ) -> bool:
        """Publishes the delete of an object. A composite key is a tuple. A class with `version=` needs `version`.

        It leaves the object's scheduled messages as they are; `cancel` removes those.
        """
        return self.publish(Deletion(cls, key, version), at=at, after=after, id=id, db=db)

    def cancel(self, cls: type | str, key: Any, *, db: Any = None) -> int | None:
        """Cancels the messages that this source has scheduled for an object so far, and returns how many.

        A cancel that commits before the due time wins, even while no cluster runs. A later one wins only if the
        message has not been sent yet. The key of a cancelled `once` message may be published again.

        With `db` it commits with that transaction, in order with what is published there. Whenever a call goes through
        the source's database, the count is not known yet, and the result is None.
        """
        return self._deliver(self.call_to_cancel(cls, key), db).cancelled.get(0)

    def register(self, cls: type | str, *keys: Any, db: Any = None) -> None:
        """Notes that objects changed. The source's former builds their messages, from their state at that time."""
        self._deliver(self.call_for_keys(cls, keys), db)

    def chunker(self) -> Chunker:
        """A request has a limit on its size, so for that every message is measured."""
        return Chunker(step=1) if self._remote else Chunker()

    def due_time(self, at: datetime | None, after: timedelta | None) -> float | None:
        return due_time(at, after, self._clock)

    def call_for(self, message: Any, id_: Any, due: float | None = None) -> Call:
        return Call(self.drafter.drafts([message], _checked_ids(id_), due))

    def call_to_cancel(self, cls: type | str, key: Any) -> Call:
        return Call([self.drafter.cancel(cls, [key])])

    def call_for_keys(self, cls: type | str, keys: Sequence[Any]) -> Call:
        codec, source = self.drafter.codec(cls), self._source.name
        if codec.name not in self._source.formed:
            raise InvalidMessage(
                f"Source {source!r} has no former for {codec.name}; declare one with @source.former({codec.name})."
            )
        return Call((), [Registration(codec.name, codec.keys(keys), current_origin())])

    def commit(self, call: Call) -> Accepted:
        if self._remote:
            self._check_open()
            return self._remote.commit(call)
        return self.accept_all([call.drafts] if call.drafts else [], None, call.registrations)

    async def write_async(self, db: Any, call: Call) -> None:
        await self._required_writer().write_async(db, sql_outbox.new_nonce(), self._row_of(call))

    def accept(self, chunks: Iterable[Sequence[Draft]], request: tuple[str, bytes] | None = None) -> list[int]:
        """As `accept_all`, for messages alone. Returns the positions of the duplicates."""
        return self.accept_all(chunks, request).duplicates

    def accept_all(
        self,
        chunks: Iterable[Sequence[Draft]],
        request: tuple[str | bytes, bytes] | None = None,
        registrations: Sequence[Registration] = (),
    ) -> Accepted:
        """Commits drafts, all or none. For Restante's own front ends.

        `request` is a key and a digest. If that key was accepted before, all the drafts are duplicates; or, if it is a
        remote publisher's, which is bytes, those that were the first time.
        """
        if detour := self._needed_detour():
            if request:  # only the folder knows its key
                raise WouldOvertake("Earlier messages of the source wait in its SQL outbox; try again.")
            return Accepted(detour.accept(chunks, [(each.name, each.keys) for each in registrations]), {})
        outbox, accepted, done = self._opened(), Accepted([], {}), 0
        key, digest = request or (None, b"")
        workers: set[Worker] = set()
        with outbox.node.write() as txn:
            if isinstance(key, str) and not outbox.remember_request(txn, key, digest, self._clock()):
                return Accepted(list(range(sum(len(draft.frame) for drafts in chunks for draft in drafts))), {})
            if isinstance(key, bytes) and (earlier := ids.earlier_answer(txn, outbox.source, key, digest)) is not None:
                return earlier
            for drafts in chunks:
                duplicates, cancelled = outbox.append(txn, drafts, self._clock())
                accepted.duplicates.extend(done + at for at in duplicates)
                accepted.cancelled.update((done + at, count) for at, count in cancelled.items())
                done += sum(len(draft.frame) for draft in drafts)
                workers.update(map(self._next_worker, drafts))
            for name, keys, origin in registrations:
                outbox.require_room(txn, 64 * len(keys))
                lanes = registered_keys.register(txn, KeyLane(outbox.source, name), keys, self._clock(), origin=origin)
                workers.update(map(self._layout.former, lanes))
            if isinstance(key, bytes):
                ids.keep_answer(txn, outbox.source, key, digest, accepted, self._clock())
        for worker in workers:
            self._folder.ring(worker)
        return accepted

    def _next_worker(self, draft: Draft) -> Worker:
        if draft.timing is None:
            return self._layout.sending.worker_for((self._source.name, draft.frame.label.name))
        return schedule.worker_for(self._layout, self._source.name)

    def accept_received(self, received: Received) -> BaseException | None:
        """Commits a delivery's messages, or else its bytes as failed, and returns why. For Restante's own use."""
        if detour := self._needed_detour():
            detour.accept_received(received)
            return None
        outbox = self._opened()
        decoded = webhooks.decode_here(Decoding(self._app, outbox.source, self.drafter), received, self._folder.run)
        with outbox.node.write() as txn:
            deliveries.accept(txn, outbox, [decoded], self._clock())
        for name in {draft.frame.label.name for draft in decoded.drafts}:
            self._folder.ring(self._layout.sending.worker_for((outbox.source, name)))
        return decoded.error

    def scratch_folder(self) -> Path:
        """A folder for a front end's temporary files. It is on the store's disk if the messages will go there."""
        is_unread = self._detour and not self._detour.is_folder_read and self._needed_detour()
        return Path(tempfile.gettempdir()) if is_unread else self._folder.prepare().run

    def _needed_detour(self) -> Detour | None:
        self._check_open()
        return self._detour if self._detour and self._detour.is_needed() else None

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("This Publisher is closed; make a new one.")

    def _deliver(self, call: Call, db: Any) -> Accepted:
        if self._framework:
            self._check_open()
            self._framework.write(db, self._row_of(call))
        elif db is None:
            return self.commit(call)
        else:
            self._required_writer().write(db, sql_outbox.new_nonce(), self._row_of(call))
        return Accepted([], {})

    def _required_writer(self) -> OutboxWriter:
        if self._writer is None:
            raise UsageError(
                f"db= needs a source with a database; write app.source({self._source.name!r}, database=URL)."
            )
        return self._writer

    def _opened(self) -> Outbox:
        self._check_open()
        if self._outbox is None:
            app = self._app
            node = opening.open_node(self._folder.prepare(), app.max_bytes)
            self._outbox = Outbox(node, app, self._source.name)
        return self._outbox

    def _row_of(self, call: Call) -> bytes:
        return sql_outbox.encode(call.drafts, [(each.name, each.keys) for each in call.registrations], self._clock())


def _checked_ids(id_: Any) -> list[Any] | None:
    if id_ is None:
        return None
    if isinstance(id_, UUID):
        text = str(id_)
    elif isinstance(id_, int) and not isinstance(id_, bool):
        text = int.__repr__(id_)  # an enum's own text may be its name
    else:
        text = str.__str__(id_) if isinstance(id_, str) else ""
    with suppress(UnicodeEncodeError):
        if 0 < len(text.encode()) <= MAX_KEY_BYTES:
            return [text]
    raise InvalidMessage(f"id= is {brief(id_)}; give a whole number, a UUID, or text of 1 byte to 4 KiB in UTF-8.")
