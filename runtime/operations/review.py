"""Lists failed messages, and carries out what an operator decides. Every action is recorded.

An action is on messages, each known by its id, and not on objects: by then an object's next message may have failed.
"""

import os
import pwd
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from restante.runtime.ledger import admission, commands
from restante.runtime.ledger.commands import Command
from restante.runtime.ledger.records import FailureRecord, Head, MessageRef, frame_number_of
from restante.runtime.ledger.transitions import NEEDS_OPERATOR, RUNNABLE
from restante.runtime.messages.frames import DELETE, FILTERED, PUT, Version
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.packing import masked
from restante.runtime.messages.scales import is_older
from restante.runtime.operations import action_log
from restante.runtime.operations.at_source import DONE, AtSource
from restante.runtime.operations.failures import Failure, Selection, failure_of, headers_of, listed
from restante.runtime.operations.ledger_view import LedgerView, view
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.deferral import Deferral, check_scopes
from restante.runtime.store import local_pool, node, unformed
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Entry
from restante.runtime.store.unformed import Address, SourceFailure
from restante.topology.errors import DamagedRecord, RestanteError, UsageError

_A_COMMAND = 128
_PATIENCE = 30.0


class Review:
    def __init__(self, context: NodeContext, by: str = "", *, is_in_cluster: bool = False) -> None:
        self._is_in_cluster = is_in_cluster
        self._context = context
        self._by = by or _user()

    def failures(self, selection: Selection, *, payloads: bool = False) -> Iterator[Failure]:
        """Failed messages. One that is named by its key is found even if it is only waiting or retrying."""
        yield from self.at_sources(selection)
        for receiver in selection.endpoints:
            if receiver in self._context.app.receivers:
                with view(self._context, receiver) as seen:
                    yield from self.at_receiver(seen, selection, payloads=payloads)

    def at_receiver(self, seen: LedgerView, selection: Selection, *, payloads: bool) -> Iterator[Failure]:
        for object_id, head in self._stuck(seen, selection):
            failure = failure_of(seen.receiver, object_id, head.message_id, head.note, head.state.word)
            failure.is_delete = head.op in (DELETE, FILTERED)
            if payloads and (payload := seen.payload(object_id.name, head)):
                failure.payload = masked(payload.fields)
                failure.stored = payload.fields if payload.is_current else None
            yield failure

    def at_sources(self, selection: Selection) -> Iterator[Failure]:
        per_source = {name for name, each in self._context.app.classes.items() if each.scope == "source"}
        with self._context.node.read() as txn:
            for address, record in self._unformed(txn, selection):
                source, received = address.source, record.received
                is_here = source in selection.endpoints and selection.source in (None, source)
                if is_here and selection.admits(source, address.object_id, record.position, record):
                    failure = failure_of(source, address.object_id, record.position, record)
                    failure.source = source if address.name in per_source or received else None
                    failure.body = received.body.decode(errors="backslashreplace") if received else None
                    failure.headers = headers_of(received) if received else None
                    failure.is_at_source = True
                    yield failure

    def _unformed(self, txn: Txn, selection: Selection) -> Iterable[tuple[Address, SourceFailure]]:
        if selection.name is None or selection.keys is None:
            return unformed.items(txn)
        addresses = (Address(each, selection.name, key) for each in selection.endpoints for key in selection.keys)
        return [(address, record) for address in addresses if (record := unformed.get(txn, address))]

    def _stuck(self, seen: LedgerView, selection: Selection) -> Iterator[tuple[ObjectId, Head]]:
        object_ids: Iterable[ObjectId] = (object_id for _, object_id in seen.ledger.failed.items())
        if selection.keys is not None:
            sources = [None, *self._context.app.whole.sources]
            object_ids = [ObjectId.of(selection.name or "", key, each) for key in selection.keys for each in sources]
        for object_id in object_ids:
            head = seen.ledger.heads.get(object_id)
            if (
                head
                and head.state not in RUNNABLE
                and selection.admits(seen.receiver, object_id, head.message_id, head.note, head.op != PUT)
                and (selection.source is None or selection.source == _source_of(seen, object_id, head))
            ):
                yield object_id, head

    def standing(self, messages: Iterable[tuple[str, ObjectId, int]]) -> list[Failure]:
        """Those that are still failed, of some that were. Each is given by its place, its object and its number."""
        by_place: dict[str, list[tuple[ObjectId, int]]] = defaultdict(list)
        for place, object_id, number in messages:
            by_place[place].append((object_id, number))
        found: list[Failure] = []
        for place, own in by_place.items():
            if place in self._context.app.sources:
                with self._context.node.read() as txn:
                    for object_id, number in own:
                        record = unformed.get(txn, Address(place, object_id.name, object_id.key))
                        if record and record.position == number:
                            found.append(failure := failure_of(place, object_id, number, FailureRecord()))
                            failure.is_at_source = True
            if place in self._context.app.receivers:
                with view(self._context, place) as seen:
                    for object_id, number in own:
                        head = seen.ledger.heads.get(object_id)
                        if head and head.message_id == number and head.state in NEEDS_OPERATOR:
                            found.append(failure_of(place, object_id, number, FailureRecord()))
        return found

    def chosen(self, selection: Selection, *, payloads: bool = False) -> list[Failure]:
        """The messages to act on. A class and a key that name several objects are refused."""
        found = list(self.failures(selection, payloads=payloads))
        is_by_key = selection.keys is not None and selection.ids is None
        if is_by_key and len({(each.object_id.key, each.source) for each in found}) > 1:
            raise UsageError(f"That names several objects; choose with --source or --id: {listed(found)}.")
        return found

    def retry(self, selection: Selection, rate: float | None = None) -> int:
        """Returns how many messages it named."""
        return self.decide(commands.RETRY, self.chosen(selection), rate=rate).total()

    def discard(self, selection: Selection) -> int:
        return self.decide(commands.DISCARD, self.chosen(selection)).total()

    def decide(
        self, verb: str, failures: Sequence[Failure], *, rate: float | None = None, force: bool = False
    ) -> Counter[str]:
        """Retries or discards those that have not moved on, `rate` a second. Counts them by what became of them."""
        named: dict[str, list[MessageRef]] = defaultdict(list)
        for failure in failures:
            if not failure.is_at_source:
                named[failure.place].append(MessageRef(failure.object_id, failure.number))
        if failures:
            self._record_on(verb, failures)
        at_source = AtSource(self._context, force=force, is_in_cluster=self._is_in_cluster)
        shown = [each.shown for each in failures if each.is_at_source]
        outcomes = at_source.retry(shown) if verb == commands.RETRY else at_source.discard(shown)
        for receiver, own in named.items():
            self.order(receiver, list(_retries(own, rate) if verb == commands.RETRY else _discards(own)))
            outcomes[DONE] += len(own)
        return outcomes

    def _record_on(self, verb: str, failures: Sequence[Failure], **details: Any) -> None:
        endpoints, first = list(dict.fromkeys(each.place for each in failures)), failures[: action_log.MOST_NAMED]
        titles, ids = [each.title for each in first], [each.id for each in first]
        self.record(verb, endpoints, count=len(failures), objects=titles, ids=ids, **details)

    def edit(self, failure: Failure, message: Any, fields: Iterable[str] = (), *, force: bool = False) -> Counter[str]:
        """Puts another message of the same object in a failed one's stead, and retries it.

        For what a decoder has rejected, `message` is the new body. `fields` are those that were set, for the log.
        """
        context, receiver = self._context, failure.place
        if failure.body is not None:
            if not (outcomes := AtSource(context, force=force).edit(failure.shown, message)):
                raise UsageError(f"{failure.title} has been settled meanwhile.")
            self._record_on(commands.EDIT, [failure], fields=list(fields))
            return outcomes
        if failure.is_at_source or failure.is_delete:
            raise UsageError(f"{failure.title} has no stored fields to edit; retry or discard it.")
        frame = context.codecs[failure.name].frame([message])
        if frame.keys[0] != failure.object_id.key:
            raise UsageError(f"An edit cannot change the key of {failure.title}; discard it and publish a new message.")
        with view(context, receiver) as seen:
            try:
                frame.label = frame.label._replace(source=seen.frame_of(failure.number)[0].label.source)
            except DamagedRecord:
                raise UsageError(f"{failure.title} has been settled meanwhile.") from None
            if frame.versions and not _has_version(seen, failure.number, frame.versions.versions[0]):
                raise UsageError(
                    f"An edit cannot change the version of {failure.title}; discard it and publish a new message."
                )
            frame.numbers = [0]
            (parents,) = admission.parents(seen.ledger.plan, frame.parents, frame.label.source, 1)
        self._record_on(commands.EDIT, [failure], fields=list(fields))
        parents = tuple(parent for parent in parents if parent != failure.object_id)
        self.order(receiver, [commands.Edit(failure.object_id, failure.number, frame.encode(), parents)])
        return Counter([DONE])

    def order(self, receiver: str, orders: Sequence[Command]) -> None:
        """Returns when the ledger has obeyed. If no cluster is running, this process stands in for its actor."""
        context, pool = self._context, self._context.pool(receiver)
        check_scopes(context, receiver)  # a step under another scope would make the ledger forget the old one
        with pool.write() as txn:
            last = max(local_pool.post_command(txn, order) for order in orders)
        worker, deadline, stand_in = context.layout.deferral(receiver), time.monotonic() + _PATIENCE, None
        context.folder.ring(worker)
        lock = context.folder.try_lock()
        try:
            while True:
                with pool.read() as txn:
                    pending = local_pool.COMMANDS.first(txn, "", 1)
                if not pending or pending[0].number > last:
                    return
                if lock is not None:
                    stand_in = stand_in or Deferral(context, worker, Heartbeat())
                    stand_in.step(dispatch=False)
                elif time.monotonic() > deadline:
                    raise RestanteError(
                        f"Receiver {receiver!r} has not answered. The order is stored, and it will obey."
                    )
                else:
                    context.wait_for(worker)
                    lock = context.folder.try_lock()
        finally:
            if lock is not None:
                os.close(lock)

    def record(self, verb: str, endpoints: Sequence[str], **details: Any) -> None:
        with self._context.node.write() as txn:
            self.record_in(txn, verb, endpoints, **details)

    def record_in(self, txn: Txn, verb: str, endpoints: Sequence[str], **details: Any) -> None:
        """For an action on the node's store, which then commits together with its record."""
        now = self._context.clock()
        action = {"at": now, "by": self._by, "did": verb, "places": list(endpoints), **details}
        node.ACTIONS.append(txn, "", [Entry(node.next_numbers(txn, 1, now)[0], 1, action)])

    def actions(self, most: int) -> list[dict[str, Any]]:
        """The newest, oldest first."""
        return action_log.newest(self._context, most)[0]


def _has_version(seen: LedgerView, message_id: int, version: Version | None) -> bool:
    """A message has its place among those of its object by the version that it came with."""
    own = seen.ledger.versions.get(message_id)
    return own is not None and version is not None and not is_older(own, version) and not is_older(version, own)


def _retries(messages: Sequence[MessageRef], rate: float | None) -> Iterator[Command]:
    for start in range(0, len(messages), _A_COMMAND):
        some = messages[start : start + _A_COMMAND]
        yield commands.Retry(some, start / rate, 1 / rate, len(messages) / rate) if rate else commands.Retry(some)


def _discards(messages: Sequence[MessageRef]) -> Iterator[Command]:
    return (commands.Discard(messages[start : start + _A_COMMAND]) for start in range(0, len(messages), _A_COMMAND))


def _source_of(seen: LedgerView, object_id: ObjectId, head: Head) -> str | None:
    if object_id.source is not None:
        return object_id.source
    with suppress(DamagedRecord):
        return seen.pooled(frame_number_of(head.message_id)).view.label.source
    return None


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"
