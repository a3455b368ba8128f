"""Sending: hands outbox frames to the bus.

Small frames that piled up while this stage was busy leave as one, so the later stages pay for batches and an idle
system adds no delay.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from restante.runtime.frames import FULL_BYTES, MAX_MESSAGES, Frame, FrameView, join
from restante.runtime.rules.gathering import Gathering
from restante.runtime.rules.mailbox import Rank
from restante.runtime.rules.pool import Worker
from restante.runtime.site import Site
from restante.runtime.slot import Slot
from restante.runtime.stages.base import LaneStage
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import BUS, EXPIRIES, FRAMES, IDS, OUTBOX, Parcel
from restante.runtime.store.records import Entry
from restante.topology.errors import DamagedRecord

MESSAGES_A_STEP = 2 * MAX_MESSAGES
_SMALL = 256  # messages; a larger frame is not worth rewriting


class Sending(LaneStage):
    def __init__(self, site: Site, worker: Worker, slot: Slot) -> None:
        super().__init__(site, worker, slot)
        self._gathering = Gathering()

    def _is_resting(self, lane: Any, count: int) -> bool:
        if until := count < _SMALL and self._gathering.rests_until(lane, self.site.clock()):
            self.wake_by(until)
        return bool(until)

    def lanes(self) -> Mapping[Any, Rank]:
        layout = self.site.layout
        with self.site.node.read() as txn:
            waiting = [lane for lane, count in OUTBOX.totals(txn).items() if not self._is_resting(lane, count)]
            lanes: dict[Any, Rank] = {lane: layout.rank(lane[1]) for lane in waiting}
            if self.site.app.retention is not None:
                lanes.update({source: (0, 0) for source in EXPIRIES.totals(txn) if self._expired(txn, source, 1)})
        return {lane: rank for lane, rank in lanes.items() if layout.sending.worker_for(lane) == self.worker}

    def work(self, lane: Any) -> Iterable[Worker]:
        if isinstance(lane, str):
            self._forget_ids(lane)
            return []
        passage = self.site.recorder and self.site.recorder.passage("send", lane[1])
        with self.site.node.write(is_repeatable=True) as txn:
            entries = OUTBOX.first(txn, lane, MESSAGES_A_STEP)
            OUTBOX.remove(txn, lane, entries)
            accepted, began = [entry.number / 1e9 for entry in entries], self.site.clock()
            entries = [merged for run in _runs(entries) for merged in _merged(txn, lane, run)]
            BUS.append(txn, lane, entries)
            if passage:
                passage.add_stored(txn, lane, entries)
        if passage:
            passage.end()
        if not self.site.is_driven:
            self._gathering.note_turn(lane, accepted, began, self.site.clock())
        return [self.site.layout.routing.worker_for(lane)]

    def _expired(self, txn: Txn, source: str, most: int) -> list[Entry]:
        horizon = (self.site.clock() - (self.site.app.retention or 0)) * 1e9
        return [entry for entry in EXPIRIES.first(txn, source, most) if entry.number < horizon]

    def _forget_ids(self, source: str) -> None:
        with self.site.node.write() as txn:
            entries = self._expired(txn, source, MESSAGES_A_STEP)
            IDS.put_all(txn, (((source, id_), None) for entry in entries for id_ in entry.value))
            EXPIRIES.remove(txn, source, entries)


def _runs(entries: list[Entry]) -> Iterable[list[Entry]]:
    """Neighbours that are small and wait for the same things."""
    run: list[Entry] = []
    messages = size = 0
    for entry in entries:
        parcel = Parcel(*entry.value)
        messages, size = messages + entry.messages, size + parcel.size
        if run and (
            max(entry.messages, run[-1].messages) > _SMALL
            or parcel.after != Parcel(*run[-1].value).after
            or messages > MAX_MESSAGES
            or size > FULL_BYTES
        ):
            yield run
            run, messages, size = [], entry.messages, parcel.size
        run.append(entry)
    yield run


def _merged(txn: Txn, lane: tuple[str, str], run: list[Entry]) -> list[Entry]:
    if len(run) == 1:
        return run
    try:
        frames: list[Frame] = [FrameView(FRAMES.get(txn, (*lane, entry.number))).decode() for entry in run]
    except DamagedRecord:
        return run  # a later stage reports it, and those before it still get through
    if any(frame.shape != frames[0].shape for frame in frames):
        return run
    data = join(frames).encode()
    for entry in run[:-1]:
        FRAMES.delete(txn, (*lane, entry.number))
    FRAMES.put(txn, (*lane, run[-1].number), data)
    return [Entry(run[-1].number, sum(map(len, frames)), Parcel(*run[-1].value)._replace(size=len(data)))]
