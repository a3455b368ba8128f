"""Whether a message has the parents that it needs."""

from restante.runtime.ledger import deletes
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import Head
from restante.runtime.messages.frames import FILTERED, PUT
from restante.runtime.messages.object_ids import ObjectId


def is_met(ledger: Ledger, parent: ObjectId, message_id: int) -> bool:
    """Whether a message may count on this parent. One whose class is not routed here is not waited for."""
    if parent.name not in ledger.plan.classes:
        return True
    if ledger.present.get(parent) is None or deletes.precedes(ledger, parent, message_id):
        return False
    return not (parent in ledger.running and _is_leaving_the_filter(ledger, parent))


def _is_leaving_the_filter(ledger: Ledger, object_id: ObjectId) -> bool:
    head = ledger.heads.get(object_id)
    return head is not None and head.op == FILTERED and ledger.plan.classes[object_id.name].guards_children


def unmet(ledger: Ledger, head: Head) -> list[ObjectId]:
    """The parents that a head still lacks."""
    return [parent for parent in head.parents if not is_met(ledger, parent, head.message_id)] if head.op == PUT else []
