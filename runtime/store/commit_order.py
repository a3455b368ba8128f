"""Keeps handlers' schedules and cancels in the order in which their batches committed in their target.

A worker may report after another that committed later, as when it is killed in between. A cancel would then miss the
message that it was meant for, or remove a newer one. So such batches are noted just before they commit, and their
reports are concluded in the order of those notes.
"""

from collections.abc import Container, Sequence

from restante.runtime.ledger.batches import Report
from restante.runtime.messages.timing import has_timing
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.schedule import STATE


def matters_to(report: Report) -> bool:
    """Whether its calls have scheduled or cancelled something."""
    follow_ups = (stored for own in (report.follow_ups or {}).values() for stored in own)
    return any(isinstance(stored, tuple | list) and has_timing(stored[0]) for stored in follow_ups)


def _noted(txn: Txn, receiver: str, open_ids: Container[int]) -> list[int]:
    return [each for each in STATE.get(txn, ("commit order", receiver), ()) if each in open_ids]


def note(txn: Txn, receiver: str, batch_id: int, open_ids: Container[int]) -> None:
    """A batch that tries its commit again goes last."""
    earlier = [each for each in _noted(txn, receiver, open_ids) if each != batch_id]
    STATE.put(txn, ("commit order", receiver), [*earlier, batch_id])


def ready(txn: Txn, receiver: str, reports: Sequence[Report], open_ids: Container[int]) -> list[Report]:
    """The reports that may be concluded now, in order. `txn` must have begun after they were read."""
    noted, by_batch = _noted(txn, receiver, open_ids), {report.batch_id: report for report in reports}
    found = [report for report in reports if report.batch_id not in noted]
    for report in map(by_batch.get, noted):
        if report:
            found.append(report)
        if not (report and report.is_final):
            break
    return found
