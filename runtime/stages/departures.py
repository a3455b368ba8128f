"""The order in which frames leave the node's queues.

Where sources share a class's keys, their frames reach a local pool in the order of acceptance, and the ledger admits
them in the pool's order. Their numbers would not serve there, since a restored node may give those out again.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat, takewhile

from restante.runtime.scheduling.layout import Layout
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import BUS, OUTBOX, QUEUES, Queue
from restante.runtime.store.records import Entry

Departure = tuple[Queue, Entry]


def sharing_keys(layout: Layout, queues: Iterable[Queue]) -> list[list[Queue]]:
    """Groups the queues whose frames have to keep one order."""
    groups = defaultdict(list)
    for queue in queues:
        receiver, source, name = queue
        is_apart = name not in layout.app.classes or layout.app.classes[name].scope == "source"
        groups[receiver, name, is_apart and source].append(queue)
    return list(groups.values())


def in_turn(
    txn: Txn, layout: Layout, group: Sequence[Queue], sent: Callable[[Queue], int] = lambda _: 0
) -> Iterator[Departure]:
    """A group's frames after those that were sent, up to one that has to follow a frame which is not routed yet."""
    receiver, _, name = group[0]
    lanes = (zip(repeat(queue), QUEUES.entries(txn, queue, sent(queue))) for queue in group)
    merged = heapq.merge(*lanes, key=lambda departure: departure[1].number)
    if name not in layout.app.classes or layout.app.classes[name].scope != "shared":
        return iter(merged)
    streams = [(source, name) for source in layout.sources_of(receiver, name)]
    firsts = (next(table.entries(txn, stream), None) for stream in streams for table in (BUS, OUTBOX))
    unrouted = min((entry.number for entry in firsts if entry), default=2**64)
    return takewhile(lambda departure: departure[1].number < unrouted, merged)
