"""Publishing, from any process. It appends to the outbox and wakes a worker, so it needs no running cluster."""

import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self
from uuid import UUID

from restante.runtime.messages.codec import Codecs
from restante.runtime.messages.drafts import Draft, Drafter
from restante.runtime.messages.keys import MAX_KEY_BYTES
from restante.runtime.messages.trace_marks import current_origin
from restante.runtime.ports.outbox import OutboxWriter, open_outbox
from restante.runtime.processes import loading
from restante.runtime.publishing import sql_outbox, webhooks
from restante.runtime.publishing.decoding import Decoding
from restante.runtime.publishing.sql_detour import Detour
from restante.runtime.scheduling.layout import Layout
from restante.runtime.scheduling.pool import KeyLane
from restante.runtime.store import deliveries, opening, registered_keys
from restante.runtime.store import node as node_store
from restante.runtime.store.folder import Folder
from restante.runtime.store.unformed import Received
from restante.topology.app import Topology
from restante.topology.classes import Deletion
from restante.topology.errors import CommitInDoubt, InvalidMessage, StoreError, StoreFull, UsageError, brief, choices
from restante.topology.validation import validate


class Publisher:
    """Publishes the messages of one source. Whatever a call has accepted is on disk when it returns.

    It is safe to share between threads, and to use after a fork. A call raises `InvalidMessage` for a message that does
    not fit its class, and `StoreFull` when there is no room for it.
    """

    def __init__(self, app: Topology, source: str) -> None:
        loading.refuse_while_importing("Publisher")
        validate(app)
        source = getattr(source, "name", source)
        if app.bus and source in app.whole.sources:
            app = app.at(app.whole.sources[source].node)
        self._open(app, Folder(app.data_dir), source, time.time)

    @classmethod
    def within(
        cls, app: Topology, folder: Folder, source: str, clock: Callable[[], float], *, is_patient: bool = False
    ) -> Self:
        """For Restante's own use, on a topology that is known to be valid and a folder that its cluster reads.

        `is_patient` says that the cluster runs beside the caller, who may thus wait for it.
        """
        publisher = cls.__new__(cls)
        publisher._open(app, folder, source, clock)
        if detour := publisher._detour:
            detour.is_folder_read, detour.is_patient = True, is_patient
        return publisher

    def _open(self, app: Topology, folder: Folder, source: str, clock: Callable[[], float]) -> None:
        if source not in app.sources:
            raise UsageError(f"{brief(source)} is not a source of {app.name!r}. {choices(source, app.sources)}")
        self._app = app
        self._source = app.sources[source]
        self._folder = folder
        self._clock = clock
        self._layout = Layout(app)
        self._outbox: node_store.Outbox | None = None
        self._writer: OutboxWriter | None = None
        self._detour: Detour | None = None
        self._is_closed = False
        self.drafter = Drafter(Codecs(app), source)
        if self._source.database:  # such a program may run where there is no data folder
            self._writer = open_outbox(self._source.database, sql_outbox.reader_name(app.name, source))
            self._detour = Detour(app, source, folder, self._writer) if self._source.has_outbox else None
        else:
            self._opened()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        self._outbox, self._detour, self._is_closed = None, None, True

    def publish(self, message: Any, *, id: str | int | UUID | None = None, db: Any = None) -> bool:
        """Returns False, and publishes nothing, if the source has accepted this `id` (or `once` key) before.

        With `db`, a connection or session on the source's database, the message commits or rolls back with that
        transaction. Duplicates are then recognised later, and the result is always True. Without `db`, such a source's
        message goes through its database as well until a cluster has read the data folder here, and while earlier ones
        wait there.
        """
        return not self._deliver(self.drafter.drafts([message], _checked_ids(id)), db)

    def publish_many(self, messages: Iterable[Any], *, db: Any = None) -> int:
        """Publishes any iterable, a few thousand messages to a commit, and returns how many were new.

        If it raises, the messages before some point are published and the rest are not. The error says how many.
        """
        given = new = 0
        try:
            for drafts in self.drafter.chunks(messages):
                count = sum(len(draft.frame) for draft in drafts)
                new += count - len(self._deliver(drafts, db))
                given += count
        except (InvalidMessage, StoreError) as error:
            where = f"Message {error.position + 1:,}: " if isinstance(error, InvalidMessage) else ""
            published = (
                f"The first {given:,} messages were" if given or isinstance(error, CommitInDoubt) else "Nothing was"
            )
            error.args = (f"{where}{error} {published} published.",)
            raise
        return new

    def delete(self, cls: type | str, key: Any, *, id: str | int | UUID | None = None, db: Any = None) -> bool:
        """Publishes the delete of an object. A composite key is a tuple."""
        return not self._deliver(self.drafter.drafts([Deletion(cls, key)], _checked_ids(id)), db)

    def register(self, cls: type | str, *keys: Any, db: Any = None) -> None:
        """Notes that objects changed. The source's former builds their messages, from their state at that time."""
        codec, source = self.drafter.codec(cls), self._source.name
        if codec.name not in self._source.formed:
            raise InvalidMessage(
                f"Source {source!r} has no former for {codec.name}; declare one with @source.former({codec.name})."
            )
        checked = codec.keys(keys)
        if db is not None:
            self._write(db, sql_outbox.encode([], [(codec.name, checked)]))
            return
        if detour := self._needed_detour():
            detour.register(codec.name, checked)
            return
        outbox = self._opened()
        with outbox.node.write() as txn:
            outbox.require_room(txn, 64 * len(checked))
            lane = KeyLane(source, codec.name)
            lanes = registered_keys.register(txn, lane, checked, self._clock(), origin=current_origin())
        for worker in set(map(self._layout.former, lanes)):
            self._folder.ring(worker)

    def accept(self, chunks: Iterable[Sequence[Draft]], request: tuple[str, bytes] | None = None) -> list[int]:
        """Commits drafts, all or none, and returns the positions of the duplicates. For Restante's own front ends.

        `request` is a key and a digest. If that key was accepted before, all the drafts are duplicates.
        """
        if detour := self._needed_detour():
            if request:  # only the folder knows its key
                raise StoreFull("Earlier messages of the source wait in its SQL outbox; try again.")
            return detour.accept(chunks)
        outbox, duplicates, done = self._opened(), [], 0
        names: set[str] = set()
        with outbox.node.write() as txn:
            if request and not outbox.remember_request(txn, *request, self._clock()):
                return list(range(sum(len(draft.frame) for drafts in chunks for draft in drafts)))
            for drafts in chunks:
                duplicates += [done + at for at in outbox.append(txn, drafts, self._clock())]
                done += sum(len(draft.frame) for draft in drafts)
                names.update(draft.frame.label.name for draft in drafts)
        for worker in {self._layout.sending.worker_for((outbox.source, name)) for name in names}:
            self._folder.ring(worker)
        return duplicates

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

    def _deliver(self, drafts: Sequence[Draft], db: Any) -> list[int]:
        if db is None:
            return self.accept([drafts])
        self._write(db, sql_outbox.encode(drafts, []))
        return []

    def _write(self, db: Any, body: bytes) -> None:
        if self._writer is None:
            raise UsageError(
                f"db= needs a source with a database; write app.source({self._source.name!r}, database=URL)."
            )
        self._writer.write(db, sql_outbox.new_nonce(), body)

    def _opened(self) -> node_store.Outbox:
        self._check_open()
        if self._outbox is None:
            app = self._app
            node = opening.open_node(self._folder.prepare(), app.max_bytes)
            self._outbox = node_store.Outbox(node, app, self._source.name)
        return self._outbox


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
