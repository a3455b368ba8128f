"""A worker's receipt: one row in the target that commits with the effects of each batch.

It holds a serial, which counts the worker's commits, and the reports that the ledger has yet to take in. After a crash
it says whether the batch in flight happened. Its serial shows a target or a data folder that was restored.
"""

from collections.abc import Collection, Mapping

from restante.runtime.ledger.batches import Report, read_report
from restante.runtime.ledger.summary import Summary
from restante.runtime.messages.packing import pack_plain, unpack
from restante.runtime.messages.structs import replace
from restante.runtime.ports.target import Target
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool


class Mismatch(Exception):
    """The target and the ledger have different pasts."""


def ledger_name(summary: Summary) -> str:
    """What the target's receipts call a ledger."""
    return f"{summary.pool_id:016x}"


def _reports_in(data: bytes) -> dict[int, Report]:
    return {report.batch_id: report for report in map(read_report, unpack(data) if data else ())}


class Audit:
    """Compares all of a receiver's receipts with its ledger, at a start, after an outage, and now and then.

    A worker's own receipt shows a restore only if that worker committed after the backup. Otherwise it would repeat
    or build on the others' work until one of them had a batch and noticed.
    """

    def __init__(self, context: NodeContext, receiver: str) -> None:
        self._context = context
        self.receiver = receiver
        self.is_due = True

    def run(self, target: Target, before: Summary) -> None:
        """The others go on committing. So a receipt may lag only behind what the ledger knew before it was read, and
        be ahead only of what the ledger knows afterwards."""
        receipts = target.read_receipts(ledger_name(before), self.receiver)
        with self._context.pool(self.receiver).read() as txn:
            after, open_batches = local_pool.read_summary(txn), {key.batch_id for key in local_pool.open_batches(txn)}
        if after.pool_id != before.pool_id:  # an operator has just accepted whatever there was to find
            return
        for worker_index in sorted(receipts.keys() | before.serials.keys()):
            serial, data = receipts.get(worker_index, (0, b""))
            known = max(before.serials.get(worker_index, 0), min(serial, after.serials.get(worker_index, 0)))
            if problem := receipt_mismatch(serial, _reports_in(data), known, open_batches):
                raise Mismatch(problem)
        self.is_due = False


class Receipts:
    def __init__(
        self, target: Target, audit: Audit, worker_index: int, summary: Summary, open_batches: Collection[int]
    ) -> None:
        self._target = target
        self._audit = audit
        self._summary = summary
        self._key = (ledger_name(summary), audit.receiver, worker_index)
        self._known = summary.serials.get(worker_index, 0)
        self._open = open_batches
        self._serial = 0
        self._reports: dict[int, Report] = {}

    def lock(self) -> dict[int, Report]:
        """The first statement of a transaction. Returns the reports of committed batches that are still open."""
        self._serial, data = self._target.lock_receipt(self._key)
        reports = _reports_in(data)
        if problem := receipt_mismatch(self._serial, reports, self._known, self._open):
            raise Mismatch(problem)
        if self._audit.is_due:
            self._audit.run(self._target, self._summary)
        self._reports = {batch: report for batch, report in reports.items() if batch in self._open}
        return self._reports

    def write(self, report: Report) -> Report:
        """The last statement of a transaction. Returns the report with the receipt's new serial."""
        numbered = replace(report, serial=self._serial + 1)
        self._target.write_receipt(self._key, numbered.serial, pack_plain([*self._reports.values(), numbered]))
        return numbered


def receipt_mismatch(serial: int, reports: Mapping[int, Report], known: int, open_batches: Collection[int]) -> str:
    """Why a receipt in the target cannot be the sequel of the ledger, or nothing.

    Each commit raises the receipt's serial by one. The ledger knows all up to `known`, and later ones must be those of
    batches that it still holds open.
    """
    if serial < known:
        return (
            f"The target has {known - serial} fewer commits than were made to it: it was restored or replaced, "
            "so messages that count as applied are missing from it."
        )
    explained = sum(report.serial > known for batch, report in reports.items() if batch in open_batches)
    if serial - known > explained:
        return (
            f"The target has {serial - known - explained} commits that the data folder does not know: the folder was "
            "restored or copied, so messages that count as queued may have been applied already."
        )
    return ""
