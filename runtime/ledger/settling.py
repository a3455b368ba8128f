"""Ends a head, and moves up what was behind it or waiting for it."""

from collections.abc import Sequence

from restante.runtime.ledger import (
    deletes,
    delivered,
    filtered_parents,
    lateness,
    possible_children,
    requests,
    waiters,
    waking,
)
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import FOUND, Head, LastVersion
from restante.runtime.ledger.transitions import APPLIED, PARKED, SUPERSEDED, State
from restante.runtime.messages.frames import DELETE, FILTERED, PUT, Version
from restante.runtime.messages.object_ids import ObjectId


def settle(ledger: Ledger, object_ids: Sequence[ObjectId], state: State) -> None:
    """For distinct objects of one class. `readiness.classify` has to follow."""
    name = next(iter(object_ids)).name
    plan, heads = ledger.plan.classes.get(name), ledger.heads.require_all(object_ids)
    if ledger.observer:
        ledger.observer.settled(object_ids, heads, state)
    ledger.end_heads(name, object_ids, heads, state)
    if state is APPLIED:
        delivered.record(ledger, name, object_ids, heads)
    if name in ledger.summary.scales:
        lateness.record(ledger, object_ids, heads, state)
    ledger.release_frames(heads)
    # Most messages are puts that were applied at once, and those need nothing more.
    are_all_unusual = state is not APPLIED or bool(ledger.summary.counted)
    for object_id, head in zip(object_ids, heads):
        if are_all_unusual or head.op != PUT or head.queue or head.stored_note:
            _clear_up(ledger, object_id, head, state)
    if plan and plan.suppliers and are_all_unusual:
        requests.note_settled(ledger, object_ids, heads, state)
    if state is not SUPERSEDED and plan and plan.has_children and plan.is_filtered:
        markers = {each: head.message_id for each, head in zip(object_ids, heads) if head.op == FILTERED}
        filtered_parents.remember(ledger, markers)
        if state is APPLIED and ledger.summary.filtered_parents:
            filtered_parents.forget(ledger, [each for each in object_ids if each not in markers])
    if name in ledger.summary.awaited:
        if state is APPLIED:
            waking.wake(ledger, object_ids)
        elif state is not SUPERSEDED and possible_children.may_exist(ledger, name):
            waking.wake_deletes(ledger, object_ids)


def settle_outdated(ledger: Ledger, object_id: ObjectId, row_version: Version) -> None:
    """For a head whose row is newer. The row stays even if the head is a delete, so its children may go on."""
    version = ledger.versions.get(ledger.heads.require(object_id).message_id)
    settle(ledger, [object_id], SUPERSEDED)
    if version is not None:  # the row's own is not held against later messages, since an operator may mend the row
        ledger.last_versions.put(object_id, LastVersion(version, PUT, SUPERSEDED, row_version))
    plan = ledger.plan.classes.get(object_id.name)
    if plan and plan.has_children and ledger.present.get(object_id) is None:
        ledger.present.put(object_id, FOUND)
    waking.wake(ledger, [object_id])


def _clear_up(ledger: Ledger, object_id: ObjectId, head: Head, state: State) -> None:
    note, is_applied = head.note, state is APPLIED
    if not is_applied and head.state in PARKED:
        waiters.leave(ledger, object_id, waiters.awaitable(head))
    elif note.watching:
        waiters.leave(ledger, object_id, note.watching)

    if is_applied and head.op != PUT:
        ledger.present.put(object_id, None)
        ledger.summary.deletes += 1
        if ledger.summary.has_memos:
            ledger.effects.memos[object_id] = None
    elif not is_applied and not head.queue and note.had_row and ledger.present.get(object_id) is None:
        # A resend is given up, so the row from before it counts again.
        ledger.present.put(object_id, note.possible_parents)

    freed = []
    if queue := head.queue:
        if not is_applied and (note or ledger.queued.require(queue.first_id).note):
            freed = deletes.hand_on(ledger, object_id, head, queue.first_id)
        ledger.to_classify.append(object_id)
        if ledger.advance(object_id, queue).queue:
            ledger.to_supersede[object_id] = None
    if head.op == DELETE and deletes.remove_pending(ledger, object_id, head.message_id):
        waking.wake(ledger, [object_id])  # later children waited for this delete
    if ledger.summary.counted:
        freed += deletes.uncount_referrer(ledger, head.message_id, head)
    if is_applied and note.former_parents:  # the target may have refused their deletes because of this object's row
        freed += [parent for parent in note.former_parents if (own := ledger.heads.get(parent)) and own.note.needs]
        lateness.retry_deletes(ledger, note.former_parents)
    if freed:
        waking.wake_freed(ledger, freed)
