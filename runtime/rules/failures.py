"""Sets a message aside for an operator."""

from typing import Any

from restante.runtime.rules.ledger import Ledger
from restante.runtime.rules.lifecycle import MID, NOTE, Head, Obj, noted


def fail(ledger: Ledger, obj: Obj, head: Head, state: int, **changes: Any) -> None:
    """`state` is FAILED, or ORPHANED for a message that stays on a waiter list and may yet be woken."""
    note = noted(head[NOTE], (ledger.now, f"failed: {changes['error']}"), due=None, **changes)
    ledger.move(obj, head, state, note)
    ledger.failures.append((obj, head[MID], note))
    ledger.outdated[obj] = None
