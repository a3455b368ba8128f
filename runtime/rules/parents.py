"""Whether a message has the parents that it needs."""

from restante.runtime.frames import FILTERED, PUT
from restante.runtime.rules import deletes
from restante.runtime.rules.ledger import Ledger
from restante.runtime.rules.lifecycle import MID, OP, REFS, Head, Obj


def is_met(ledger: Ledger, parent: Obj, mid: int) -> bool:
    """Whether a message may count on this parent. One whose class is not routed here is not waited for."""
    if parent[0] not in ledger.plan.classes:
        return True
    if ledger.present.get(parent) is None or deletes.precedes(ledger, parent, mid):
        return False
    return not (parent in ledger.running and _is_leaving(ledger, parent))


def _is_leaving(ledger: Ledger, obj: Obj) -> bool:
    head = ledger.heads.get(obj)
    return bool(head and head[OP] == FILTERED and ledger.plan.classes[obj[0]].guards_children)


def unmet(ledger: Ledger, head: Head) -> list[Obj]:
    return [parent for parent in head[REFS] if not is_met(ledger, parent, head[MID])] if head[OP] == PUT else []
