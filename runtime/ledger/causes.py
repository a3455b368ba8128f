"""Follows waiting messages to what holds them up."""

from collections import Counter
from typing import NamedTuple

from restante.runtime.ledger import deletes, waiters
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.records import Head, Kind
from restante.runtime.ledger.transitions import BEHIND, FAILED, ORPHANED, PARKED, RETRYING, RUNNABLE, WAITING
from restante.runtime.messages.frames import PUT
from restante.runtime.messages.object_ids import ObjectId

SAMPLE = 3_000  # heads that are followed; more are sampled, so that the answer takes no longer
_RECOUNTED = 10_000  # waiters that may be read to put an exact count in place of an estimate


class Cause(NamedTuple):
    object_id: ObjectId
    holds: int  # other messages
    is_exact: bool


class Tracer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._roots: dict[ObjectId, ObjectId] = {}
        self._referrers: dict[ObjectId, ObjectId] | None = None
        self._budget = _RECOUNTED
        self.has_sampled = False

    def blocker(self, object_id: ObjectId) -> ObjectId | None:
        """The object that this one's oldest message waits for."""
        head = self._ledger.heads.get(object_id)
        if head is None or head.state not in PARKED or object_id in self._ledger.running:
            return None
        if head.state is ORPHANED and head.note.kind in (Kind.CYCLE, Kind.UNKNOWN_ORDER, Kind.MUTUAL_BLOCK):
            return None
        if parent := next(iter(unmet(self._ledger, head)), None):
            return parent
        if head.op != PUT and deletes.must_wait(self._ledger, object_id, head):
            return self._referrer(object_id)
        awaited = head.note.possible_child or head.note.needs
        return None if awaited == object_id else awaited

    def _referrer(self, parent: ObjectId) -> ObjectId | None:
        """Referrers are counted and not listed, so finding one takes a pass over the heads."""
        ledger = self._ledger
        if self._referrers is None:
            self._referrers = {
                held: object_id for object_id, head in ledger.heads.items() for held in deletes.held_up_by(ledger, head)
            }
        return self._referrers.get(parent)

    def chain(self, object_id: ObjectId) -> list[ObjectId]:
        """The object, what it waits for, and so on to the root."""
        path = {object_id: None}
        while (following := self.blocker(object_id)) and following not in path:
            path[object_id := following] = None
        return list(path)

    def root(self, object_id: ObjectId) -> ObjectId:
        path: dict[ObjectId, None] = {}
        while object_id not in self._roots and object_id not in path:
            path[object_id] = None
            object_id = self.blocker(object_id) or object_id
        root = self._roots.get(object_id, object_id)
        self._roots.update(dict.fromkeys(path, root))
        return root

    def causes(self, most: int, *, exact: bool = False) -> tuple[list[Cause], int]:
        """The roots that hold the most, and how many roots were seen. A root that is on its way is no cause."""
        ledger = self._ledger
        stuck = sum(ledger.summary.count(name, WAITING, RETRYING, FAILED, ORPHANED) for name in ledger.summary.counts)
        every = 1 if exact else max(1, stuck // SAMPLE)
        weights: Counter[ObjectId] = Counter()
        for object_id, head in ledger.heads.items(every):
            if head.state not in RUNNABLE:
                root = self.root(object_id)
                weights[root] += every * ((root != object_id) + _behind(head))
        roots = [(object_id, weight) for object_id, weight in weights.most_common() if not self._is_moving(object_id)]
        found = [
            Cause(object_id, weight, every == 1) for object_id, weight in roots[: most if every == 1 else 20 * most]
        ]
        if every > 1:
            self.has_sampled = True
            found = sorted(map(self._recounted, found), key=lambda cause: -cause.holds)[:most]
        return found, len(roots)

    def _is_moving(self, object_id: ObjectId) -> bool:
        head = self._ledger.heads.get(object_id)
        return head is not None and head.state in (*RUNNABLE, BEHIND) and self._ledger.is_active(object_id.name)

    def _recounted(self, cause: Cause) -> Cause:
        ledger = self._ledger
        if cause.holds > self._budget:
            return cause
        todo, seen, holds = [cause.object_id], {cause.object_id}, _behind(ledger.heads.get(cause.object_id))
        while todo:
            parent = todo.pop()
            for child in waiters.of(ledger, parent):
                if (budget := self._budget - 1) < 0:
                    return cause
                self._budget = budget
                if child not in seen and self.blocker(child) == parent:
                    seen.add(child)
                    todo.append(child)
                    holds += 1 + _behind(ledger.heads.get(child))
        return Cause(cause.object_id, holds, True)


def _behind(head: Head | None) -> int:
    return head.queue.length if head and head.queue else 0
