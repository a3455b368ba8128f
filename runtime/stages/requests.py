"""Carries a receiver's requests for missing parents from its local pool to the registered keys of their source.

Receiving does so within a node, and the link between two. The source's node commits first, with the ids of the pages
that it has taken. Until the pool has dropped those, they are offered again, and their ids show them for repeats.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from restante.runtime.messages.frames import Key
from restante.runtime.scheduling.pool import Worker, requested_lane
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import node, registered_keys
from restante.runtime.store.local_pool import REQUESTS
from restante.runtime.store.node import Queue
from restante.runtime.store.outbox import Outbox

_KEYS_A_STEP = 8192
_PAGES_A_STEP = 256

Pages = Sequence[tuple[int, Sequence[Key]]]  # each with its id


class Requests(NamedTuple):
    """Names a receiver's requests for one stream. The replies come through this queue."""

    queue: Queue


class Watch:
    """Finds the requests of some receivers. That takes a read of each pool, so a busy worker seldom looks."""

    def __init__(self, context: NodeContext, receivers: Sequence[str]) -> None:
        self._context = context
        self._receivers = receivers
        self._skipped = 0

    def waiting(self, *, is_busy: bool) -> list[Requests]:
        if is_busy and self._skipped < len(self._receivers):
            self._skipped += 1
            return []
        found = []
        for receiver in self._receivers:
            with self._context.pool(receiver).read() as txn:
                found += [Requests(Queue(receiver, *stream)) for stream in REQUESTS.totals(txn)]
        self._skipped = len(self._receivers) if found else 0
        return found


def first_pages(context: NodeContext, queue: Queue) -> Pages:
    with context.pool(queue.receiver).read() as txn:
        return [(each.number, each.value) for each in REQUESTS.first(txn, queue.stream, _KEYS_A_STEP, _PAGES_A_STEP)]


def register(context: NodeContext, queue: Queue, pages: Pages) -> set[Worker]:
    """At the source's node. Returns the workers that have new keys."""
    lane, memory = requested_lane(queue.source, queue.name, queue.receiver), ("requests", *queue)
    outbox = Outbox(context.node, context.app, queue.source)
    with context.node.write() as txn:
        taken = set(node.META.get(txn, memory, ()))
        keys = [key for page_id, page in pages if page_id not in taken for key in page]
        if keys:
            outbox.require_room(txn, 64 * len(keys))
            node.META.put(txn, memory, [page_id for page_id, _ in pages])
        return set(map(context.layout.former, registered_keys.register(txn, lane, keys, context.clock())))


def drop(context: NodeContext, queue: Queue, page_ids: Collection[int]) -> None:
    """For pages that their source has taken."""
    with context.pool(queue.receiver).write() as txn:
        firsts = REQUESTS.first(txn, queue.stream, _KEYS_A_STEP, _PAGES_A_STEP)
        REQUESTS.remove(txn, queue.stream, [entry for entry in firsts if entry.number in page_ids])


def hand_over(context: NodeContext, queue: Queue) -> set[Worker]:
    """Within one node. Requests that the topology no longer has an answer to are dropped."""
    pages = first_pages(context, queue)
    workers = register(context, queue, pages) if context.layout.is_supplied(queue) else set()
    drop(context, queue, {page_id for page_id, _ in pages})
    return workers
