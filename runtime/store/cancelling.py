"""Notes the batches whose handlers have cancelled something, before they commit in their target.

From that commit until its report is stored, only the target knows of such a cancel. Firing waits for these batches and
for no other, so a handler that is merely slow holds nothing up.
"""

from restante.runtime.ledger.batches import Report
from restante.runtime.messages.timing import is_cancel
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.schedule import STATE


def messages_in(report: Report) -> set[int]:
    """The ids of the applied messages whose calls cancelled something."""
    return {message_id for message_id, own in (report.follow_ups or {}).items() if any(map(_is_cancel, own))}


def _is_cancel(stored: object) -> bool:
    return isinstance(stored, tuple | list) and is_cancel(stored[0])


def batches(txn: Txn, receiver: str) -> set[int]:
    """Some may have been closed since."""
    return set(STATE.get(txn, ("cancelling", receiver), ()))


def note(txn: Txn, receiver: str, batch_id: int, open_ids: set[int]) -> None:
    STATE.put(txn, ("cancelling", receiver), sorted({*batches(txn, receiver) & open_ids, batch_id}))
