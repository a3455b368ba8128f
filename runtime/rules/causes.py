"""Follows waiting messages to what holds them up."""

from collections import Counter
from typing import NamedTuple

from restante.runtime.frames import PUT
from restante.runtime.rules import deletes, waiters
from restante.runtime.rules.ledger import Ledger
from restante.runtime.rules.lifecycle import (
    BEHIND,
    CHAIN,
    FAILED,
    NOTE,
    OP,
    ORPHANED,
    RETRYING,
    STATE,
    WAITING,
    WORDS,
    Head,
    Obj,
)
from restante.runtime.rules.parents import unmet

SAMPLE = 3_000  # heads that are followed; more are sampled, so that the answer takes no longer
_RECOUNTED = 10_000  # waiters that may be read to put an exact count in place of an estimate


class Cause(NamedTuple):
    obj: Obj
    holds: int  # other messages
    is_exact: bool


class Tracer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._roots: dict[Obj, Obj] = {}
        self._referrers: dict[Obj, Obj] | None = None
        self._budget = _RECOUNTED
        self.has_sampled = False

    def blocker(self, obj: Obj) -> Obj | None:
        """The object that this one's oldest message waits for."""
        head = self._ledger.heads.get(obj)
        if head is None or head[STATE] not in (WAITING, ORPHANED) or obj in self._ledger.running:
            return None
        note = head[NOTE] or {}
        if head[STATE] == ORPHANED and note.get("kind") in ("Cycle", "UnknownOrder", "MutualBlock"):
            return None
        if lacking := unmet(self._ledger, head):
            return lacking[0]
        if head[OP] != PUT and deletes.must_wait(self._ledger, obj, head):
            return self._referrer(obj)
        awaited = note.get("stranger") or note.get("needs")
        return None if awaited == obj else awaited

    def _referrer(self, parent: Obj) -> Obj | None:
        """Referrers are counted and not listed, so finding one takes a pass over the heads."""
        ledger = self._ledger
        if self._referrers is None:
            self._referrers = {
                held: obj for obj, head in ledger.heads.items() for held in deletes.held_up_by(ledger, head)
            }
        return self._referrers.get(parent)

    def chain(self, obj: Obj) -> list[Obj]:
        """The object, what it waits for, and so on to the root."""
        path = {obj: None}
        while (following := self.blocker(obj)) and following not in path:
            path[obj := following] = None
        return list(path)

    def root(self, obj: Obj) -> Obj:
        path: dict[Obj, None] = {}
        while obj not in self._roots and obj not in path:
            path[obj] = None
            obj = self.blocker(obj) or obj
        root = self._roots.get(obj, obj)
        self._roots.update(dict.fromkeys(path, root))
        return root

    def causes(self, most: int, *, exact: bool = False) -> tuple[list[Cause], int]:
        """The roots that hold the most, and how many roots were seen. A root that is on its way is no cause."""
        ledger = self._ledger
        stuck = sum(
            counts[state]
            for counts in ledger.summary.counts.values()
            for state in (WAITING, RETRYING, FAILED, ORPHANED)
        )
        every = 1 if exact else max(1, stuck // SAMPLE)
        weights: Counter[Obj] = Counter()
        for obj, head in ledger.heads.items(every):
            if WORDS[head[STATE]] != "queued":
                root = self.root(obj)
                weights[root] += every * ((root != obj) + _behind(head))
        roots = [(obj, weight) for obj, weight in weights.most_common() if not self._is_moving(obj)]
        found = [Cause(obj, weight, every == 1) for obj, weight in roots[: most if every == 1 else 20 * most]]
        if every > 1:
            self.has_sampled = True
            found = sorted(map(self._recounted, found), key=lambda cause: -cause.holds)[:most]
        return found, len(roots)

    def _is_moving(self, obj: Obj) -> bool:
        head = self._ledger.heads.get(obj)
        return bool(
            head and (WORDS[head[STATE]] == "queued" or head[STATE] == BEHIND) and self._ledger.is_active(obj[0])
        )

    def _recounted(self, cause: Cause) -> Cause:
        ledger = self._ledger
        if cause.holds > self._budget:
            return cause
        todo, seen, holds = [cause.obj], {cause.obj}, _behind(ledger.heads.get(cause.obj))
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
        return Cause(cause.obj, holds, True)


def _behind(head: Head | None) -> int:
    return head[CHAIN][2] if head and head[CHAIN] else 0
