"""Sets a message aside for an operator."""

from typing import Any

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.lifecycle import MID, NOTE, Head, ObjectId, noted


def fail(ledger: Ledger, object_id: ObjectId, head: Head, state: int, **changes: Any) -> None:
    """`state` is FAILED, or ORPHANED for a message that stays on a waiter list and may yet be woken."""
    note = noted(head[NOTE], (ledger.now, f"failed: {changes['error']}"), due=None, **changes)
    ledger.move(object_id, head, state, note)
    ledger.failures.append((object_id, head[MID], note))
    ledger.outdated[object_id] = None
