"""The order in which frames leave the node's queues.

Several sources may share the keys of a class. Their frames must then reach a receiver's local pool in the order of
acceptance, because the ledger admits frames in the pool's order. The ledger could not sort them by number instead,
since a node that is restored from a backup may give numbers out again.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat, takewhile
from typing import NamedTuple

from restante.runtime.scheduling.layout import Layout
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import BUS, OUTBOX, QUEUES, Queue
from restante.runtime.store.records import Entry


class Departure(NamedTuple):
    """A frame's entry, and the queue that it is to leave."""

    queue: Queue
    entry: Entry


def sharing_keys(layout: Layout, queues: Iterable[Queue]) -> list[list[Queue]]:
    """Groups the queues whose frames have to keep one order."""
    groups = defaultdict(list)
    for receiver, source, name in queues:
        is_per_source = name not in layout.app.classes or layout.app.classes[name].scope == "source"
        groups[receiver, name, is_per_source and source].append(Queue(receiver, source, name))
    return list(groups.values())


def in_acceptance_order(
    txn: Txn, layout: Layout, group: Sequence[Queue], sent: Callable[[Queue], int] = lambda _: 0
) -> Iterator[Departure]:
    """A group's frames in the order of acceptance, after the number that `sent` gives for each queue.

    It stops where an older frame of another source is still to be routed, since that one has to leave first.
    """
    receiver, _, name = group[0]
    lanes = (map(Departure, repeat(queue), QUEUES.entries(txn, queue, sent(queue))) for queue in group)
    merged = heapq.merge(*lanes, key=lambda departure: departure.entry.number)
    if name not in layout.app.classes or layout.app.classes[name].scope != "shared":
        return iter(merged)
    streams = [(source, name) for source in layout.sources_of(receiver, name)]
    firsts = (next(table.entries(txn, stream), None) for stream in streams for table in (BUS, OUTBOX))
    unrouted = min((entry.number for entry in firsts if entry), default=2**64)
    return takewhile(lambda departure: departure.entry.number < unrouted, merged)
