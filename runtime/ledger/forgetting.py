"""Erases a ledger's record of one object, which no unsettled message may name.

What the record guarded must not go wrong in silence. So the classes are marked as `replanning` marks those whose record
has gaps: a delete then waits for any object that may be its child, and a filter's marker fails rather than guess.
"""

import enum
from collections.abc import Sequence

from restante.runtime.ledger import delivered, requests, waiters
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import FOUND
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import Record


class Loss(enum.Enum):
    """What a receiver can no longer tell."""

    PRESENCE = enum.auto()  # that the target has the object
    ROW = enum.auto()  # that the route has brought its row
    PARENTS = enum.auto()  # which those are in the target
    CHILDREN = enum.auto()
    VERSION = enum.auto()
    FETCH = enum.auto()  # that it was fetched, or must not be


def is_of(object_id: ObjectId, entry: Sequence[object]) -> bool:
    """Whether this is the object's id, or one of the entries that `delivered` keeps beside that.

    A class that has gained scope="source" may have entries from before, with no source. The name of a queue also begins
    with a class and a number, but goes on with numbers.
    """
    is_its_source = object_id.source is None or tuple(entry[2:3]) in ((), ("",), (object_id.source,))
    return entry[:2] == object_id[:2] and is_its_source and all(isinstance(part, str) for part in entry[2:])


class Forget(Record, frozen=True):
    """Unlike other commands it is never stored, since it has the key. Its caller stands in for the ledger's actor."""

    object_id: ObjectId
    entries: Sequence[ObjectId]  # of any table: keys that are the object's, or whose parents include it

    def obey(self, ledger: Ledger) -> set[Loss]:
        losses, name = set[Loss](), self.object_id.name
        if delivered.unlog(ledger, name, self.object_id.key, lambda each: is_of(self.object_id, each)):
            losses.add(Loss.ROW)
        for entry in self.entries:
            losses |= _erase(ledger, entry) if is_of(self.object_id, entry) else self._unlink(ledger, entry)
        if losses & {Loss.ROW, Loss.PARENTS}:
            ledger.summary.unrecorded[name] = True
        return losses

    def _unlink(self, ledger: Ledger, child: ObjectId) -> set[Loss]:
        parents, name = ledger.present.get(child) or (), self.object_id.name
        if len(left := tuple(each for each in parents if not is_of(self.object_id, each))) == len(parents):
            return set()
        plan = ledger.plan.classes.get(child.name)
        if plan is None or name in plan.deleted_parents:  # another parent of that class would hide the gap
            left = tuple(each for each in left if each.name != name)
        ledger.present.put(child, left)
        ledger.summary.unlinked[child.name] = True
        return {Loss.CHILDREN}


def _erase(ledger: Ledger, entry: ObjectId) -> set[Loss]:
    presence = ledger.present.get(entry)
    had = {
        Loss.PRESENCE: presence is not None,
        Loss.ROW: presence is not None and presence is not FOUND and entry.name in ledger.summary.tables,
        Loss.PARENTS: bool(presence) or (presence is not None and entry.name in ledger.summary.unlinked),
        Loss.VERSION: ledger.last_versions.get(entry) is not None,
        Loss.FETCH: ledger.requests.get(entry) is not None,
    }
    for table in (ledger.present, ledger.last_versions, ledger.filtered_parents, ledger.inherited_priorities):
        table.put(entry, None)
    requests.put_all(ledger, entry.name, {entry: None})
    waiters.drop(ledger, entry)
    return {loss for loss, is_lost in had.items() if is_lost}
