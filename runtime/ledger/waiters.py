"""The lists of those that wait for an object. A list goes when its object comes, or when all on it have left."""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from restante.runtime.ledger.ledger import PAGE, Ledger
from restante.runtime.ledger.lifecycle import NOTE, REFS, Head, Note, ObjectId

_UNPAGED = 64


def add(ledger: Ledger, waiting: dict[ObjectId, list[ObjectId]]) -> None:
    records = {}
    for (parent, children), record in zip(waiting.items(), map(ledger.waiters.get, waiting)):
        record = (record[0] + len(children), *record[1:], *children) if record else (len(children), 0, *children)
        records[parent] = _paged(ledger, record) if len(record) > _UNPAGED else record
    ledger.waiters.put_all(records)
    ledger.summary.awaited.update(dict.fromkeys(map(itemgetter(0), waiting), True))


def _paged(ledger: Ledger, record: tuple[Any, ...]) -> tuple[Any, ...]:
    count, older, *children = record
    for start in range(0, len(children), PAGE):
        page = ledger.new_id()
        ledger.pages.put(page, (older, *children[start : start + PAGE]))
        older = page
    return count, older


def of(ledger: Ledger, parent: ObjectId) -> Iterator[ObjectId]:
    _, older, *children = ledger.waiters.get(parent) or (0, 0)
    yield from children
    while older:
        older, *children = ledger.pages.get(older) or (0,)
        yield from children


def beside_parents(note: Note | None) -> list[ObjectId]:
    """The objects, other than its parents, on whose lists a head may stand."""
    if not note:
        return []
    return [*filter(None, [note.get("needs"), note.get("stranger")]), *note.get("also", ()), *note.get("watching", ())]


def awaitable(head: Head) -> list[ObjectId]:
    return [*head[REFS], *beside_parents(head[NOTE])]


def leave(ledger: Ledger, object_id: ObjectId, parents: Iterable[ObjectId]) -> None:
    """Takes an object off these lists. A long one is only counted down, and read when the count has run out."""
    for parent in dict.fromkeys(parents):
        if record := ledger.waiters.get(parent):
            count, older, *children = record
            if not older:
                left = [child for child in children if child != object_id]
                ledger.waiters.put(parent, (len(left), 0, *left) if left else None)
            elif count > 1:
                ledger.waiters.put(parent, (count - 1, *record[1:]))
            else:
                _rebuild(ledger, parent, object_id)
        if ledger.wanted.get(parent) and not ledger.waiters.get(parent):
            ledger.wanted.put(parent, None)


def _rebuild(ledger: Ledger, parent: ObjectId, leaving: ObjectId) -> None:
    listed = (child for child in dict.fromkeys(of(ledger, parent)) if child != leaving)
    left = [child for child in listed if (head := ledger.heads.get(child)) and parent in awaitable(head)]
    older = (ledger.waiters.get(parent) or (0, 0))[1]
    while older:
        page, older = older, (ledger.pages.get(older) or (0,))[0]
        ledger.pages.put(page, None)
    ledger.waiters.put(parent, None)
    if left:
        add(ledger, {parent: left})
