"""Keeps a delete after the earlier messages that refer to its object, and before the later ones.

Frames are admitted so that message ids follow the source's order between a delete and its object's children. Each
unsettled message is counted on its parents. When a delete is admitted it takes over its object's count: exactly the
earlier referrers. Counting starts with a class's first delete, so an exchange without deletes pays nothing.
"""

from collections.abc import Iterable

from restante.runtime.frames import DELETE
from restante.runtime.rules.ledger import Ledger
from restante.runtime.rules.lifecycle import NOTE, OP, REFS, STATE, WAITING, Note, Obj, Refs, noted


def held_by(refs: Refs, note: Note | None) -> Iterable[Obj]:
    return dict.fromkeys((*refs, *note["held"]) if note and "held" in note else refs)


def _count(ledger: Ledger, parent: Obj, change: int) -> None:
    ledger.referrers.put(parent, (ledger.referrers.get(parent) or 0) + change or None)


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


def doom(ledger: Ledger, obj: Obj, mid: int) -> None:
    if obj[0] in ledger.summary.tracked:
        ledger.doomed.put(obj, (*(ledger.doomed.get(obj) or ()), (mid, ledger.referrers.get(obj) or 0)))
        ledger.referrers.put(obj, None)


def let_go(ledger: Ledger, mid: int, refs: Refs, note: Note | None) -> list[Obj]:
    """Uncounts a settled message. Returns the parents whose delete it was the last to hold."""
    return _recount(ledger, mid, held_by(refs, note), -1)


def _recount(ledger: Ledger, mid: int, parents: Iterable[Obj], change: int) -> list[Obj]:
    freed = []
    for parent in parents:
        if parent[0] not in ledger.summary.tracked:
            continue
        pending = list(ledger.doomed.get(parent) or ())
        at = next((at for at, (delete, _) in enumerate(pending) if delete > mid), None)
        if at is None:
            _count(ledger, parent, change)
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


def hand_on(ledger: Ledger, obj: Obj, skipped: int, following: int) -> bool:
    """Makes the next message hold the parents that the target's object still refers to.

    False if a delete of one lies between the two. Only the earlier message can then free it, and must not be skipped.
    """
    standing = ledger.present.get(obj) or ()
    if any(skipped < delete < following for parent in standing for delete, _ in ledger.doomed.get(parent) or ()):
        return False
    op, refs, note, after = ledger.later.get(following)  # type: ignore[misc]
    if more := tuple(parent for parent in standing if parent not in held_by(refs, note)):
        ledger.later.put(following, (op, refs, noted(note, held=(*(note or {}).get("held", ()), *more)), after))
        hold(ledger, following, more, None)
    return True


def precedes(ledger: Ledger, parent: Obj, mid: int) -> bool:
    """Whether an unsettled delete of the parent comes before this message."""
    return parent[0] in ledger.summary.tracked and bool(pending := ledger.doomed.get(parent)) and pending[0][0] < mid  # type: ignore[index]


def referrers_of(ledger: Ledger, obj: Obj, mid: int) -> int:
    return dict(ledger.doomed.get(obj) or ()).get(mid, 0)


def is_held(ledger: Ledger, obj: Obj) -> bool:
    return any(left for _, left in ledger.doomed.get(obj) or ())


def is_next(ledger: Ledger, obj: Obj) -> bool:
    """Whether the object's oldest message is a delete that waits."""
    head = ledger.heads.get(obj)
    return bool(head and head[OP] == DELETE and head[STATE] == WAITING)
