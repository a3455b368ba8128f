"""Answers a table feed's questions about what it has published."""

from collections.abc import Iterator
from typing import Any

from restante.runtime.ledger.lifecycle import GROUPED, READY, STATE
from restante.runtime.messages.frames import FrameView, Key
from restante.runtime.operations.reading import view
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node, sent_rows


class StoredRecall:
    def __init__(self, context: NodeContext, source: str) -> None:
        self._context = context
        self._source = source

    def sent(self, name: str) -> Iterator[list[tuple[str, Any]]]:
        start: bytes | None = b""
        while start is not None:
            with self._context.node.read() as txn:
                rows, start = sent_rows.page(txn, self._source, name, start)
            yield rows

    def accepts(self) -> int:
        with self._context.node.read() as txn:
            return int(node.META.get(txn, "accepts", 0))

    def unsettled(self, name: str) -> dict[Key, bool]:
        """Reading downstream misses none."""
        context, lane = self._context, (self._source, name)
        with context.node.read() as txn:
            stuck = [key for (source, kind, key), _ in node.UNFORMED.items(txn) if (source, kind) == lane]
            backlogs = (each for each in node.backlogs(txn, context.layout.routes) if (each.source, each.name) == lane)
            frames = (node.FRAMES.get(txn, (*lane, entry.number)) for each in backlogs for entry in each.entries)
            moving = [key for frame in frames for key in FrameView(frame).index[0]]
        for receiver in context.app.receivers:
            with view(context, receiver) as seen:
                for entry in local_pool.ARRIVALS.entries(seen.txn, lane):
                    moving += FrameView(local_pool.FRAMES.get(seen.txn, entry.number)).index[0]
                for object_id, head in seen.ledger.heads.items():
                    if object_id[0] == name:
                        (moving if head[STATE] in (READY, GROUPED) else stuck).append(object_id[1])
        return dict.fromkeys(stuck, False) | dict.fromkeys(moving, True)
