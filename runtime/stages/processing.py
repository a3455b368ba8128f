"""Processing, the receiver's second phase: applies batches to the target and leaves a report on the desk.

A batch that an earlier worker may have started is never simply run again. Its receipt in the target, or else the will
that was left on the desk, says what happened, and the deferral actor hands out whatever is left.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from restante.runtime.rules import batches, commands
from restante.runtime.rules.batches import Batch, Outage, Report, Trouble
from restante.runtime.rules.ledger import Summary
from restante.runtime.rules.mailbox import Mailbox
from restante.runtime.rules.pool import Worker
from restante.runtime.slot import Slot
from restante.runtime.stages.base import Site, Stage, Turn
from restante.runtime.stages.calls import InDoubt, Run, Workplace
from restante.runtime.stages.jobs import job_for, look_up, policy_of
from restante.runtime.stages.receipts import Mismatch, Receipts
from restante.runtime.store import local_pool
from restante.runtime.store.local_pool import BATCHES, REPORTS, WILLS
from restante.runtime.target import Fault
from restante.runtime.text import error_line
from restante.topology.errors import Unavailable
from restante.topology.policies import Delivery

_PROBE_PAUSES = (0.1, 0.25, 0.5, 1, 2, 5)
_STUCK_SECONDS = 0.05


class Processing(Stage):
    def __init__(self, site: Site, worker: Worker, slot: Slot) -> None:
        super().__init__(site, worker, slot)
        self._receiver = receiver = site.app.receivers[worker.owner]
        self._target = site.open_target(receiver, site.folder) if receiver.database else None
        self._place = Workplace(site, receiver, self._target, slot, self._waiting, self._leave_will)
        self._mailbox: Mailbox[tuple[str, int]] = Mailbox()
        self._batches: dict[int, Batch] = {}
        self._open: set[int] = set()  # every worker's
        self._reported: set[int] = set()
        self._in_doubt: set[int] | None = None  # until the first look at the store
        self._unfiled: Report | None = None
        self._outages = 0
        self._run: Run | None = None
        self._running = threading.Event()
        if not site.is_driven and receiver.workers > 1:
            threading.Thread(target=self._watch, daemon=True).start()

    def step(self) -> Turn:
        if self._unfiled:
            return self._file(self._unfiled)
        summary = self._refresh()
        self.complain("")
        waiting = [batch for batch in self._batches.values() if batch.id not in self._reported]
        if not waiting or summary.halt:
            return Turn()
        if self.site.clock() < (until := max(summary.paused_until, self._place.paused_until)):
            return Turn(wake_at=until)
        # Doubts come first: a later commit would be taken for the receipt's whole story.
        waiting = [batch for batch in waiting if batch.id in (self._in_doubt or ())] or waiting
        lane = self._mailbox.choose({(batch.name, batch.priority): (batch.priority, 0) for batch in waiting})
        batch = next(batch for batch in waiting if (batch.name, batch.priority) == lane)
        try:
            return self._file(self._process(batch, summary))
        except Mismatch as mismatch:
            with self.site.pool(self._receiver.name).write() as txn:
                local_pool.post_command(txn, (commands.HALT, str(mismatch)))
            self._place.paused_until = self.site.clock() + 1  # until the halt shows
            return Turn(True, [self.site.layout.deferral(self._receiver.name)])

    def close(self) -> None:
        if self._target:
            self._target.close()

    def _refresh(self) -> Summary:
        pool = self.site.layout.processing(self._receiver.name)
        with self.site.pool(self._receiver.name).read() as txn:
            keys = BATCHES.keys(txn)
            own = [key for key in keys if pool.worker_for(key[1]) == self.worker]
            self._batches = {key[0]: self._batches.get(key[0]) or local_pool.read_batch(txn, key) for key in own}
            summary = local_pool.read_summary(txn)
        self._open = {key[0] for key in keys}
        if self._in_doubt is None:
            with self.site.desk(self._receiver.name).read() as txn:
                filed = [Report.read(record) for _, record in REPORTS.items(txn)]
            self._reported = {report.batch for report in filed if report.is_final}
            self._in_doubt = set(self._batches) - self._reported
        self._reported &= self._batches.keys()
        return summary

    def _process(self, batch: Batch, summary: Summary) -> Report:
        policy = policy_of(self._receiver, batch)
        receipts = None
        if self._target and policy.delivery is Delivery.EFFECTIVELY_ONCE:
            receipts = Receipts(self._target, self._receiver.name, batch.slot, summary, self._open)
        try:
            if batch.kind == batches.LOOKUP:
                return look_up(self._place, batch)
            if batch.id in (self._in_doubt or ()) and (report := self._resolve_doubt(batch, receipts)):
                return report
            if summary.is_paused(batch.name):
                return Report(batch.id, dict.fromkeys(batch.mids, Trouble(batches.RETURNED)))
            self._in_doubt = {*(self._in_doubt or ()), batch.id}  # until its report is on the desk
            self._run = Run(self._place, batch, job_for(self._place, batch), policy, receipts)
            self._running.set()
            report = self._run.execute()
            return report._replace(outage=self._outage(self._run.pause)) if self._run.pause else report
        except InDoubt as doubt:
            return self._still_running(batch, doubt.__cause__ or doubt)
        except Exception as error:
            if isinstance(error, Unavailable) or (
                self._target and self._target.fault(error) in (Fault.OUTAGE, Fault.CONFLICT)
            ):
                return self._still_running(batch, error)
            raise
        finally:
            self._running.clear()
            self._run = None
            if self._target:
                self._target.rollback()

    def _resolve_doubt(self, batch: Batch, receipts: Receipts | None) -> Report | None:
        """What became of a batch that may have been started, or None if it was not."""
        with self.site.desk(self._receiver.name).read() as txn:
            will = WILLS.get(txn, batch.id)
        if will:
            report = Report.read(will)
        elif receipts and self._target:
            self._target.begin(self._waiting)
            if committed := receipts.lock().get(batch.id):
                return committed
            report = Report(batch.id, dict.fromkeys(batch.mids, Trouble(batches.MAYBE)))
        else:
            return None
        call = self.slot.interrupted
        if not call or call.batch != batch.id:
            return report
        # The slot holds message ids, since positions shift when a worker gives up part of a batch.
        suspects = [mid for mid in batch.mids if call.first <= mid <= call.end]
        crashed = Trouble(batches.CRASHED, call.cause, "Timeout" if call.timed_out else "Crash", detail=len(suspects))
        blamed = {mid: crashed for mid in suspects if report.troubles.get(mid, crashed).outcome == batches.MAYBE}
        return report._replace(troubles={**report.troubles, **blamed})

    def _still_running(self, batch: Batch, error: BaseException) -> Report:
        troubles = dict.fromkeys(batch.mids or [0], Trouble(batches.RUNNING))
        return Report(batch.id, troubles, outage=self._outage(error))

    def _outage(self, error: BaseException) -> Outage:
        pause = getattr(error, "retry_after", None)
        if pause is None:
            pause = _PROBE_PAUSES[min(self._outages, len(_PROBE_PAUSES) - 1)]
        self._place.paused_until = self.site.clock() + pause
        return Outage(self._place.paused_until, error_line(error))

    def _file(self, report: Report) -> Turn:
        self._unfiled = report  # kept through a failing desk, since running the batch again could repeat effects
        self.file_report(report)
        self._unfiled = None
        self._outages = self._outages + 1 if report.outage else 0
        if report.is_final:
            self._reported.add(report.batch)
            self._in_doubt = (self._in_doubt or set()) - {report.batch}
        return Turn(True, [self.site.layout.deferral(self._receiver.name)])

    def file_report(self, report: Report) -> None:
        # Ids ascend, so a batch older than one that was seen, and not open then, is closed for good.
        newest = max(self._open)
        with self.site.desk(self._receiver.name).write() as txn:
            for table in (REPORTS, WILLS):
                table.put_all(
                    txn, ((batch, None) for batch in table.keys(txn) if batch < newest and batch not in self._open)
                )
            REPORTS.put(txn, report.batch, report)

    def _leave_will(self, will: Report) -> None:
        with self.site.desk(self._receiver.name).write() as txn:
            WILLS.put(txn, will.batch, will)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self.slot.beat(float("inf"))
        try:
            yield
        finally:
            self.slot.beat()

    def _watch(self) -> None:
        """Runs in a thread. When one call is slow, the rest of its batch goes to the other workers."""
        never = threading.Event()
        while self._running.wait():
            run = self._run
            position = run.position if run else None
            never.wait(_STUCK_SECONDS)
            if run and run is self._run and run.give_up(position, self.file_report):
                self.site.folder.ring(self.site.layout.deferral(self._receiver.name))
