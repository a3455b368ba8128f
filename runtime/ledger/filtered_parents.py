"""The parents that a route's filter has left out. They only explain a child's wait, so the oldest are forgotten."""

from collections.abc import Iterable, Iterator, Mapping

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.queues import PAGE, MessagePage
from restante.runtime.ledger.records import MessageRef
from restante.runtime.messages.object_ids import ObjectId

MOST = 50_000  # beside those that a child waits for
_FORGETTING = "forgetting"  # names their queue


def remember(ledger: Ledger, markers: Mapping[ObjectId, int]) -> None:
    """`markers` has the id of the message that left each out."""
    ledger.filtered_parents.put_all(markers)
    newest, summary = list(map(MessageRef, markers, markers.values())), ledger.summary
    room = 2 * len(newest)
    while room > 0 and summary.filtered_parents > MOST:
        page = ledger.parents_to_forget.pop(_FORGETTING)
        summary.filtered_parents -= len(page)
        room -= len(page)
        for marker in page:
            if ledger.filtered_parents.get(marker.object_id) != marker.message_id:
                continue
            if ledger.waiters.get(marker.object_id):
                newest.append(marker)
            else:
                ledger.filtered_parents.put(marker.object_id, None)
    for start in range(0, len(newest), PAGE):
        ledger.parents_to_forget.push(_FORGETTING, MessagePage(newest[start : start + PAGE]))
    summary.filtered_parents += len(newest)


def forget(ledger: Ledger, object_ids: Iterable[ObjectId]) -> None:
    """For those that the filter has let through since, or that it is to be asked about again."""
    ledger.filtered_parents.put_all(dict.fromkeys(filter(ledger.filtered_parents.get, object_ids)))


def drop_forgotten(ledger: Ledger) -> Iterator[int]:
    """Takes those that have no entry out of the queue. Yields how many it has looked at, wherever it may pause."""
    queue = ledger.parents_to_forget
    for _ in range(queue.length(_FORGETTING)):
        page = queue.pop(_FORGETTING) if queue.length(_FORGETTING) else ()
        if left := [each for each in page if ledger.filtered_parents.get(each.object_id) == each.message_id]:
            queue.push(_FORGETTING, MessagePage(left))
        ledger.summary.filtered_parents -= len(page) - len(left)
        yield len(page)


def may_be_forgotten(ledger: Ledger, object_id: ObjectId) -> bool:
    """For an object that has no entry."""
    plan = ledger.plan.classes.get(object_id.name)
    return bool(plan and plan.is_filtered) and ledger.summary.filtered_parents > MOST // 2
