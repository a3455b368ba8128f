"""Rewrites frames without their settled messages, so that one that is stuck does not keep its neighbours on disk."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from restante.runtime.ledger import admission
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import POSITION_BITS
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import FRAMES, KEPT, PooledFrame, read_frame
from restante.topology.errors import DamagedRecord

_IN_FLOW = 8  # frames that may be partly settled merely because they are being applied
_RESTING_SECONDS = 2.0  # without a change, after which a frame is no longer in that flow
_SMALL = 2048  # bytes that are not worth a rewrite
_FEW = 64  # messages, among which one may outweigh the rest
_MESSAGES_A_STEP = 4096


class Rewritten(NamedTuple):
    data: bytes
    first_positions: list[int]  # that its messages had when it was admitted


class Shedding:
    """A frame is rewritten when that halves it, so no message is copied more than once on average."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # By frame number: those that may have shrunk, the longest unchanged first.
        self._resting = {number: Pause() for number, _ in ledger.frames.items()}
        self.rewritten: dict[int, Rewritten] = {}  # by frame id

    def next_review(self) -> float | None:
        now = self._ledger.now
        return next((rest.ends(now) or now for rest in self._resting.values()), None)

    def review(self, txn: Txn, thinned: Iterable[int]) -> None:
        """At the end of a step, whose transaction must include `commit`."""
        now, room = self._ledger.now, _MESSAGES_A_STEP
        for number in thinned:
            self._resting.pop(number, None)
            self._resting[number] = Pause.of(_RESTING_SECONDS, now)
        while room > 0 and (len(self._resting) > _IN_FLOW or self.next_review() == now):
            del self._resting[number := next(iter(self._resting))]
            room -= _FEW + self._shed(txn, number)

    def thoroughly(self, txn_now: Callable[[], Txn]) -> Iterator[int]:
        """Rewrites every frame that has a settled message, however little that saves. Yields its work after each."""
        for number in [number for number, _ in self._ledger.frames.items()]:
            yield _FEW + self._shed(txn_now(), number, is_thorough=True)

    def _shed(self, txn: Txn, number: int, *, is_thorough: bool = False) -> int:
        """Returns how many messages it has looked at."""
        if not (frame := self._ledger.frames.get(number)):
            return 0
        try:
            pooled = read_frame(txn, frame.frame_id)
            view = pooled.view
            most = view.count - 1 if is_thorough or view.count <= _FEW else view.count // 2
            if frame.unsettled > most or (len(view.data) < _SMALL and not is_thorough):
                return 0
            kept = self._unsettled(number, pooled)
            if len(kept) == frame.unsettled:  # or else the class's scope has changed, and its objects are not found
                data = view.decode().select(list(kept)).encode()
                if is_thorough or 2 * len(data) <= len(view.data):
                    self.rewritten[frame.frame_id] = Rewritten(data, list(kept.values()))
        except DamagedRecord:
            return 0
        return view.count

    def _unsettled(self, number: int, pooled: PooledFrame) -> dict[int, int]:
        """The first position of each unsettled message, by its present one."""
        ledger, view = self._ledger, pooled.view
        object_ids = admission.objects(ledger.plan, view.label.name, view.index.keys, view.label.source)
        message_ids = (
            (at, number << POSITION_BITS | first, first) for at, first in enumerate(pooled.first_positions())
        )
        return {
            at: first
            for (at, message_id, first), head in zip(message_ids, map(ledger.heads.get, object_ids))
            if head and (head.message_id == message_id or ledger.queued.get(message_id))
        }

    def commit(self, txn: Txn) -> None:
        for frame_id, frame in self.rewritten.items():
            FRAMES.put(txn, frame_id, frame.data)
            KEPT.put(txn, frame_id, frame.first_positions)
        self.rewritten = {}
