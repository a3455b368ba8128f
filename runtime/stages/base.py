"""What all stages share: steps, and turns over their lanes."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from restante.runtime.faults.logs import log
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.mailbox import Mailbox, Rank
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.pool import Worker
from restante.runtime.stages.context import NodeContext
from restante.topology.errors import StoreError

STORE_PAUSE = 0.5  # seconds before a store that failed is tried again


class StepResult(NamedTuple):
    """The result of a step, all of which is committed."""

    again: bool = False  # there may be more to do at once
    to_wake: Iterable[Worker] = ()  # who has new work in the store
    wake_at: float | None = None


class Stage:
    """A stage keeps nothing that it cannot rebuild from the store, so it may be killed at any instant."""

    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        self.context = context
        self.worker = worker
        self.heartbeat = heartbeat

    def step(self) -> StepResult:
        """Does one bounded piece of work."""
        raise NotImplementedError

    def wake(self) -> None:
        """Asks for another step, from any thread."""
        self.context.folder.ring(self.worker)

    def watched(self) -> list[int]:
        """Descriptors that become readable when there is work, beside the worker's bell."""
        return []

    def finish(self) -> None:
        """A last step before a clean stop."""

    def close(self) -> None:
        """Lets go of connections."""

    def show_problem(self, text: str) -> None:
        """Shows a problem in `status`, and logs it when it is new. One whose figures change is logged once."""
        if text and text[:40] != self.heartbeat.problem.text[:40]:
            log.error("%s: %s", self.worker, text)
        self.heartbeat.set_problem(text, self.context.clock())


class LaneStage(Stage):
    """A stage that serves lanes by priority. A lane that cannot be stored or read rests, and the others go on."""

    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        super().__init__(context, worker, heartbeat)
        self._mailbox: Mailbox[Hashable] = Mailbox()
        self._resting: dict[Hashable, tuple[Pause, str]] = {}
        self.wake_at: float | None = None

    def lanes(self) -> Mapping[Any, Rank]:
        """This worker's lanes that have work now. For work that is due later it calls `wake_by`."""
        raise NotImplementedError

    def work(self, lane: Any) -> Iterable[Worker]:
        raise NotImplementedError

    def wake_by(self, when: float) -> None:
        self.wake_at = when if self.wake_at is None else min(when, self.wake_at)

    def step(self) -> StepResult:
        now, self.wake_at = self.context.clock(), None
        lanes = dict(self.lanes())
        self._resting = {lane: rest for lane, rest in self._resting.items() if lane in lanes}
        self.show_problem(next((text for _, text in self._resting.values()), ""))
        for lane, (pause, _) in self._resting.items():
            if until := pause.ends(now):
                del lanes[lane]
                self.wake_by(until)
        if not lanes:
            return StepResult(wake_at=self.wake_at)
        lane = self._mailbox.choose(lanes)
        try:
            to_wake = self.work(lane)
        except StoreError as error:
            self._resting[lane] = (Pause.of(STORE_PAUSE, now), str(error))
            return StepResult(again=True)
        self._resting.pop(lane, None)
        return StepResult(True, to_wake)
