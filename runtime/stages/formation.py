"""Formation: turns registered keys and feeds into messages in the outbox."""

from collections.abc import Iterable, Mapping
from typing import Any

from restante.runtime.rules.mailbox import Rank
from restante.runtime.rules.pool import Worker
from restante.runtime.slot import Slot
from restante.runtime.stages.base import LaneStage, Site
from restante.runtime.stages.feeds import Feeds
from restante.runtime.stages.formers import Formers

_FEED_RANK = (5, 0)


class Formation(LaneStage):
    def __init__(self, site: Site, worker: Worker, slot: Slot) -> None:
        super().__init__(site, worker, slot)
        source = site.app.sources[worker.owner]
        self._driver = driver = site.open_source(source, site.codecs) if source.database else None
        self._formers = Formers(site, worker, slot, {**source.formers, **(driver.formers if driver else {})})
        self._feeds = Feeds(site, worker, slot, {**source.feeds, **(driver.feeds if driver else {})}, self._formers)

    def lanes(self) -> Mapping[Any, Rank]:
        if call := self.slot.interrupted:
            self._formers.blame(call)
            self._feeds.blame(call)
            self.slot.interrupted = None
        if self._driver and self._driver.has_news():
            self._feeds.hurry(self._driver.feeds)
        with self.site.node.read() as txn:
            due = {(self._formers, name): when for name, when in self._formers.due(txn).items()}
            due |= {(self._feeds, name): when for name, when in self._feeds.due(txn).items()}  # type: ignore[misc]
        lanes: dict[Any, Rank] = {}
        for (kind, name), when in due.items():
            if when <= self.site.clock():
                lanes[kind, name] = self.site.layout.rank(name) if kind is self._formers else _FEED_RANK
            else:
                self.wake_by(when)
        return lanes

    def work(self, lane: Any) -> Iterable[Worker]:
        kind, name = lane
        return {self.site.layout.sending.worker_for((self.worker.owner, formed)) for formed in kind.run(name)}

    def watched(self) -> list[int]:
        return self._driver.watched() if self._driver else []

    def close(self) -> None:
        if self._driver:
            self._driver.close()
