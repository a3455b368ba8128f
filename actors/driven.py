"""A whole exchange in one thread, on a clock that moves only when told. The stages and stores are the real ones."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from restante.actors import wiring
from restante.runtime.ports.bus import Bus
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.processes.threads import DrivenThreads
from restante.runtime.publishing.publisher import Publisher
from restante.runtime.scheduling.pool import Worker
from restante.runtime.stages.base import Stage, StepResult
from restante.topology.app import Topology
from restante.topology.databases import parse_database
from restante.topology.errors import UsageError

_START = 1_800_000_000.0


class DrivenExchange:
    """All the topology's nodes run as one. With `open_bus`, `app` is one node's part, and its link uses that bus."""

    def __init__(
        self,
        app: Topology,
        folder: Path,
        databases: Mapping[str, str] | None = None,
        *,
        open_bus: Callable[[Topology], Bus] | None = None,
        now: float | None = None,
    ) -> None:
        app = copy.copy(app) if open_bus else _as_one_node(app, databases or {})
        app.data_dir = folder
        wiring.check(app)
        self.now = _START if now is None else now
        self.stages: dict[Worker, Stage] = {}
        self.context = context = wiring.context_of(app)
        context.clock, context.is_durable, context.wait_for = lambda: self.now, False, self._step_and_ring
        context.threads, context.open_bus = DrivenThreads(), open_bus or context.open_bus
        self._lock = context.folder.prepare().try_lock()  # so that operators' commands find the exchange running
        try:
            wiring.prepare(context)
        except BaseException:
            self.close()
            raise
        self.publishers = {name: Publisher.within(app, context.folder, name, context.clock) for name in app.sources}
        self.heartbeats = {worker: Heartbeat() for worker in context.layout.workers}
        self.wake_at: dict[Worker, float | None] = {}
        for worker in self.heartbeats:
            self.restart(worker)

    def restart(self, worker: Worker) -> None:
        """Replaces a worker by one that knows only what the store and the heartbeat tell it."""
        if stage := self.stages.pop(worker, None):
            stage.close()
        self.heartbeats[worker].claim()
        self.stages[worker] = wiring.build_stage(self.context, worker, self.heartbeats[worker])

    def step(self, worker: Worker) -> StepResult:
        result = self.stages[worker].step()
        self.wake_at[worker] = result.wake_at
        return result

    def _step_and_ring(self, worker: Worker) -> None:
        for each in (worker, *self.step(worker).to_wake):
            self.context.folder.ring(each)

    def run(self, step: Callable[[Worker], StepResult] | None = None) -> None:
        """Steps one worker after another until none has anything to do at this time."""
        while True:
            results = [(step or self.step)(worker) for worker in self.heartbeats]
            if not any(result.again or result.to_wake for result in results):
                return

    def next_timer(self) -> float | None:
        return min(filter(None, self.wake_at.values()), default=None)

    def close(self) -> None:
        for stage in self.stages.values():
            stage.close()
        for file in self.context.files.values():
            file.close()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _as_one_node(app: Topology, databases: Mapping[str, str]) -> Topology:
    """A copy of the topology that needs no bus and listens to no broker. `databases` replaces URLs, by endpoint."""
    moved = copy.copy(app := app.whole)
    moved.whole, moved.bus = moved, None
    moved.sources = {name: replace(source, listeners={}) for name, source in app.sources.items()}
    moved.receivers = {name: copy.copy(receiver) for name, receiver in app.receivers.items()}
    for name, url in databases.items():
        for end in moved.endpoints(name):
            if end.database and end.database.framework:
                raise UsageError(
                    f"databases= cannot replace {end.database.framework}; change the framework's settings."
                )
            end.database = end.database and parse_database(url)
    for name in moved.endpoint_names():
        for end in moved.endpoints(name):
            end.database = end.database and end.database.current()
    moved.routes = [
        replace(route, source=moved.sources[route.source.name], receiver=moved.receivers[route.receiver.name])
        for route in app.routes
    ]
    return moved
