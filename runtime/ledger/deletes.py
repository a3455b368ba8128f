"""Keeps a delete after the earlier messages that refer to its object, and before the later ones.

Frames are admitted so that message ids follow the source's order between a delete and its object's children. Then:

- `ledger.referrers` counts, for each object, the unsettled messages that refer to it. Counting starts with a class's
  first delete, so an exchange without deletes pays nothing.
- When a delete is admitted, it takes that count with it into `ledger.pending_deletes`: exactly the earlier referrers.
  `must_wait` holds it until the count is 0.
- A source may name a parent's delete before it deletes or moves the children. `ledger.late_referrers` counts such
  messages for each delete. This wait runs against the order of acceptance, so it gives way if it closes a cycle.
"""

from collections.abc import Iterable, Iterator

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import Head, Message, MessageRef, Note, Objects, PendingDelete
from restante.runtime.ledger.transitions import PARKED
from restante.runtime.messages.frames import DELETE, FILTERED
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace


def must_wait(ledger: Ledger, object_id: ObjectId, head: Head) -> bool:
    """For a head that is a delete, or a filter's marker that removes a row.

    Children do not wait for a marker, so it waits for all of their messages, earlier or later.
    """
    if head.op == DELETE:
        pending = ledger.pending_deletes.get(object_id) or ()
        has_referrers = any(each.referrers for each in pending if each.message_id == head.message_id)
        return has_referrers or bool(ledger.late_referrers.get(head.message_id))
    plan = ledger.plan.classes.get(object_id.name)
    if head.op != FILTERED or not (plan and plan.guards_children) or ledger.present.get(object_id) is None:
        return False
    if object_id.name not in ledger.summary.counted:
        start_counting(ledger, object_id.name)
    first = _first_delete(ledger, object_id)
    return bool(first.referrers if first else ledger.referrers.get(object_id))


def precedes(ledger: Ledger, parent: ObjectId, message_id: int) -> bool:
    """Whether an unsettled delete of the parent comes before this message."""
    first = _first_delete(ledger, parent) if parent.name in ledger.summary.counted else None
    return first is not None and first.message_id < message_id


def between(ledger: Ledger, parents: Iterable[ObjectId], after: int, before: int) -> tuple[MessageRef, ...]:
    """The unsettled deletes of these objects whose ids lie between two others."""
    return tuple(
        MessageRef(parent, delete.message_id)
        for parent in parents
        if parent.name in ledger.summary.counted
        for delete in ledger.pending_deletes.get(parent) or ()
        if after < delete.message_id < before
    )


def is_any_held(ledger: Ledger, object_id: ObjectId) -> bool:
    """Whether any delete of the object has to wait."""
    pending = ledger.pending_deletes.get(object_id) or ()
    return any(delete.referrers or ledger.late_referrers.get(delete.message_id) for delete in pending)


def is_next(ledger: Ledger, object_id: ObjectId) -> bool:
    """Whether the object's head is a delete or a marker that waits."""
    head = ledger.heads.get(object_id)
    return head is not None and head.op in (DELETE, FILTERED) and head.state in PARKED


def held_up_by(ledger: Ledger, head: Head) -> Iterator[ObjectId]:
    """The objects whose head is a delete or a marker that waits for one of this object's messages."""
    for message_id, message in ledger.messages(head) if ledger.summary.counted else ():
        for parent in _referred_to(message.parents, message.note):
            if parent.name in ledger.summary.counted and is_next(ledger, parent):
                waiting = ledger.heads.require(parent)
                is_late = MessageRef(parent, waiting.message_id) in message.note.early_deletes
                if (is_late or not precedes(ledger, parent, message_id)) and must_wait(ledger, parent, waiting):
                    yield parent


def _first_delete(ledger: Ledger, object_id: ObjectId) -> PendingDelete | None:
    return next(iter(ledger.pending_deletes.get(object_id) or ()), None)


def _referred_to(parents: Objects, note: Note) -> Iterable[ObjectId]:
    return dict.fromkeys(parents + note.former_parents)


def start_counting(ledger: Ledger, name: str) -> None:
    """Counts the referrers of a class's objects, from now on."""
    ledger.summary.counted[name] = True
    messages: tuple[Iterator[tuple[object, Message]], ...] = ledger.heads.items(), ledger.queued.items()
    for table in messages:
        for _, message in table:
            for parent in _referred_to(message.parents, message.note):
                if parent.name == name:
                    _add_referrers(ledger, parent, 1)


def add_pending(ledger: Ledger, object_id: ObjectId, message_id: int) -> None:
    """For a delete that is being admitted."""
    if object_id.name in ledger.summary.counted:
        delete = PendingDelete(message_id, ledger.referrers.get(object_id) or 0)
        ledger.pending_deletes.put(object_id, (*(ledger.pending_deletes.get(object_id) or ()), delete))
        ledger.referrers.put(object_id, None)


def remove_pending(ledger: Ledger, object_id: ObjectId, message_id: int) -> bool:
    """For a delete that is settled. Returns whether it was pending.

    One that was skipped may still have referrers. They pass to the object's next delete.
    """
    if not (pending := ledger.pending_deletes.get(object_id)):
        return False
    first, *rest = pending
    if first.message_id != message_id:
        return False
    if rest:
        following, *others = rest
        rest = [replace(following, referrers=following.referrers + first.referrers), *others]
    elif first.referrers:
        _add_referrers(ledger, object_id, first.referrers)
    ledger.pending_deletes.put(object_id, tuple(rest) or None)
    return True


def count_referrer(ledger: Ledger, message_id: int, parents: Objects, note: Note) -> None:
    _recount(ledger, message_id, _referred_to(parents, note), 1)
    _recount_late(ledger, note.early_deletes, 1)


def uncount_referrer(ledger: Ledger, message_id: int, message: Message) -> list[ObjectId]:
    """Returns the parents whose delete it was the last to hold."""
    note = message.note
    freed = _recount(ledger, message_id, _referred_to(message.parents, note), -1)
    return freed + _recount_late(ledger, note.early_deletes, -1)


def _add_referrers(ledger: Ledger, parent: ObjectId, change: int) -> int:
    ledger.referrers.put(parent, (count := (ledger.referrers.get(parent) or 0) + change) or None)
    return count


def _recount(ledger: Ledger, message_id: int, parents: Iterable[ObjectId], change: int) -> list[ObjectId]:
    """A message counts on the first delete of its parent that comes after it, or else on the parent itself."""
    freed = []
    for parent in parents:
        if parent.name not in ledger.summary.counted:
            continue
        pending = ledger.pending_deletes.get(parent) or ()
        if delete := next((each for each in pending if each.message_id > message_id), None):
            recounted = PendingDelete(delete.message_id, left := delete.referrers + change)
            ledger.pending_deletes.put(parent, tuple([recounted if each is delete else each for each in pending]))
        else:
            left = _add_referrers(ledger, parent, change)
        if not left:
            freed.append(parent)
    return freed


def _recount_late(ledger: Ledger, early_deletes: Iterable[MessageRef], change: int) -> list[ObjectId]:
    freed = []
    for delete in early_deletes:
        left = (ledger.late_referrers.get(delete.message_id) or 0) + change
        ledger.late_referrers.put(delete.message_id, left or None)
        if not left:
            freed.append(delete.object_id)
    return freed


def release_late(ledger: Ledger, child: ObjectId, head: Head, parent: ObjectId) -> bool:
    """Lets a parent's deletes go ahead of a child's late messages. Returns whether there were any."""
    has_any = False
    for message_id, message in list(ledger.messages(head)):
        early_deletes = message.note.early_deletes
        if released := [delete for delete in early_deletes if delete.object_id == parent]:
            kept = tuple(delete for delete in early_deletes if delete.object_id != parent)
            ledger.set_note(child, message_id, replace(message.note, early_deletes=kept))
            _recount_late(ledger, released, -1)
            has_any = True
    return has_any


def hand_on(ledger: Ledger, object_id: ObjectId, head: Head, next_id: int) -> list[ObjectId]:
    """For a head that ends without being applied. Returns the parents whose delete that frees.

    The next message was to replace this one's parents in the target. It will meet those from before this one instead.
    """
    plan, note, next_note = ledger.plan.classes.get(object_id.name), head.note, ledger.queued.require(next_id).note
    may_have_run = note.redelivered and plan and plan.holds_parents and not plan.is_transactional
    possible = tuple(dict.fromkeys(note.possible_parents + (head.parents if may_have_run else ())))
    in_target = {*(ledger.present.get(object_id) or ()), *possible}
    former = [parent for parent in note.former_parents if parent in in_target]
    early = next_note.early_deletes + note.early_deletes + between(ledger, former, head.message_id, next_id)
    former += [parent for parent in next_note.former_parents if parent in in_target]
    ledger.set_note(object_id, next_id, replace(next_note, possible_parents=possible, had_row=note.had_row))
    still_early = [delete for delete in early if delete.object_id in in_target]
    return set_former_parents(ledger, object_id, next_id, former, still_early)


def set_former_parents(
    ledger: Ledger, object_id: ObjectId, message_id: int, former: Iterable[ObjectId], early: Iterable[MessageRef]
) -> list[ObjectId]:
    """For a queued version. Returns the parents whose delete that frees."""
    before = ledger.queued.require(message_id)
    note = replace(before.note, former_parents=tuple(dict.fromkeys(former)), early_deletes=tuple(dict.fromkeys(early)))
    ledger.set_note(object_id, message_id, note)
    count_referrer(ledger, message_id, before.parents, note)
    return uncount_referrer(ledger, message_id, before)
