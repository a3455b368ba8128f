"""Drops the keys of settled messages from the ledger's hints, where they would lie until the hint's next use.

Each use of a hint checks the head, so none of this changes what the ledger does. A queue keeps its number of pages,
which fences, sweeps and searches count.
"""

from collections.abc import Iterator
from itertools import compress

from restante.runtime.ledger import delivered, filtered_parents, possible_children
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.queues import ONE_CYCLE, ObjectPage, TimerKind
from restante.runtime.messages.structs import replace


def drop_settled(ledger: Ledger) -> Iterator[int]:
    """Of all but the waiter lists. Yields how many keys it has looked at, wherever steps may come between."""
    yield from _from_ready_lanes(ledger)
    yield from _from_timers(ledger)
    yield from possible_children.drop_settled(ledger)
    yield from filtered_parents.drop_forgotten(ledger)
    for name in list(ledger.summary.key_logs):
        yield from delivered.fold_deletes(ledger, name)


def _from_ready_lanes(ledger: Ledger) -> Iterator[int]:
    """A cycle's page stays whole, since a member that has gone is what breaks the group up."""
    for lane in [lane for lane in ledger.ready.ends if lane.op != ONE_CYCLE]:
        for position, page in ledger.ready.pages(lane):
            if len(left := ObjectPage(filter(ledger.heads.get, page))) < len(page):
                ledger.ready.replace(lane, position, left)
            yield len(page)


def _from_timers(ledger: Ledger) -> Iterator[int]:
    for queue in list(ledger.timers.ends):
        is_live = ledger.requests.get if queue.kind in (TimerKind.ASK, TimerKind.EXPIRE) else ledger.heads.get
        for position, timer in ledger.timers.pages(queue):
            live = [is_live(object_id) is not None for object_id in timer.object_ids]
            if not all(live):
                object_ids, message_ids = compress(timer.object_ids, live), compress(timer.message_ids, live)
                left = replace(timer, object_ids=tuple(object_ids), message_ids=tuple(message_ids))
                ledger.timers.replace(queue, position, left)
            yield len(live)
