"""Whether a message has the parents that it needs."""

from restante.runtime.ledger import deletes
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.lifecycle import MID, OP, REFS, Head, ObjectId
from restante.runtime.messages.frames import FILTERED, PUT


def is_met(ledger: Ledger, parent: ObjectId, message_id: int) -> bool:
    """Whether a message may count on this parent. One whose class is not routed here is not waited for."""
    if parent[0] not in ledger.plan.classes:
        return True
    if ledger.present.get(parent) is None or deletes.precedes(ledger, parent, message_id):
        return False
    return not (parent in ledger.running and _is_leaving(ledger, parent))


def _is_leaving(ledger: Ledger, object_id: ObjectId) -> bool:
    head = ledger.heads.get(object_id)
    return bool(head and head[OP] == FILTERED and ledger.plan.classes[object_id[0]].guards_children)


def unmet(ledger: Ledger, head: Head) -> list[ObjectId]:
    return [parent for parent in head[REFS] if not is_met(ledger, parent, head[MID])] if head[OP] == PUT else []
