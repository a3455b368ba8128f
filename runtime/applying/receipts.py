"""A worker's receipt: one row in the target that commits with the effects of each batch.

It holds a count of the worker's commits, and the reports that the ledger has yet to take in. After a crash it says
whether the batch in flight happened. Its count shows a target, or a data folder, that was restored from a backup.
"""

from collections.abc import Collection

from restante.runtime.packing import pack, unpack
from restante.runtime.rules.batches import Report
from restante.runtime.rules.ledger import Summary
from restante.runtime.rules.streams import receipt_mismatch
from restante.runtime.target import Target


class Mismatch(Exception):
    """The target and the ledger have different pasts."""


def ledger_name(summary: Summary) -> str:
    """What the target's receipts call a ledger."""
    return f"{summary.pool_id:016x}"


class Receipts:
    def __init__(
        self, target: Target, receiver: str, slot: int, summary: Summary, open_batches: Collection[int]
    ) -> None:
        self._target = target
        self._key = (ledger_name(summary), receiver, slot)
        self._known = summary.serials.get(slot, 0)
        self._open = open_batches
        self._serial = 0
        self._reports: dict[int, Report] = {}

    def lock(self) -> dict[int, Report]:
        """The first statement of a transaction. Returns the reports of committed batches that are still open."""
        self._serial, data = self._target.lock_receipt(self._key)
        reports = {record[0]: Report.read(record) for record in (unpack(data) if data else ())}
        if problem := receipt_mismatch(self._serial, reports, self._known, self._open):
            raise Mismatch(problem)
        self._reports = {batch: report for batch, report in reports.items() if batch in self._open}
        return self._reports

    def write(self, report: Report) -> Report:
        numbered = report._replace(serial=self._serial + 1)
        self._target.write_receipt(self._key, numbered.serial, pack([*self._reports.values(), numbered]))
        return numbered
