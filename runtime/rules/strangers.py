"""Messages of objects that the target may have had before Restante, with parents that the ledger does not know.

Any of them may be the move or the delete that a parent's delete has to follow. A table's foreign keys tell; for a
delete handler nothing does, so it waits for all that had been accepted when it first had its turn. Only a receiver that
has `exists` for the parent has said that there are such objects.
"""

from collections.abc import Iterable

from restante.runtime.frames import DELETE
from restante.runtime.rules.ledger import FOUND, Ledger
from restante.runtime.rules.lifecycle import CHAIN, MID, NOTE, OP, POSITION_BITS, REFS, Head, Obj, noted

_TURNS_A_TRIM = 16
Stranger = tuple[Obj, int, int]  # the object, and its message's id and op


def _is_unknown(ledger: Ledger, obj: Obj) -> bool:
    known = ledger.present.get(obj)
    return known is None or known is FOUND


def admit(ledger: Ledger, messages: Iterable[Stranger]) -> None:
    if not ledger.summary.turn % _TURNS_A_TRIM:
        _unsettled(ledger)
    unknown = tuple(each for each in messages if _is_unknown(ledger, each[0]))
    ledger.strangers.put(ledger.summary.turn, unknown or None)


def _unsettled(ledger: Ledger) -> list[Stranger]:
    """A message that was superseded counts until the one in its place is applied."""
    found: list[Stranger] = []
    for turn, listed in list(ledger.strangers.items()):
        left = tuple(each for each in listed if ledger.heads.get(each[0]) and _is_unknown(ledger, each[0]))
        if 2 * len(left) <= len(listed):
            ledger.strangers.put(turn, left or None)
        found += left
    return found


class Awaited:
    """For the deletes of one class, as the ledger is now."""

    def __init__(self, ledger: Ledger, name: str) -> None:
        self._ledger = ledger
        self._name = name
        self._strangers: list[Stranger] | None = None

    def _sorted(self) -> list[Stranger]:
        classes = self._ledger.plan.classes
        plan = classes.get(self._name)
        if not plan or plan.is_table or not plan.findable:
            return []
        children = {child for child in plan.holding_children if classes[child].may_be_strange}
        own = (each for each in _unsettled(self._ledger) if each[0][0] in children)
        return sorted(own, key=lambda each: each[1])

    def by(self, obj: Obj, head: Head) -> Obj | None:
        if self._strangers is None:
            self._strangers = self._sorted()
        note = head[NOTE] or {}
        for stranger, mid, op in self._strangers if head[OP] == DELETE else ():
            if mid > note.get("horizon", head[MID]):
                break
            if stranger != obj and stranger not in note.get("despite", ()):
                if mid < head[MID] or self._may_go_first(obj, stranger, op):
                    return stranger
        return None

    def _may_go_first(self, obj: Obj, later: Obj, op: int) -> bool:
        """Deletes of one class keep their order, and a child of the object's re-creation is no move away from it."""
        head = self._ledger.heads.get(later)
        return later[0] != obj[0] if op == DELETE else bool(head and obj not in head[REFS])

    def at_its_turn(self, obj: Obj, head: Head) -> Obj | None:
        """What is accepted after a delete's first turn does not hold it, or it might never run."""
        horizon = ((self._ledger.summary.turn + 1) << POSITION_BITS) - 1
        note = noted({"horizon": horizon}, **head[NOTE] or {})
        if stranger := self.by(obj, (*head[:4], note, head[CHAIN])):
            self._ledger.annotate(obj, head[MID], horizon=note["horizon"])
        return stranger
