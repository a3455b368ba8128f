"""Has waiting heads looked at again when the object that they wait for has changed. `readiness` does the looking."""

from collections.abc import Iterable, Sequence
from itertools import compress

from restante.runtime.ledger import deletes, waiters
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import Head, Objects
from restante.runtime.ledger.transitions import PARKED
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace

_WAKING = "waking"  # names the queue of waiter pages that are yet to be woken


def wake(ledger: Ledger, parents: Sequence[ObjectId]) -> None:
    """Wakes those that wait for these distinct objects. The pages of a long list are left to `wake_page`."""
    woken: list[ObjectId] = []
    lists = list(map(ledger.waiters.get, parents))
    for listed in filter(None, lists):
        woken += listed.newest
        if listed.older_page:
            ledger.pages_to_wake.push(_WAKING, listed.older_page)
    ledger.waiters.put_all(dict.fromkeys(compress(parents, lists)))
    ledger.inherited_priorities.put_all(dict.fromkeys(filter(ledger.inherited_priorities.get, parents)))
    _wake_each(ledger, woken)


def has_pages(ledger: Ledger) -> bool:
    return _WAKING in ledger.pages_to_wake.ends


def wake_page(ledger: Ledger) -> None:
    page = waiters.take_page(ledger, ledger.pages_to_wake.pop(_WAKING))
    if page.older_page:
        ledger.pages_to_wake.push(_WAKING, page.older_page)
    _wake_each(ledger, page.waiters)


def _wake_each(ledger: Ledger, object_ids: Sequence[ObjectId]) -> None:
    for object_id, head in zip(object_ids, map(ledger.heads.get, object_ids)):
        if head is not None:
            if head.state in PARKED:
                ledger.to_classify.append(object_id)
            if head.queue:
                reconsider_versions(ledger, object_id, head)


def wake_deletes(ledger: Ledger, possible_children: Iterable[ObjectId]) -> None:
    """Wakes only the deletes that wait for these. A child that has given up on one has no reason to look again."""
    for child in possible_children:
        ledger.to_classify += [each for each in waiters.of(ledger, child) if deletes.is_next(ledger, each)]


def wake_freed(ledger: Ledger, parents: Iterable[ObjectId]) -> None:
    """For objects whose delete has lost its last referrer."""
    for parent in parents:
        if head := ledger.heads.get(parent):
            if head.queue:
                ledger.to_supersede[parent] = None
            if deletes.is_next(ledger, parent):
                ledger.to_classify.append(parent)


def watch(ledger: Ledger, object_id: ObjectId, head: Head, parents: Objects) -> None:
    """Puts a stuck head on the waiter lists of just these parents of its later versions."""
    note = head.note
    if note.watching != parents:
        still_awaited = (*parents, *head.parents, note.needs, note.possible_child)
        waiters.leave(ledger, object_id, [parent for parent in note.watching if parent not in still_awaited])
        waiters.add(ledger, {parent: [object_id] for parent in parents if parent not in note.watching})
        ledger.set_note(object_id, head.message_id, replace(note, watching=parents))


def reconsider_versions(ledger: Ledger, object_id: ObjectId, head: Head) -> None:
    watch(ledger, object_id, head, ())
    ledger.to_supersede[object_id] = None
