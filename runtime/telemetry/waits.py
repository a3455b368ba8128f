"""Watches the traced messages in a ledger, and makes a span for each of their waits when it ends."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from restante.runtime.ledger.effects import NewFailure
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.records import Head, Kind
from restante.runtime.ledger.transitions import PARKED, State
from restante.runtime.messages.frames import FrameView
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import reader
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import TRACED
from restante.runtime.telemetry.recorder import Recorder
from restante.runtime.telemetry.spans import CREATE, PROCESS, WAIT, Traced, mark_failed

_MOST = 10_000  # unsettled messages that are watched, and settled ones that a wait can still link to
# No worker has traced failures of these kinds.
_LEDGERS_OWN = set(Kind) - {Kind.LOCKED, Kind.ROW_IN_DOUBT}
_REFERRERS = ObjectId(("the messages that refer to it",))  # stands for what a delete waits for


class _Watched(NamedTuple):
    traced: Traced
    awaited: ObjectId | None = None
    since: int = 0


_read_watched = reader(_Watched)


class Waits:
    def __init__(self, recorder: Recorder, receiver: str, ledger: Ledger, txn: Txn) -> None:
        self._recorder = recorder
        self._receiver = receiver
        self._ledger = ledger
        self._watched = {message_id: _read_watched(stored) for message_id, stored in TRACED.items(txn)}
        self._message_ids: dict[ObjectId, list[int]] = {}
        for message_id in sorted(self._watched):
            self._message_ids.setdefault(self._watched[message_id].traced.object_id, []).append(message_id)
        self._settled: dict[ObjectId, Traced] = {}
        self._touched: set[ObjectId] = set(self._message_ids)
        self._changed: set[int] = set()

    def admitted(self, first_id: int, object_ids: Sequence[ObjectId], frame: FrameView) -> None:
        for at, traced in self._recorder.sampled(frame).items() if len(self._watched) < _MOST else ():
            self._watched[first_id + at] = _Watched(traced._replace(object_id=object_ids[at]))
            self._message_ids.setdefault(object_ids[at], []).append(first_id + at)
            self._touched.add(object_ids[at])
            self._changed.add(first_id + at)

    def looked_at(self, object_ids: Sequence[ObjectId]) -> None:
        if self._message_ids:
            self._touched.update(filter(self._message_ids.__contains__, object_ids))

    def settled(self, object_ids: Sequence[ObjectId], heads: Sequence[Head], state: State) -> None:
        self.looked_at(object_ids)

    def review(self, failures: Iterable[NewFailure]) -> None:
        """At the end of a step."""
        now, ended = time.time_ns(), []
        for failure in failures:
            if failure.note.kind in _LEDGERS_OWN:
                self._trace_failure(failure.object_id, failure.message_id, str(failure.note.kind))
        for object_id in self._touched:
            head = self._ledger.heads.get(object_id)
            for message_id in list(self._message_ids[object_id]):
                watched = self._watched[message_id]
                is_settled = head is None or not (head.message_id == message_id or self._ledger.queued.get(message_id))
                if (
                    awaited := self._awaited(object_id, message_id, head) if head and not is_settled else None
                ) != watched.awaited:
                    ended += [watched] * bool(watched.awaited)
                    self._watched[message_id] = _Watched(watched.traced, awaited, now)
                    self._changed.add(message_id)
                if is_settled:
                    self._forget(object_id, message_id)
        self._touched.clear()
        for watched in ended:
            self._end_wait(watched, now)

    def commit(self, txn: Txn) -> None:
        TRACED.put_all(txn, ((message_id, self._watched.get(message_id)) for message_id in self._changed))
        self._changed.clear()

    def _awaited(self, object_id: ObjectId, message_id: int, head: Head) -> ObjectId | None:
        if head.message_id != message_id:
            return None if object_id in self._ledger.running and not self._watched[message_id].awaited else object_id
        if head.state not in PARKED:
            return None
        return next(iter(unmet(self._ledger, head)), None) or head.note.needs or _REFERRERS

    def _forget(self, object_id: ObjectId, message_id: int) -> None:
        self._settled.pop(object_id, None)
        self._settled[object_id] = self._watched.pop(message_id).traced
        self._changed.add(message_id)
        self._message_ids[object_id].remove(message_id)
        if not self._message_ids[object_id]:
            del self._message_ids[object_id]
        if len(self._settled) > _MOST:
            del self._settled[next(iter(self._settled))]

    def _end_wait(self, watched: _Watched, now: int) -> None:
        awaited = watched.awaited or _REFERRERS
        parent = self._settled.get(awaited)
        links = [parent.context(CREATE)] if parent else []
        more = {"restante.awaited": awaited.name if awaited == _REFERRERS else awaited.title}
        spans = self._recorder.spans
        spans.start(WAIT, watched.traced, self._receiver, at=watched.since, links=links, more=more).end(now)

    def _trace_failure(self, object_id: ObjectId, message_id: int, kind: str) -> None:
        if watched := self._watched.get(message_id):
            mark_failed(span := self._recorder.spans.start(PROCESS, watched.traced, self._receiver), kind)
            span.end()
        else:
            self._recorder.failed(PROCESS, object_id, self._receiver, kind)
