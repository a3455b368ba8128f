"""Keeps a delete after the earlier messages that refer to its object, and before the later ones.

Frames are admitted so that message ids follow the source's order between a delete and its object's children. Each
unsettled message is counted on its parents. When a delete is admitted it takes over its object's count: exactly the
earlier referrers. Counting starts with a class's first delete, so an exchange without deletes pays nothing.

A source may name a parent's delete before it deletes or moves the children. Such a late message is counted on that
delete too. This wait runs against the order of acceptance, so it gives way if it closes a cycle.
"""

from collections.abc import Iterable, Iterator

from restante.runtime.frames import DELETE, FILTERED
from restante.runtime.rules.ledger import Ledger
from restante.runtime.rules.lifecycle import MID, NOTE, OP, ORPHANED, REFS, STATE, WAITING, Head, Note, Obj, Refs


def held_by(refs: Refs, note: Note | None) -> Iterable[Obj]:
    return dict.fromkeys((*refs, *note["held"]) if note and "held" in note else refs)


def _count(ledger: Ledger, parent: Obj, change: int) -> int:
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


def hold(ledger: Ledger, mid: int, refs: Refs, note: Note | None) -> None:
    _recount(ledger, mid, held_by(refs, note), 1)
    if note:
        _recount_late(ledger, note.get("frees", ()), 1)


def doom(ledger: Ledger, obj: Obj, mid: int) -> None:
    if obj[0] in ledger.summary.tracked:
        ledger.doomed.put(obj, (*(ledger.doomed.get(obj) or ()), (mid, ledger.referrers.get(obj) or 0)))
        ledger.referrers.put(obj, None)


def let_go(ledger: Ledger, mid: int, refs: Refs, note: Note | None) -> list[Obj]:
    """Uncounts a settled message. Returns the parents whose delete it was the last to hold."""
    freed = _recount(ledger, mid, held_by(refs, note), -1)
    return freed + _recount_late(ledger, note.get("frees", ()), -1) if note else freed


def _recount_late(ledger: Ledger, deletes: Iterable[tuple[Obj, int]], change: int) -> list[Obj]:
    freed = []
    for parent, delete in deletes:
        ledger.late.put(delete, (count := (ledger.late.get(delete) or 0) + change) or None)
        freed += [parent] * (not count)
    return freed


def between(ledger: Ledger, parents: Iterable[Obj], after: int, before: int) -> tuple[tuple[Obj, int], ...]:
    """The unsettled deletes of these objects whose ids lie between two others."""
    pending = ((parent, ledger.doomed.get(parent)) for parent in parents if parent[0] in ledger.summary.tracked)
    return tuple((parent, delete) for parent, own in pending for delete, _ in own or () if after < delete < before)


def release_late(ledger: Ledger, child: Obj, head: Head, parent: Obj) -> bool:
    """Lets a parent's deletes go ahead of a child's late messages. Returns whether there were any."""
    has_any = False
    for mid, _, _, note in list(ledger.messages(head)):
        frees = note.get("frees", ()) if note else ()
        if dropped := [each for each in frees if each[0] == parent]:
            ledger.annotate(child, mid, frees=tuple(each for each in frees if each[0] != parent) or None)
            _recount_late(ledger, dropped, -1)
            has_any = True
    return has_any


def _recount(ledger: Ledger, mid: int, parents: Iterable[Obj], change: int) -> list[Obj]:
    freed = []
    for parent in parents:
        if parent[0] not in ledger.summary.tracked:
            continue
        pending = list(ledger.doomed.get(parent) or ())
        at = next((at for at, (delete, _) in enumerate(pending) if delete > mid), None)
        if at is None:
            freed += [parent] * (not _count(ledger, parent, change))
        else:
            pending[at] = (pending[at][0], pending[at][1] + change)
            ledger.doomed.put(parent, tuple(pending))
            if not pending[at][1]:
                freed.append(parent)
    return freed


def forget(ledger: Ledger, obj: Obj, mid: int) -> bool:
    """Removes a settled delete. If it was skipped, its referrers pass to the next delete of the object."""
    pending = ledger.doomed.get(obj)
    if not pending or pending[0][0] != mid:
        return False
    (_, left), *rest = pending
    if rest:
        rest[0] = (rest[0][0], rest[0][1] + left)
    elif left:
        _count(ledger, obj, left)
    ledger.doomed.put(obj, tuple(rest) or None)
    return True


def hand_on(ledger: Ledger, obj: Obj, head: Head, following: int) -> list[Obj]:
    """For a message that ends unapplied: the next holds the parents that the target's object has, in place of this
    one's. Returns the parents whose delete that frees."""
    plan, note = ledger.plan.classes.get(obj[0]), head[NOTE] or {}
    may_have_run = "redelivered" in note and plan and plan.holds_parents and not plan.is_transactional
    maybe = tuple(dict.fromkeys((*note.get("maybe", ()), *(head[REFS] if may_have_run else ()))))
    standing = {*(ledger.present.get(obj) or ()), *maybe}
    theirs = ledger.later.get(following)[2] or {}  # type: ignore[index]
    held = [parent for parent in note.get("held", ()) if parent in standing]
    frees = (*theirs.get("frees", ()), *note.get("frees", ()), *between(ledger, held, head[MID], following))
    held += [parent for parent in theirs.get("held", ()) if parent in standing]
    ledger.annotate(obj, following, maybe=maybe or None, had_row=note.get("had_row"))
    return hold_instead(ledger, obj, following, held, [each for each in frees if each[0] in standing])


def hold_instead(
    ledger: Ledger, obj: Obj, mid: int, held: Iterable[Obj], frees: Iterable[tuple[Obj, int]]
) -> list[Obj]:
    """Changes what a message behind a head holds. Returns the parents whose delete that frees."""
    _, refs, before, _ = ledger.later.get(mid)  # type: ignore[misc]
    ledger.annotate(obj, mid, held=tuple(dict.fromkeys(held)) or None, frees=tuple(dict.fromkeys(frees)) or None)
    hold(ledger, mid, refs, ledger.later.get(mid)[2])  # type: ignore[index]
    return let_go(ledger, mid, refs, before)


def precedes(ledger: Ledger, parent: Obj, mid: int) -> bool:
    """Whether an unsettled delete of the parent comes before this message."""
    return parent[0] in ledger.summary.tracked and bool(pending := ledger.doomed.get(parent)) and pending[0][0] < mid  # type: ignore[index]


def referrers_of(ledger: Ledger, obj: Obj, mid: int) -> int:
    return dict(ledger.doomed.get(obj) or ()).get(mid, 0)


def is_held(ledger: Ledger, obj: Obj) -> bool:
    """Whether any delete of the object has to wait."""
    return any(left or ledger.late.get(delete) for delete, left in ledger.doomed.get(obj) or ())


def must_wait(ledger: Ledger, obj: Obj, head: Head) -> bool:
    """For a head that is a delete, or a marker that removes a row. Children do not wait for a marker, so it waits for
    all of theirs."""
    if head[OP] == DELETE:
        return bool(referrers_of(ledger, obj, head[MID]) or ledger.late.get(head[MID]))
    plan = ledger.plan.classes.get(obj[0])
    if head[OP] != FILTERED or not (plan and plan.guards_children) or ledger.present.get(obj) is None:
        return False
    if obj[0] not in ledger.summary.tracked:
        track(ledger, obj[0])
    pending = ledger.doomed.get(obj)
    return bool(pending[0][1] if pending else ledger.referrers.get(obj))


def is_next(ledger: Ledger, obj: Obj) -> bool:
    """Whether the object's oldest message is a delete or a marker that waits."""
    head = ledger.heads.get(obj)
    return bool(head and head[OP] in (DELETE, FILTERED) and head[STATE] in (WAITING, ORPHANED))


def held_up_by(ledger: Ledger, head: Head) -> Iterator[Obj]:
    """The objects whose oldest message is a delete or a marker that waits for one of this object's messages."""
    for mid, _, refs, note in ledger.messages(head) if ledger.summary.tracked else ():
        for parent in held_by(refs, note):
            if parent[0] in ledger.summary.tracked and is_next(ledger, parent):
                waiting: Head = ledger.heads.get(parent)  # type: ignore[assignment]
                is_late = bool(note and (parent, waiting[MID]) in note.get("frees", ()))
                if (is_late or not precedes(ledger, parent, mid)) and must_wait(ledger, parent, waiting):
                    yield parent
