"""Answers a table feed's questions about what it has published."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from restante.runtime.ledger.summary import ALL_CLASSES
from restante.runtime.ledger.transitions import RUNNABLE
from restante.runtime.messages.frames import FrameView, Key
from restante.runtime.operations.ledger_view import view
from restante.runtime.operations.status import StatusReader
from restante.runtime.ports.source import Backlog
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node, sent_rows, unformed


class StoredPublishedRows:
    def __init__(self, context: NodeContext, source: str) -> None:
        self._context = context
        self._source = source

    def sent(self, name: str) -> Iterator[list[tuple[str, Any]]]:
        start: bytes | None = b""
        while start is not None:
            with self._context.node.read() as txn:
                rows, start = sent_rows.page(txn, self._source, name, start)
            yield rows

    def look_up(self, name: str, rows: Sequence[str]) -> list[Any]:
        with self._context.node.read() as txn:
            return sent_rows.get(txn, self._source, name, rows)

    @cached_property
    def _status(self) -> StatusReader:
        return StatusReader(self._context.app, self._context.clock)

    def backlog(self) -> Backlog:
        status = self._status.read()
        summaries = [receiver.summary for receiver in status.receivers.values()]
        has_pause = any(summary.paused for summary in summaries)
        return Backlog(
            status.total("queued"),
            status.total("waiting"),
            bool(status.total("failed", "retrying")) or has_pause,
            any(summary.halt or ALL_CLASSES in summary.paused for summary in summaries),
            any(each.is_moving and not each.summary.halt for each in status.receivers.values()),
            has_pause,
        )

    def accepts(self) -> int:
        with self._context.node.read() as txn:
            return int(node.META.get(txn, "accepts", 0))

    def unsettled(self, name: str) -> dict[Key, bool]:
        """Each key with unsettled messages, and whether they are moving. It reads downstream, so it misses none."""
        context, lane = self._context, (self._source, name)
        with context.node.read() as txn:
            stuck = [address.key for address, _ in unformed.items(txn) if (address.source, address.name) == lane]
            backlogs = (each for each in node.backlogs(txn, context.layout.routes) if (each.source, each.name) == lane)
            frames = (node.FRAMES.get(txn, (*lane, entry.number)) for each in backlogs for entry in each.entries)
            moving = [key for frame in frames for key in FrameView(frame).index.keys]
        for receiver in context.app.receivers:
            with view(context, receiver) as seen:
                for entry in local_pool.ARRIVALS.entries(seen.txn, lane):
                    moving += FrameView(local_pool.FRAMES.get(seen.txn, entry.number)).index.keys
                for object_id, head in seen.ledger.heads.items():
                    if object_id.name == name:
                        (moving if head.state in RUNNABLE else stuck).append(object_id.key)
        return dict.fromkeys(stuck, False) | dict.fromkeys(moving, True)
