"""Rewrites frames without their settled messages, so that one that is stuck does not keep its neighbours on disk."""

from restante.runtime.ledger import admission
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.lifecycle import MID, POSITION_BITS
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import FRAMES, KEPT, PooledFrame, read_frame
from restante.topology.errors import DamagedRecord

_IN_FLOW = 8  # frames that may be partly settled merely because they are being applied
_RESTING_SECONDS = 2.0  # without a change, after which a frame is no longer in that flow
_SMALL = 2048  # bytes that are not worth a rewrite
_FEW = 64  # messages, among which one may outweigh the rest
_MESSAGES_A_STEP = 4096


class Shedding:
    """A frame is rewritten when that halves it, so no message is copied more than once on average."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._turns = {turn: Pause() for turn, _ in ledger.frames.items()}  # that may have shrunk, oldest change first
        self.rewritten: dict[int, tuple[bytes, list[int]]] = {}  # by place: the frame, and its first positions

    def next_review(self) -> float | None:
        now = self._ledger.now
        return next((rest.ends(now) or now for rest in self._turns.values()), None)

    def review(self, txn: Txn) -> None:
        """At the end of a step, whose commit must include `commit`."""
        ledger, room = self._ledger, _MESSAGES_A_STEP
        for turn in ledger.thinned_frames:
            self._turns.pop(turn, None)
            self._turns[turn] = Pause.of(_RESTING_SECONDS, ledger.now)
        ledger.thinned_frames.clear()
        while room > 0 and (len(self._turns) > _IN_FLOW or self.next_review() == ledger.now):
            del self._turns[turn := next(iter(self._turns))]
            room -= _FEW + self._shed(txn, turn)

    def _shed(self, txn: Txn, turn: int) -> int:
        """Returns how many messages it has looked at."""
        if not (record := self._ledger.frames.get(turn)):
            return 0
        place, unsettled, _, _ = record
        try:
            pooled = read_frame(txn, place)
            view = pooled.view
            if len(view.data) < _SMALL or unsettled > (view.count - 1 if view.count <= _FEW else view.count // 2):
                return 0
            kept = self._unsettled(turn, pooled)
            if len(kept) == unsettled:  # or else the class's scope has changed, and its objects are not found
                data = view.decode().select(list(kept)).encode()
                if 2 * len(data) <= len(view.data):
                    self.rewritten[place] = data, list(kept.values())
        except DamagedRecord:
            return 0
        return view.count

    def _unsettled(self, turn: int, pooled: PooledFrame) -> dict[int, int]:
        """The first position of each unsettled message, by its present one."""
        ledger, view = self._ledger, pooled.view
        object_ids = admission.objects(ledger.plan, view.label.name, view.index[0], view.label.source)
        message_ids = ((at, turn << POSITION_BITS | first, first) for at, first in enumerate(pooled.first_positions()))
        return {
            at: first
            for (at, message_id, first), head in zip(message_ids, map(ledger.heads.get, object_ids))
            if head and (head[MID] == message_id or ledger.later.get(message_id))
        }

    def commit(self, txn: Txn) -> None:
        for place, (data, positions) in self.rewritten.items():
            FRAMES.put(txn, place, data)
            KEPT.put(txn, place, positions)
        self.rewritten = {}
