"""Messages of objects that the target may have had before Restante, with parents that the ledger does not know.

Any of them may be the move or the delete that a parent's delete has to follow. A table's foreign keys tell; for a
delete handler nothing does, so it waits for the earlier ones, and for all their deletes. Only a receiver that has
`exists` for the parent has said that there are such objects.
"""

from collections.abc import Iterable

from restante.runtime.frames import DELETE
from restante.runtime.rules.ledger import FOUND, Ledger
from restante.runtime.rules.lifecycle import MID, NOTE, OP, Head, Obj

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
        return sorted(own, key=lambda each: (each[2] != DELETE, each[1]))

    def by(self, obj: Obj, head: Head) -> Obj | None:
        if self._strangers is None:
            self._strangers = self._sorted()
        despite = (head[NOTE] or {}).get("despite", ())
        for stranger, mid, op in self._strangers if head[OP] == DELETE else ():
            if op != DELETE and mid > head[MID]:
                break
            # Deletes of one class keep their order, or each would wait for all the others.
            if stranger != obj and stranger not in despite and (stranger[0] != obj[0] or mid < head[MID]):
                return stranger
        return None
