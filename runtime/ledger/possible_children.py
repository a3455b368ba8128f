"""Keeps a delete after the messages of objects that may be its children, although the ledger cannot tell.

An object may be in the target with parents that the ledger does not know: if the receiver has `exists` for the parent's
class, or if an earlier topology had no reason to record them. Any message of such an object may be the move or the
delete that a parent's delete has to follow. For a table the target's rows tell. For a delete handler nothing does, so
the delete waits for all such messages that had been accepted when it first had its turn.

These messages are listed in pages, in order. A delete waits for the last, since the others usually settle before it.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import FOUND, POSITION_BITS, ChildrenPage, Head, MessageRef
from restante.runtime.messages.frames import DELETE
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace

_PAGE_BITS = 8


def may_exist(ledger: Ledger, name: str) -> bool:
    """Whether a class can have objects whose parents are unknown."""
    plan, summary = ledger.plan.classes.get(name), ledger.summary
    if not (plan and plan.deleted_parents):
        return False
    return plan.has_found_parents or name in summary.unrecorded or name in summary.unlinked


def _has_unknown_parents(ledger: Ledger, object_id: ObjectId) -> bool:
    plan, known = ledger.plan.classes[name := object_id.name], ledger.present.get(object_id)
    if known is None or known is FOUND:
        return known is FOUND or plan.has_found_parents or name in ledger.summary.unrecorded
    return name in ledger.summary.unlinked and not {parent.name for parent in known} >= set(plan.deleted_parents)


def _is_pending(ledger: Ledger, object_id: ObjectId) -> bool:
    """A message that was superseded counts until the one that superseded it is applied."""
    head = ledger.heads.get(object_id)
    if head is None or head.note.is_new:
        return False
    return may_exist(ledger, object_id.name) and _has_unknown_parents(ledger, object_id)


def _pages(ledger: Ledger) -> list[ChildrenPage]:
    if ledger.children_pages is None:
        ledger.children_pages = sorted(page for page, _ in ledger.possible_children.items())
    return ledger.children_pages


def admit(ledger: Ledger, name: str, object_ids: Iterable[ObjectId], message_ids: range, ops: bytes) -> None:
    """Lists those of a frame. It trims twice as many old pages as it adds, so the list shrinks as messages settle."""
    pages = _pages(ledger)
    added: dict[ChildrenPage, list[MessageRef]] = defaultdict(list)
    for object_id, message_id, op in zip(object_ids, message_ids, ops):
        if _has_unknown_parents(ledger, object_id):
            added[ChildrenPage(name, op == DELETE, message_id >> _PAGE_BITS)].append(MessageRef(object_id, message_id))
    for _ in range(min(len(pages), 2 * len(added))):
        ledger.next_page_to_trim += 1
        _trim(ledger, pages[ledger.next_page_to_trim % len(pages)])
    for page, listed in added.items():
        ledger.possible_children.put(page, tuple(listed))
        insort(pages, page)


def _trim(ledger: Ledger, page: ChildrenPage, end: int = 2**_PAGE_BITS) -> tuple[MessageRef, ...]:
    """Drops the settled ones among a page's first entries, and returns the rest of those."""
    listed = ledger.possible_children.get(page) or ()
    first, others = listed[:end], listed[end:]
    if len(left := tuple(each for each in first if _is_pending(ledger, each.object_id))) < len(first):
        _shrink(ledger, page, left + others)
    return left


def _shrink(ledger: Ledger, page: ChildrenPage, left: tuple[MessageRef, ...]) -> None:
    pages = _pages(ledger)
    ledger.possible_children.put(page, left or None)
    if not left:
        del pages[bisect_left(pages, page)]


def drop_settled(ledger: Ledger) -> Iterator[int]:
    """Drops the objects that have no head. Yields how many it has looked at, wherever it may pause."""
    for page in list(_pages(ledger)):
        listed = ledger.possible_children.get(page) or ()
        if len(left := tuple(each for each in listed if ledger.heads.get(each.object_id))) < len(listed):
            _shrink(ledger, page, left)
        yield len(listed)


def _newest_first(
    ledger: Ledger, name: str, are_deletes: bool, last_id: int, ahead: Container[ObjectId]
) -> Iterator[MessageRef]:
    pages = _pages(ledger)
    for at in reversed(range(bisect_right(pages, ChildrenPage(name, are_deletes, last_id >> _PAGE_BITS)))):
        if (page := pages[at]).name != name or page.are_deletes != are_deletes:
            return
        listed = ledger.possible_children.get(page) or ()
        end = bisect_right(listed, last_id, key=lambda each: each.message_id)
        while end and ((newest := listed[end - 1]).object_id in ahead or _is_pending(ledger, newest.object_id)):
            end -= 1
            yield newest
        if end:
            yield from reversed(_trim(ledger, page, end))


def awaited(ledger: Ledger, object_id: ObjectId, head: Head, ahead: Container[ObjectId] = ()) -> ObjectId | None:
    """The object that a delete has to wait for, if any. Those `ahead` go before it in its own batch."""
    if head.op != DELETE or not (plan := ledger.plan.classes.get(object_id.name)):
        return None
    note = head.note
    for name in plan.holding_children:
        if object_id.name not in ledger.plan.classes[name].deleted_parents or not may_exist(ledger, name):
            continue
        for are_deletes in (False, True):
            last_id = head.message_id if are_deletes and plan.children_first else note.horizon or head.message_id
            for message in _newest_first(ledger, name, are_deletes, last_id, ahead):
                other = message.object_id
                if other in ahead or other == object_id or other in note.ruled_out:
                    continue
                # A later message that refers to the object is a child of its re-creation.
                if message.message_id <= head.message_id or object_id not in (ledger.heads.get(other) or head).parents:
                    return other
    return None


def awaited_at_its_turn(
    ledger: Ledger, object_id: ObjectId, head: Head, ahead: Container[ObjectId] = ()
) -> ObjectId | None:
    """As `awaited`, and fixes the horizon. What is admitted later does not hold the delete, or it might never run."""
    if not _pages(ledger):
        return None
    last_admitted = ((ledger.summary.last_frame_number + 1) << POSITION_BITS) - 1
    note = replace(head.note, horizon=head.note.horizon or last_admitted)
    if child := awaited(ledger, object_id, replace(head, stored_note=note), ahead):
        ledger.set_note(object_id, head.message_id, note)
    return child


def undecidable(ledger: Ledger, heads: Mapping[ObjectId, Head]) -> list[ObjectId]:
    """For a cycle: the deletes that may each be the other's child, if the cycle has no other kind of guess.

    One guess alone is no riddle. The other waits are known, so they show it wrong.
    """
    guesses = {each: child for each, head in heads.items() if (child := head.note.possible_child) and child in heads}
    classes = ledger.plan.classes
    is_open = all(
        heads[child].op == DELETE and each.name in classes and not classes[each.name].children_first
        for each, child in guesses.items()
    )
    return list(guesses.values()) if is_open and len(guesses) > 1 else []
