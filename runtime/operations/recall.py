"""Answers a table feed's questions about what it has published."""

from collections.abc import Iterator
from typing import Any

from restante.runtime.frames import FrameView, Key
from restante.runtime.operations.reading import view
from restante.runtime.rules.lifecycle import GROUPED, READY, STATE
from restante.runtime.site import Site
from restante.runtime.store import local_pool, node, sent_rows


class StoredRecall:
    def __init__(self, site: Site, source: str) -> None:
        self._site = site
        self._source = source

    def sent(self, name: str) -> Iterator[list[tuple[str, Any]]]:
        start: bytes | None = b""
        while start is not None:
            with self._site.node.read() as txn:
                rows, start = sent_rows.page(txn, self._source, name, start)
            yield rows

    def accepts(self) -> int:
        with self._site.node.read() as txn:
            return int(node.META.get(txn, "accepts", 0))

    def unsettled(self, name: str) -> dict[Key, bool]:
        """Reading downstream misses none."""
        site, lane = self._site, (self._source, name)
        with site.node.read() as txn:
            stuck = [key for (source, kind, key), _ in node.UNFORMED.items(txn) if (source, kind) == lane]
            backlogs = (each for each in node.backlogs(txn, site.layout.routes) if (each.source, each.name) == lane)
            frames = (node.FRAMES.get(txn, (*lane, entry.number)) for each in backlogs for entry in each.entries)
            moving = [key for frame in frames for key in FrameView(frame).index[0]]
        for receiver in site.app.receivers:
            with view(site, receiver) as seen:
                for entry in local_pool.ARRIVALS.entries(seen.txn, lane):
                    moving += FrameView(local_pool.FRAMES.get(seen.txn, entry.number)).index[0]
                for obj, head in seen.ledger.heads.items():
                    if obj[0] == name:
                        (moving if head[STATE] in (READY, GROUPED) else stuck).append(obj[1])
        return dict.fromkeys(stuck, False) | dict.fromkeys(moving, True)
