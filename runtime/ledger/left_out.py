"""The parents that a route's filter has left out. They only explain a child's wait, so the oldest make room."""

from restante.runtime.ledger.ledger import PAGE, Ledger
from restante.runtime.ledger.lifecycle import ObjectId

MOST = 50_000  # beside those that a child waits for
_FORGETTING = "forgetting"  # a queue of chores


def note(ledger: Ledger, markers: dict[ObjectId, int]) -> None:
    ledger.left_out.put_all(markers)
    pairs, summary = list(markers.items()), ledger.summary
    room = 2 * len(pairs)
    while room > 0 and summary.left_out > MOST:
        page = ledger.chores.pop(_FORGETTING)
        summary.left_out, room = summary.left_out - len(page), room - len(page)
        for object_id, message_id in page:
            if ledger.left_out.get(object_id) == message_id:
                pairs.append((object_id, message_id)) if ledger.waiters.get(object_id) else ledger.left_out.put(
                    object_id, None
                )
    for start in range(0, len(pairs), PAGE):
        ledger.chores.push(_FORGETTING, tuple(pairs[start : start + PAGE]))
    summary.left_out += len(pairs)


def may_be_forgotten(ledger: Ledger, object_id: ObjectId) -> bool:
    """For an object that has no entry."""
    plan = ledger.plan.classes.get(object_id[0])
    return bool(plan and plan.is_filtered) and ledger.summary.left_out > MOST // 2
