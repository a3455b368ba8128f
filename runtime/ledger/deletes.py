"""Keeps a delete after the earlier messages that refer to its object, and before the later ones.

Frames are admitted so that message ids follow the source's order between a delete and its object's children. Each
unsettled message is counted on its parents. When a delete is admitted it takes over its object's count: exactly the
earlier referrers. Counting starts with a class's first delete, so an exchange without deletes pays nothing.

A source may name a parent's delete before it deletes or moves the children. Such a late message is counted on that
delete too. This wait runs against the order of acceptance, so it gives way if it closes a cycle.
"""

from collections.abc import Iterable, Iterator

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.lifecycle import MID, NOTE, OP, ORPHANED, REFS, STATE, WAITING, Head, Note, ObjectId, Refs
from restante.runtime.messages.frames import DELETE, FILTERED


def held_by(refs: Refs, note: Note | None) -> Iterable[ObjectId]:
    return dict.fromkeys((*refs, *note["held"]) if note and "held" in note else refs)


def _count(ledger: Ledger, parent: ObjectId, change: int) -> int:
    ledger.referrers.put(parent, (count := (ledger.referrers.get(parent) or 0) + change) or None)
    return count


def track(ledger: Ledger, name: str) -> None:
    """Starts to count the referrers of a class's objects."""
    ledger.summary.tracked[name] = True
    messages = ((head[REFS], head[NOTE]) for _, head in ledger.heads.items())
    for group in (messages, ((later[1], later[2]) for _, later in ledger.later.items())):
        for refs, note in group:
            for parent in held_by(refs, note):
                if parent[0] == name:
                    _count(ledger, parent, 1)


def hold(ledger: Ledger, message_id: int, refs: Refs, note: Note | None) -> None:
    _recount(ledger, message_id, held_by(refs, note), 1)
    if note:
        _recount_late(ledger, note.get("frees", ()), 1)


def doom(ledger: Ledger, object_id: ObjectId, message_id: int) -> None:
    if object_id[0] in ledger.summary.tracked:
        ledger.doomed.put(
            object_id, (*(ledger.doomed.get(object_id) or ()), (message_id, ledger.referrers.get(object_id) or 0))
        )
        ledger.referrers.put(object_id, None)


def let_go(ledger: Ledger, message_id: int, refs: Refs, note: Note | None) -> list[ObjectId]:
    """Uncounts a settled message. Returns the parents whose delete it was the last to hold."""
    freed = _recount(ledger, message_id, held_by(refs, note), -1)
    return freed + _recount_late(ledger, note.get("frees", ()), -1) if note else freed


def _recount_late(ledger: Ledger, deletes: Iterable[tuple[ObjectId, int]], change: int) -> list[ObjectId]:
    freed = []
    for parent, delete in deletes:
        ledger.late.put(delete, (count := (ledger.late.get(delete) or 0) + change) or None)
        freed += [parent] * (not count)
    return freed


def between(ledger: Ledger, parents: Iterable[ObjectId], after: int, before: int) -> tuple[tuple[ObjectId, int], ...]:
    """The unsettled deletes of these objects whose ids lie between two others."""
    pending = ((parent, ledger.doomed.get(parent)) for parent in parents if parent[0] in ledger.summary.tracked)
    return tuple((parent, delete) for parent, own in pending for delete, _ in own or () if after < delete < before)


def release_late(ledger: Ledger, child: ObjectId, head: Head, parent: ObjectId) -> bool:
    """Lets a parent's deletes go ahead of a child's late messages. Returns whether there were any."""
    has_any = False
    for message_id, _, _, note in list(ledger.messages(head)):
        frees = note.get("frees", ()) if note else ()
        if dropped := [each for each in frees if each[0] == parent]:
            ledger.annotate(child, message_id, frees=tuple(each for each in frees if each[0] != parent) or None)
            _recount_late(ledger, dropped, -1)
            has_any = True
    return has_any


def _recount(ledger: Ledger, message_id: int, parents: Iterable[ObjectId], change: int) -> list[ObjectId]:
    freed = []
    for parent in parents:
        if parent[0] not in ledger.summary.tracked:
            continue
        pending = list(ledger.doomed.get(parent) or ())
        at = next((at for at, (delete, _) in enumerate(pending) if delete > message_id), None)
        if at is None:
            freed += [parent] * (not _count(ledger, parent, change))
        else:
            pending[at] = (pending[at][0], pending[at][1] + change)
            ledger.doomed.put(parent, tuple(pending))
            if not pending[at][1]:
                freed.append(parent)
    return freed


def forget(ledger: Ledger, object_id: ObjectId, message_id: int) -> bool:
    """Removes a settled delete. If it was skipped, its referrers pass to the next delete of the object."""
    pending = ledger.doomed.get(object_id)
    if not pending or pending[0][0] != message_id:
        return False
    (_, left), *rest = pending
    if rest:
        rest[0] = (rest[0][0], rest[0][1] + left)
    elif left:
        _count(ledger, object_id, left)
    ledger.doomed.put(object_id, tuple(rest) or None)
    return True


def hand_on(ledger: Ledger, object_id: ObjectId, head: Head, following: int) -> list[ObjectId]:
    """For a message that ends unapplied: the next holds the parents that the target's object has, in place of this
    one's. Returns the parents whose delete that frees."""
    plan, note = ledger.plan.classes.get(object_id[0]), head[NOTE] or {}
    may_have_run = "redelivered" in note and plan and plan.holds_parents and not plan.is_transactional
    maybe = tuple(dict.fromkeys((*note.get("maybe", ()), *(head[REFS] if may_have_run else ()))))
    standing = {*(ledger.present.get(object_id) or ()), *maybe}
    theirs = ledger.later.get(following)[2] or {}  # type: ignore[index]
    held = [parent for parent in note.get("held", ()) if parent in standing]
    frees = (*theirs.get("frees", ()), *note.get("frees", ()), *between(ledger, held, head[MID], following))
    held += [parent for parent in theirs.get("held", ()) if parent in standing]
    ledger.annotate(object_id, following, maybe=maybe or None, had_row=note.get("had_row"))
    return hold_instead(ledger, object_id, following, held, [each for each in frees if each[0] in standing])


def hold_instead(
    ledger: Ledger,
    object_id: ObjectId,
    message_id: int,
    held: Iterable[ObjectId],
    frees: Iterable[tuple[ObjectId, int]],
) -> list[ObjectId]:
    """Changes what a message behind a head holds. Returns the parents whose delete that frees."""
    _, refs, before, _ = ledger.later.get(message_id)  # type: ignore[misc]
    ledger.annotate(
        object_id, message_id, held=tuple(dict.fromkeys(held)) or None, frees=tuple(dict.fromkeys(frees)) or None
    )
    hold(ledger, message_id, refs, ledger.later.get(message_id)[2])  # type: ignore[index]
    return let_go(ledger, message_id, refs, before)


def precedes(ledger: Ledger, parent: ObjectId, message_id: int) -> bool:
    """Whether an unsettled delete of the parent comes before this message."""
    return (
        parent[0] in ledger.summary.tracked
        and bool(pending := ledger.doomed.get(parent))
        and pending[0][0] < message_id
    )  # type: ignore[index]


def referrers_of(ledger: Ledger, object_id: ObjectId, message_id: int) -> int:
    return dict(ledger.doomed.get(object_id) or ()).get(message_id, 0)


def is_held(ledger: Ledger, object_id: ObjectId) -> bool:
    """Whether any delete of the object has to wait."""
    return any(left or ledger.late.get(delete) for delete, left in ledger.doomed.get(object_id) or ())


def must_wait(ledger: Ledger, object_id: ObjectId, head: Head) -> bool:
    """For a head that is a delete, or a marker that removes a row. Children do not wait for a marker, so it waits for
    all of theirs."""
    if head[OP] == DELETE:
        return bool(referrers_of(ledger, object_id, head[MID]) or ledger.late.get(head[MID]))
    plan = ledger.plan.classes.get(object_id[0])
    if head[OP] != FILTERED or not (plan and plan.guards_children) or ledger.present.get(object_id) is None:
        return False
    if object_id[0] not in ledger.summary.tracked:
        track(ledger, object_id[0])
    pending = ledger.doomed.get(object_id)
    return bool(pending[0][1] if pending else ledger.referrers.get(object_id))


def is_next(ledger: Ledger, object_id: ObjectId) -> bool:
    """Whether the object's oldest message is a delete or a marker that waits."""
    head = ledger.heads.get(object_id)
    return bool(head and head[OP] in (DELETE, FILTERED) and head[STATE] in (WAITING, ORPHANED))


def held_up_by(ledger: Ledger, head: Head) -> Iterator[ObjectId]:
    """The objects whose oldest message is a delete or a marker that waits for one of this object's messages."""
    for message_id, _, refs, note in ledger.messages(head) if ledger.summary.tracked else ():
        for parent in held_by(refs, note):
            if parent[0] in ledger.summary.tracked and is_next(ledger, parent):
                waiting: Head = ledger.heads.get(parent)  # type: ignore[assignment]
                is_late = bool(note and (parent, waiting[MID]) in note.get("frees", ()))
                if (is_late or not precedes(ledger, parent, message_id)) and must_wait(ledger, parent, waiting):
                    yield parent
