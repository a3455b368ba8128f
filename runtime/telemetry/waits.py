"""Watches the traced messages in a ledger, and makes a span for each of their waits when it ends."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from restante.runtime.frames import FrameView
from restante.runtime.rules.ledger import Ledger
from restante.runtime.rules.lifecycle import MID, NOTE, ORPHANED, STATE, WAITING, Head, Obj, title
from restante.runtime.rules.parents import unmet
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import TRACED
from restante.runtime.telemetry.spans import CREATE, PROCESS, WAIT, Traced, mark_failed

if TYPE_CHECKING:
    from restante.runtime.telemetry.recorder import Recorder

_MOST = 10_000  # unsettled messages that are watched, and settled ones that a wait can still link to
# No worker has traced these.
_LEDGERS_OWN = {"MissingParent", "Cycle", "UnknownOrder", "MutualBlock", "Blocked", "Crash", "Timeout"}
_REFERRERS: Obj = ("the messages that refer to it",)


class _Watched(NamedTuple):
    traced: Traced
    awaited: Obj | None = None
    since: int = 0


class Waits:
    def __init__(self, recorder: "Recorder", receiver: str, ledger: Ledger, txn: Txn) -> None:
        self._recorder = recorder
        self._receiver = receiver
        self._ledger = ledger
        self._watched = {mid: _Watched(Traced(*traced), *rest) for mid, (traced, *rest) in TRACED.items(txn)}
        self._mids: dict[Obj, list[int]] = {}
        for mid in sorted(self._watched):
            self._mids.setdefault(self._watched[mid].traced.obj, []).append(mid)
        self._settled: dict[Obj, Traced] = {}
        self._touched: set[Obj] = set(self._mids)
        self._changed: set[int] = set()

    def admitted(self, first: int, objs: Sequence[Obj], frame: FrameView) -> None:
        for at, traced in self._recorder.sampled(frame).items() if len(self._watched) < _MOST else ():
            self._watched[first + at] = _Watched(traced._replace(obj=objs[at]))
            self._mids.setdefault(objs[at], []).append(first + at)
            self._touched.add(objs[at])
            self._changed.add(first + at)

    def looked_at(self, objs: Sequence[Obj]) -> None:
        if self._mids:
            self._touched.update(filter(self._mids.__contains__, objs))

    def settled(self, objs: Sequence[Obj], heads: Sequence[Head], state: int) -> None:
        self.looked_at(objs)

    def review(self) -> None:
        """At the end of a step."""
        now, ended = time.time_ns(), []
        for obj, mid, note in self._ledger.failures:
            if note["kind"] in _LEDGERS_OWN:
                self._trace_failure(obj, mid, note["kind"])
        for obj in self._touched:
            head = self._ledger.heads.get(obj)
            for mid in list(self._mids[obj]):
                watched, is_settled = self._watched[mid], head is None or head[MID] > mid
                if (awaited := None if is_settled else self._awaited(obj, mid, head)) != watched.awaited:
                    ended += [watched] * bool(watched.awaited)
                    self._watched[mid] = _Watched(watched.traced, awaited, now)
                    self._changed.add(mid)
                if is_settled:
                    self._forget(obj, mid)
        self._touched.clear()
        for watched in ended:
            self._end_wait(watched, now)

    def commit(self, txn: Txn) -> None:
        TRACED.put_all(txn, ((mid, self._watched.get(mid)) for mid in self._changed))
        self._changed.clear()

    def _awaited(self, obj: Obj, mid: int, head: Any) -> Obj | None:
        if head[MID] != mid:
            return None if obj in self._ledger.running and not self._watched[mid].awaited else obj
        if head[STATE] not in (WAITING, ORPHANED):
            return None
        return next(iter(unmet(self._ledger, head)), None) or (head[NOTE] or {}).get("needs", _REFERRERS)

    def _forget(self, obj: Obj, mid: int) -> None:
        self._settled.pop(obj, None)
        self._settled[obj] = self._watched.pop(mid).traced
        self._changed.add(mid)
        self._mids[obj].remove(mid)
        if not self._mids[obj]:
            del self._mids[obj]
        if len(self._settled) > _MOST:
            del self._settled[next(iter(self._settled))]

    def _end_wait(self, watched: _Watched, now: int) -> None:
        awaited = watched.awaited or _REFERRERS
        parent = self._settled.get(awaited)
        links = [parent.context(CREATE)] if parent else []
        more = {"restante.awaited": awaited[0] if awaited == _REFERRERS else title(awaited)}
        spans = self._recorder.spans
        spans.start(WAIT, watched.traced, self._receiver, at=watched.since, links=links, more=more).end(now)

    def _trace_failure(self, obj: Obj, mid: int, kind: str) -> None:
        if watched := self._watched.get(mid):
            mark_failed(span := self._recorder.spans.start(PROCESS, watched.traced, self._receiver), kind)
            span.end()
        else:
            self._recorder.failed(PROCESS, obj, self._receiver, kind)
