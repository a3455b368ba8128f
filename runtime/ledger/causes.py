"""Follows waiting messages to what holds them up."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from restante.runtime.ledger import deletes, waiters
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.records import Head, Kind
from restante.runtime.ledger.transitions import FAILED, NEEDS_OPERATOR, ORPHANED, PARKED, RETRYING, RUNNABLE, WAITING
from restante.runtime.messages.frames import PUT
from restante.runtime.messages.object_ids import ObjectId

SAMPLE = 3_000  # heads that are followed; more are sampled, so that the answer takes no longer
_RECOUNTED = 10_000  # waiters that may be read to put an exact count in place of an estimate


class Cause(NamedTuple):
    object_id: ObjectId
    holds: int  # other messages
    is_exact: bool
    stands_for: int  # messages like its own, by the sample; 0 if only those that wait for it were in that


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

    def roots(self, *, exact: bool = False) -> list[Cause]:
        """What the unsettled messages come down to. Of very many, a sample is followed."""
        ledger, names = self._ledger, self._ledger.summary.counts
        stuck = sum(ledger.summary.count(name, WAITING, RETRYING, FAILED, ORPHANED) for name in names)
        every, holds, sampled = interval(stuck, exact=exact), Counter[ObjectId](), set[ObjectId]()
        self.has_sampled = every > 1
        for object_id, head in ledger.heads.items(every):
            if head.state not in RUNNABLE:
                root = self.root(object_id)
                holds[root] += every * ((root != object_id) + _behind(head))
                sampled.add(object_id)
        stands_for = dict.fromkeys(sampled, every)
        if self.has_sampled and sum(ledger.summary.count(name, *NEEDS_OPERATOR) for name in names) <= SAMPLE:
            for _, object_id in ledger.failed.items():  # the sample would miss most of them
                stands_for[object_id] = 1
                holds[self.root(object_id)] += 0
        return [Cause(each, count, every == 1, stands_for.get(each, 0)) for each, count in holds.items()]

    def largest(self, causes: list[Cause], most: int) -> list[Cause]:
        """Estimates are counted again, as far as that is quick."""
        causes = sorted(causes, key=lambda cause: -cause.holds)
        if self.has_sampled:
            causes = sorted(map(self._recounted, causes[: 20 * most]), key=lambda cause: -cause.holds)
        return causes[:most]

    def _recounted(self, cause: Cause) -> Cause:
        if cause.holds > self._budget:
            return cause
        holds, is_all = self._held_by([cause.object_id])
        behind = _behind(self._ledger.heads.get(cause.object_id))
        return cause._replace(holds=holds + behind, is_exact=True) if is_all else cause

    def stranded_by(self, object_ids: Iterable[ObjectId]) -> tuple[int, bool]:
        """The messages that would go on waiting if those of these objects were discarded, and whether that is all.

        A later message of an object takes the place of the one that is discarded, and a delete's end frees its waiters.
        """
        ledger = self._ledger
        awaited = (each for each in object_ids if each.name in ledger.summary.awaited and ledger.waiters.get(each))
        heads = {each: ledger.heads.get(each) for each in awaited}
        return self._held_by([each for each, head in heads.items() if not head or (head.op == PUT and not head.queue)])

    def _held_by(self, roots: list[ObjectId]) -> tuple[int, bool]:
        ledger, todo, seen, holds = self._ledger, list(roots), set(roots), 0
        while todo:
            parent = todo.pop()
            for child in waiters.of(ledger, parent):
                if not self._budget:
                    return holds, False
                self._budget -= 1
                if child not in seen and self.blocker(child) == parent:
                    seen.add(child)
                    todo.append(child)
                    holds += 1 + _behind(ledger.heads.get(child))
        return holds, True


def interval(count: int, *, exact: bool) -> int:
    """One in so many is looked at."""
    return 1 if exact else max(1, count // SAMPLE)


def _behind(head: Head | None) -> int:
    return head.queue.length if head and head.queue else 0
