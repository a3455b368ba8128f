"""Formation: turns registered keys, feeds and follow-ups into messages in the outbox."""

from collections.abc import Iterable, Mapping
from typing import Any

from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.mailbox import Rank
from restante.runtime.scheduling.pool import Worker
from restante.runtime.stages.base import LaneStage
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.formation.feeds import Feeds
from restante.runtime.stages.formation.follow_ups import FollowUps
from restante.runtime.stages.formation.formers import Formers
from restante.runtime.store.node import META
from restante.topology.endpoints import OUTBOX_FEED

_FEED_RANK = (5, 0)


class Formation(LaneStage):
    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        super().__init__(context, worker, heartbeat)
        source = context.app.sources[worker.owner]
        self._driver = driver = context.open_source(source, context)
        self._formers = Formers(context, worker, heartbeat, {**source.formers, **driver.formers})
        self._feeds = Feeds(context, worker, heartbeat, {**source.feeds, **driver.feeds}, self._formers)
        self._kinds: list[Any] = [self._formers, self._feeds]
        self._resumes = 0
        if OUTBOX_FEED in driver.feeds:
            self._formers.catch_up = lambda: self._feeds.catch_up(OUTBOX_FEED)
        if source.has_follow_ups and worker.number == 0:
            self._kinds.append(FollowUps(context, self._formers.outbox))

    def lanes(self) -> Mapping[Any, Rank]:
        if call := self.heartbeat.interrupted:
            self._formers.blame(call)
            self._feeds.blame(call)
            self.heartbeat.interrupted = None
        self._feeds.hurry(self._driver.news())
        with self.context.node.read() as txn:
            if (resumes := META.get(txn, "resumes", 0)) != self._resumes:
                self._resumes, self._formers.pauses = resumes, {}
                self._feeds.resume(txn)
            due = {(kind, name): when for kind in self._kinds for name, when in kind.due(txn).items()}
        lanes: dict[Any, Rank] = {}
        for (kind, name), when in due.items():
            if when <= self.context.clock():
                lanes[kind, name] = self.context.layout.rank(name[0]) if kind is self._formers else _FEED_RANK
            else:
                self.wake_by(when)
        return lanes

    def work(self, lane: Any) -> Iterable[Worker]:
        kind, name = lane
        return {self.context.layout.sending.worker_for((self.worker.owner, formed)) for formed in kind.run(name)}

    def watched(self) -> list[int]:
        return self._driver.watched()

    def finish(self) -> None:
        self._feeds.finish(self._driver.feeds)

    def close(self) -> None:
        self._driver.close()
