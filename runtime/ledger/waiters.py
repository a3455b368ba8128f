"""The lists of those that wait for an object. A list goes when its object comes, or when all on it have left."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.queues import PAGE, read_objects
from restante.runtime.ledger.records import Head, Note, Objects, Waiters
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import Opaque, reader, replace

_UNPAGED = 62  # waiters that a list holds before it moves them to pages
_read_array, _read_id = reader(list[Opaque]), reader(int)


class WaiterPage(NamedTuple):
    older_page: int  # or 0
    waiters: Objects


def _read_page(ledger: Ledger, page_id: int) -> WaiterPage:
    """A page is stored as one flat array. It may be gone if the list was woken while somebody was reading it."""
    older_page, *waiters = _read_array(ledger.pages.get(page_id) or [0])
    return WaiterPage(_read_id(older_page), read_objects(waiters))


def take_page(ledger: Ledger, page_id: int) -> WaiterPage:
    page = _read_page(ledger, page_id)
    ledger.pages.put(page_id, None)
    return page


def add(ledger: Ledger, waiting: Mapping[ObjectId, Sequence[ObjectId]]) -> None:
    """`waiting` has the new waiters of each object."""
    lists = {}
    for (parent, children), before in zip(waiting.items(), map(ledger.waiters.get, waiting)):
        if before:
            grown = Waiters(before.count + len(children), before.older_page, (*before.newest, *children))
        else:
            grown = Waiters(len(children), 0, tuple(children))
        lists[parent] = _paged(ledger, grown) if len(grown.newest) > _UNPAGED else grown
    ledger.waiters.put_all(lists)
    ledger.summary.awaited.update({parent.name: True for parent in waiting})


def _paged(ledger: Ledger, waiters: Waiters) -> Waiters:
    older_page = waiters.older_page
    for start in range(0, len(waiters.newest), PAGE):
        ledger.pages.put(page_id := ledger.new_id(), (older_page, *waiters.newest[start : start + PAGE]))
        older_page = page_id
    return Waiters(waiters.count, older_page, ())


def of(ledger: Ledger, parent: ObjectId) -> Iterator[ObjectId]:
    if waiters := ledger.waiters.get(parent):
        yield from waiters.newest
        page_id = waiters.older_page
        while page_id:
            page = _read_page(ledger, page_id)
            yield from page.waiters
            page_id = page.older_page


def beside_parents(note: Note) -> list[ObjectId]:
    """The objects, other than its parents, on whose lists a head may stand."""
    return [*filter(None, [note.needs, note.possible_child]), *note.also_needs, *note.watching]


def awaitable(head: Head) -> list[ObjectId]:
    """All the objects on whose lists it may stand."""
    return [*head.parents, *beside_parents(head.note)]


def leave(ledger: Ledger, object_id: ObjectId, parents: Iterable[ObjectId]) -> None:
    """Takes an object off these lists. A long one is only counted down, and read when the count has run out."""
    for parent in dict.fromkeys(parents):
        if waiters := ledger.waiters.get(parent):
            if not waiters.older_page:
                left = tuple([child for child in waiters.newest if child != object_id])
                ledger.waiters.put(parent, Waiters(len(left), 0, left) if left else None)
            elif waiters.count > 1:
                ledger.waiters.put(parent, replace(waiters, count=waiters.count - 1))
            else:
                _rebuild(ledger, parent, object_id)
        if ledger.inherited_priorities.get(parent) and not ledger.waiters.get(parent):
            ledger.inherited_priorities.put(parent, None)


def drop_settled(ledger: Ledger, parent: ObjectId) -> Iterator[int]:
    """Takes the objects that have no head off a list. Yields how many it has looked at, wherever it may pause."""
    if not (waiters := ledger.waiters.get(parent)):
        return
    left, page_id = tuple(filter(ledger.heads.get, waiters.newest)), waiters.older_page
    if len(left) < len(waiters.newest):
        ledger.waiters.put(parent, replace(waiters, count=waiters.count if page_id else len(left), newest=left))
    has_any = bool(left)
    yield len(waiters.newest)
    while page_id:
        page = _read_page(ledger, page_id)
        if len(left := tuple(filter(ledger.heads.get, page.waiters))) < len(page.waiters):
            ledger.pages.put(page_id, (page.older_page, *left))
        has_any, page_id = has_any or bool(left), page.older_page
        yield len(page.waiters)
    if not has_any and ledger.waiters.get(parent) and next(of(ledger, parent), None) is None:
        drop(ledger, parent)
        ledger.inherited_priorities.put(parent, None)


def drop(ledger: Ledger, parent: ObjectId) -> None:
    """Removes a whole list, and wakes nobody."""
    page_id = waiters.older_page if (waiters := ledger.waiters.get(parent)) else 0
    while page_id:
        page_id = take_page(ledger, page_id).older_page
    ledger.waiters.put(parent, None)


def _rebuild(ledger: Ledger, parent: ObjectId, leaving: ObjectId) -> None:
    listed = (child for child in dict.fromkeys(of(ledger, parent)) if child != leaving)
    left = [child for child in listed if (head := ledger.heads.get(child)) and parent in awaitable(head)]
    drop(ledger, parent)
    if left:
        add(ledger, {parent: left})
