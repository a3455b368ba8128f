"""Messages of objects that may be in the target with parents that the ledger does not know.

Any of them may be the move or the delete that a parent's delete has to follow. A table's rows tell; for a delete
handler nothing does, so it waits for all that had been accepted when it first had its turn. There are such objects only
if the receiver has `exists` for the parent, or if an earlier topology had no reason to record their parents.

They are listed in pages, in order. A delete waits for the last, since the others have usually settled by then.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import groupby

from restante.runtime.ledger.ledger import FOUND, Ledger, StrangersPage
from restante.runtime.ledger.lifecycle import CHAIN, MID, NOTE, OP, POSITION_BITS, REFS, Head, ObjectId, noted
from restante.runtime.messages.frames import DELETE

_PAGE_BITS = 8


def may_exist(ledger: Ledger, name: str) -> bool:
    plan, summary = ledger.plan.classes.get(name), ledger.summary
    if not (plan and plan.deleted_parents):
        return False
    return plan.has_found_parents or name in summary.unrecorded or name in summary.unlinked


def _is_strange(ledger: Ledger, object_id: ObjectId) -> bool:
    plan, known = ledger.plan.classes[object_id[0]], ledger.present.get(object_id)
    if known is None or known is FOUND:
        return known is FOUND or plan.has_found_parents or object_id[0] in ledger.summary.unrecorded
    return object_id[0] in ledger.summary.unlinked and not {parent[0] for parent in known} >= set(plan.deleted_parents)


def _is_pending(ledger: Ledger, object_id: ObjectId) -> bool:
    """A message that was superseded counts until the one in its place is applied."""
    head = ledger.heads.get(object_id)
    return bool(
        head
        and "is_new" not in (head[NOTE] or ())
        and may_exist(ledger, object_id[0])
        and _is_strange(ledger, object_id)
    )


def _pages(ledger: Ledger) -> list[StrangersPage]:
    if ledger.strangers_pages is None:
        ledger.strangers_pages = sorted(page for page, _ in ledger.strangers.items())
    return ledger.strangers_pages


def admit(ledger: Ledger, name: str, messages: Iterable[tuple[ObjectId, int, int]]) -> None:
    """Each message is an object, an id and an op. Twice as many old pages are trimmed, in turn, as are added."""
    pages, added = _pages(ledger), {}
    strange = [
        ((name, op == DELETE, message_id >> _PAGE_BITS), object_id, message_id)
        for object_id, message_id, op in messages
        if _is_strange(ledger, object_id)
    ]
    for page, entries in groupby(sorted(strange, key=lambda each: each[0]), lambda each: each[0]):
        added[page] = tuple((object_id, message_id) for _, object_id, message_id in entries)
    for _ in range(min(len(pages), 2 * len(added))):
        ledger.strangers_turn += 1
        _trimmed(ledger, pages[ledger.strangers_turn % len(pages)])
    for page, listed in added.items():
        ledger.strangers.put(page, listed)
        insort(pages, page)


def _trimmed(ledger: Ledger, page: StrangersPage, end: int = 2**_PAGE_BITS) -> tuple[tuple[ObjectId, int], ...]:
    """Drops the settled ones among a page's first entries, and returns the rest of those."""
    listed = ledger.strangers.get(page) or ()
    if len(left := tuple(each for each in listed[:end] if _is_pending(ledger, each[0]))) < len(listed[:end]):
        ledger.strangers.put(page, left + listed[end:] or None)
        if not left and not listed[end:]:
            del _pages(ledger)[bisect_left(_pages(ledger), page)]
    return left


def _newest_first(
    ledger: Ledger, name: str, is_delete: bool, last: int, ahead: Container[ObjectId]
) -> Iterator[tuple[ObjectId, int]]:
    pages = _pages(ledger)
    for at in reversed(range(bisect_right(pages, (name, is_delete, last >> _PAGE_BITS)))):
        if (page := pages[at])[:2] != (name, is_delete):
            return
        listed = ledger.strangers.get(page) or ()
        end = bisect_right(listed, last, key=lambda each: each[1])
        while end and (listed[end - 1][0] in ahead or _is_pending(ledger, listed[end - 1][0])):
            yield listed[end := end - 1]
        if end:
            yield from reversed(_trimmed(ledger, page, end))


def awaited(ledger: Ledger, object_id: ObjectId, head: Head, ahead: Container[ObjectId] = ()) -> ObjectId | None:
    """The object that a delete has to wait for, if any. Those `ahead` go before it in its own batch."""
    classes, note = ledger.plan.classes, head[NOTE] or {}
    if head[OP] != DELETE or object_id[0] not in classes:
        return None
    horizon = note.get("horizon", head[MID])
    for name in classes[object_id[0]].holding_children:
        for is_delete in (
            (False, True) if object_id[0] in classes[name].deleted_parents and may_exist(ledger, name) else ()
        ):
            last = head[MID] if is_delete and classes[object_id[0]].children_first else horizon
            for other, message_id in _newest_first(ledger, name, is_delete, last, ahead):
                if other in ahead:
                    continue
                is_child_of_the_next = message_id > head[MID] and object_id in (ledger.heads.get(other) or head)[REFS]
                if other != object_id and other not in note.get("despite", ()) and not is_child_of_the_next:
                    return other
    return None


def undecidable(ledger: Ledger, heads: Mapping[ObjectId, Head]) -> list[ObjectId]:
    """Of objects that wait for each other, the deletes that may each be the other's child, if nothing else is a guess.

    One guess alone is contradicted by the other waits, which are known.
    """
    guesses = {
        object_id: other
        for object_id, head in heads.items()
        if (other := (head[NOTE] or {}).get("stranger", ())) in heads
    }
    classes = ledger.plan.classes
    is_open = all(
        heads[other][OP] == DELETE and object_id[0] in classes and not classes[object_id[0]].children_first
        for object_id, other in guesses.items()
    )
    return list(guesses.values()) if is_open and len(guesses) > 1 else []


def awaited_at_its_turn(
    ledger: Ledger, object_id: ObjectId, head: Head, ahead: Container[ObjectId] = ()
) -> ObjectId | None:
    """What is accepted after a delete's first turn does not hold it, or it might never run."""
    if not _pages(ledger):
        return None
    note = noted({"horizon": ((ledger.summary.turn + 1) << POSITION_BITS) - 1}, **head[NOTE] or {})
    if stranger := awaited(ledger, object_id, (*head[:4], note, head[CHAIN]), ahead):
        ledger.annotate(object_id, head[MID], horizon=note["horizon"])
    return stranger
