"""Sending: hands outbox frames to the bus.

Small frames that piled up while this stage was busy leave as one, so the later stages pay for batches and an idle
system adds no delay. The first worker also sweeps out expired ids and outcomes, with each table as one more lane.
Scheduled messages are fired here too, unless their source's cancels pass through formation.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from restante.runtime.messages.frames import FULL_BYTES, MAX_MESSAGES, Frame, FrameView, join
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.gathering import Gathering
from restante.runtime.scheduling.mailbox import Rank
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.pool import Worker
from restante.runtime.scheduling.streams import Stream
from restante.runtime.stages.base import LaneStage
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.firing import Firing
from restante.runtime.store import ids, schedule, schedule_sweep
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import BUS, FRAMES, META, OUTBOX, Unrouted
from restante.runtime.store.outbox import Outbox
from restante.runtime.store.records import Entry, Records
from restante.runtime.store.schedule_sweep import Sweep
from restante.topology.errors import DamagedRecord

MESSAGES_A_STEP = 2 * MAX_MESSAGES
_SMALL = 256  # messages; a larger frame is not worth rewriting
_LONGEST_UNSWEPT = 86400.0  # seconds
_OUTCOMES_SWEPT = ("swept", schedule.OBJECTS.name)


class _Due(NamedTuple):
    firing: Firing
    task: str


_Lane = Stream | Records | _Due


class Sending(LaneStage):
    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        super().__init__(context, worker, heartbeat)
        self._gathering = Gathering()
        self.gathers_until = 0.0  # when the last lane that is resting now goes on, if any is
        self._lifetimes = {
            table: seconds for table, seconds in ids.lifetimes(context.app.retention).items() if seconds < math.inf
        }
        self._sweeps: dict[Records, bytes] = {}  # for each sweep that is under way, where its next page starts
        self._outcome_sweep: Sweep | None = None
        own = [source for source in context.app.sources if schedule.worker_for(context.layout, source) == worker]
        self._firings = [Firing(context, Outbox(context.node, context.app, source)) for source in own]

    def _is_resting(self, lane: Stream, count: int) -> bool:
        if until := count < _SMALL and self._gathering.rests_until(lane, self.context.clock()):
            self.wake_by(until)
            self.gathers_until = max(self.gathers_until, until)
        return bool(until)

    def lanes(self) -> Mapping[_Lane, Rank]:
        layout, self.gathers_until = self.context.layout, 0.0
        with self.context.node.read() as txn:
            waiting = [lane for lane, count in OUTBOX.totals(txn).items() if not self._is_resting(lane, count)]
            lanes: dict[_Lane, Rank] = {
                (source, name): layout.rank(name)
                for source, name in waiting
                if layout.sending.worker_for((source, name)) == self.worker
            }
            if self.worker.number == 0:
                lanes.update({table: (0, 0) for table in self._lifetimes if self._needs_sweep(txn, table)})
                if self._are_outcomes_old(txn):
                    lanes[schedule.CANCELS] = (0, 0)
            if schedule.OBJECTS.count(txn):
                lanes.update(self._due(txn))
        return lanes

    def _due(self, txn: Txn) -> Iterable[tuple[_Due, Rank]]:
        for firing in self._firings:
            for task, when in firing.due(txn).items():
                if when <= self.context.clock():
                    yield _Due(firing, task), firing.rank
                else:
                    self.wake_by(when)

    def work(self, lane: _Lane) -> Iterable[Worker]:
        if isinstance(lane, _Due):
            fired = lane.firing.run(lane.task)
            return {self.context.layout.sending.worker_for((lane.firing.source, name)) for name in fired}
        if isinstance(lane, Records):
            self._forget_outcomes() if lane is schedule.CANCELS else self._forget_ids(lane)
            return []
        _, name = lane
        passage = self.context.recorder and self.context.recorder.passage("send", name)
        with self.context.node.write(is_repeatable=True) as txn:
            entries = OUTBOX.first(txn, lane, MESSAGES_A_STEP)
            OUTBOX.remove(txn, lane, entries)
            # A message's number is the nanosecond of its acceptance.
            accepted, began = [entry.number / 1e9 for entry in entries], self.context.clock()
            entries = [merged for run in _runs(entries) for merged in _merged(txn, lane, run)]
            BUS.append(txn, lane, entries)
            if passage:
                passage.add_stored(txn, lane, entries)
        if passage:
            passage.end()
        self._gathering.note_step(lane, accepted, began, self.context.clock())
        return [self.context.layout.routing.worker_for(lane)]

    def _needs_sweep(self, txn: Txn, table: Records) -> bool:
        """A sweep reads the whole table, so the next one waits for a quarter of an id's lifetime, or a day."""
        if table in self._sweeps:
            return True
        pause = Pause(*META.get(txn, ("swept", table.name), ())) if table.count(txn) else None
        return pause is not None and not pause.holds(self.context.clock())

    def _forget_ids(self, table: Records) -> None:
        now, lifetime = self.context.clock(), self._lifetimes[table]
        with self.context.node.write() as txn:
            if (following := ids.sweep(txn, table, self._sweeps.pop(table, b""), now - lifetime)) is None:
                META.put(txn, ("swept", table.name), _pause_after_sweep(lifetime, now))
            else:
                self._sweeps[table] = following

    def _are_outcomes_old(self, txn: Txn) -> bool:
        if not schedule_sweep.has_outcomes(txn):
            return False
        return not Pause(*META.get(txn, _OUTCOMES_SWEPT, ())).holds(self.context.clock())

    def _forget_outcomes(self) -> None:
        """A store's first outcomes are all new, so its first sweep only starts the pause."""
        now, lifetime = self.context.clock(), schedule_sweep.outcome_seconds(self.context.app.retention)
        position, self._outcome_sweep = self._outcome_sweep or Sweep(), None
        with self.context.node.write() as txn:
            following = schedule_sweep.sweep(txn, position, now - lifetime) if META.get(txn, _OUTCOMES_SWEPT) else None
            if following is None:
                META.put(txn, _OUTCOMES_SWEPT, _pause_after_sweep(lifetime, now))
        self._outcome_sweep = following


def _pause_after_sweep(lifetime: float, now: float) -> Pause:
    return Pause.of(min(max(1, lifetime / 4), _LONGEST_UNSWEPT), now)


def _runs(entries: list[Entry]) -> Iterable[list[Entry]]:
    """Splits entries into runs that may be joined: small frames that follow the same messages, and fit one frame."""
    run: list[Entry] = []
    messages = size = 0
    for entry in entries:
        unrouted = Unrouted(*entry.value)
        messages, size = messages + entry.messages, size + unrouted.size
        if run and (
            max(entry.messages, run[-1].messages) > _SMALL
            or unrouted.after != Unrouted(*run[-1].value).after
            or messages > MAX_MESSAGES
            or size > FULL_BYTES
        ):
            yield run
            run, messages, size = [], entry.messages, unrouted.size
        run.append(entry)
    yield run


def _merged(txn: Txn, lane: Stream, run: list[Entry]) -> list[Entry]:
    """Replaces a run's frames by one, and returns its entry. A run that cannot be joined is returned as it is."""
    if len(run) == 1:
        return run
    try:
        frames: list[Frame] = [FrameView(FRAMES.get(txn, (*lane, entry.number))).decode() for entry in run]
    except DamagedRecord:
        return run  # a later stage reports the damaged frame, and the frames before it still get through
    if any(frame.shape != frames[0].shape for frame in frames):
        return run
    data = join(frames).encode()
    for entry in run[:-1]:
        FRAMES.delete(txn, (*lane, entry.number))
    FRAMES.put(txn, (*lane, run[-1].number), data)
    return [Entry(run[-1].number, sum(map(len, frames)), Unrouted(*run[-1].value)._replace(size=len(data)))]
