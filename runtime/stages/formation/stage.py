"""Formation: turns registered keys, feeds, follow-ups and due messages into messages in the outbox."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.mailbox import Rank
from restante.runtime.scheduling.pool import Worker
from restante.runtime.stages.base import LaneStage
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.firing import CancelPath, Firing
from restante.runtime.stages.formation.cancel_paths import ThroughFollowUps, ThroughSqlOutbox
from restante.runtime.stages.formation.feeds import Feeds
from restante.runtime.stages.formation.follow_ups import FollowUps
from restante.runtime.stages.formation.former_calls import FormerCalls
from restante.runtime.stages.formation.formers import Formers, Task
from restante.runtime.store import schedule
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import META
from restante.topology.sources import OUTBOX_FEED

_FEED_RANK = (5, 0)  # for feeds and follow-ups, whose classes are not known until they have been read


class _Producer(Protocol):
    """What `Formers`, `Feeds`, `FollowUps` and `Firing` have in common. Each names its tasks in its own way."""

    def due(self, txn: Txn) -> Mapping[Any, float]:
        """When each task is next to run."""

    def run(self, task: Any, /) -> set[str]:
        """Does one step of a task. Returns the classes that got messages."""


class _Job(NamedTuple):
    producer: _Producer
    task: Task | str


class Formation(LaneStage):
    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        super().__init__(context, worker, heartbeat)
        source = context.app.sources[worker.owner]
        self._framework = source.database.framework if source.database else None
        self._driver = driver = context.open_source(source, context)
        formers = {name: FormerCalls.of_function(context.codecs[name], own) for name, own in source.formers.items()}
        for name, former in driver.formers.items():
            formers[name] = FormerCalls(context.codecs[name], former, takes_many=True)
        self._formers = Formers(context, worker, heartbeat, formers)
        self._feeds = Feeds(context, worker, heartbeat, {**source.feeds, **driver.feeds}, self._formers)
        self._producers: list[_Producer] = [self._formers, self._feeds]
        self._resumes = 0  # how often an operator has run `resume`, which ends the pauses after failures
        if OUTBOX_FEED in driver.feeds:
            self._formers.catch_up = lambda: self._feeds.catch_up(OUTBOX_FEED)
        if source.has_follow_ups and worker.number == 0:
            self._producers.append(FollowUps(context, self._formers.outbox))
        if schedule.worker_for(context.layout, source.name) == worker:
            paths: list[CancelPath] = [ThroughFollowUps(context, source.name)] if source.has_follow_ups else []
            if OUTBOX_FEED in driver.feeds:  # last, so that no transaction's rows are half read when messages fire
                paths.append(ThroughSqlOutbox(context, self._feeds, self._formers.outbox))
            self._producers.append(Firing(context, self._formers.outbox, paths))

    def lanes(self) -> Mapping[_Job, Rank]:
        if call := self.heartbeat.interrupted:
            self._formers.blame(call)
            self._feeds.blame(call)
            self.heartbeat.interrupted = None
        self._feeds.hurry(self._driver.news())
        with self.context.node.read() as txn:
            if (resumes := META.get(txn, "resumes", 0)) != self._resumes:
                self._resumes, self._formers.pauses = resumes, {}
                self._feeds.resume(txn)
            due = {_Job(each, task): when for each in self._producers for task, when in each.due(txn).items()}
        lanes = {}
        for job, when in due.items():
            if when <= self.context.clock():
                lanes[job] = self._rank(job)
            else:
                self.wake_by(when)
        return lanes

    def _rank(self, job: _Job) -> Rank:
        if isinstance(job.producer, Firing):
            return job.producer.rank
        return self.context.layout.rank(job.task.name) if isinstance(job.task, Task) else _FEED_RANK

    def work(self, lane: _Job) -> Iterable[Worker]:
        if self._framework:
            self._framework.recover()
        formed = lane.producer.run(lane.task)
        return {self.context.layout.sending.worker_for((self.worker.owner, name)) for name in formed}

    def watched(self) -> list[int]:
        return self._driver.watched()

    def finish(self) -> None:
        self._feeds.finish(self._driver.feeds)

    def close(self) -> None:
        self._driver.close()
