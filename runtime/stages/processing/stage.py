"""Processing, the receiver's second phase: applies batches to the target, and reports on each to the ledger.

A batch that an earlier worker may have started is in doubt, and is never simply run again. Its receipt in the target,
or else the crash report that the worker stored beforehand, says what happened. The deferral actor hands out the rest.
"""

import math
import threading
from typing import TYPE_CHECKING

from restante.runtime.faults.backoff import backoff
from restante.runtime.faults.text import error_line
from restante.runtime.ledger import commands
from restante.runtime.ledger.batches import Batch, CycleBatch, LookupBatch, MessageBatch, Outage, Report, read_report
from restante.runtime.ledger.outcomes import MAY_HAVE_RUN, NOT_STARTED, STILL_RUNNING, Crashed, MayHaveRun
from restante.runtime.ledger.records import Kind
from restante.runtime.ledger.summary import Summary
from restante.runtime.messages.frames import UNDECIDED
from restante.runtime.messages.structs import replace
from restante.runtime.ports.target import Fault
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.mailbox import Mailbox
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.pool import Worker
from restante.runtime.stages.base import Stage, StepResult
from restante.runtime.stages.context import NodeContext
from restante.runtime.stages.processing.handlers import FilterJob, HandlerJob, handler_of
from restante.runtime.stages.processing.job import Job
from restante.runtime.stages.processing.lookups import look_up
from restante.runtime.stages.processing.receipts import Audit, Mismatch, Receipts
from restante.runtime.stages.processing.rows import TableJob
from restante.runtime.stages.processing.run import InDoubt, Run
from restante.runtime.stages.processing.worker_context import WorkerContext
from restante.runtime.store import local_pool
from restante.runtime.store.local_pool import CRASH_REPORTS, REPORTS
from restante.topology.errors import Unavailable
from restante.topology.policies import Delivery

if TYPE_CHECKING:
    from restante.runtime.stages.processing.async_calls import AsyncCalls

_PROBE_PAUSES = (0.1, 0.25, 0.5, 1, 2, 5)
_STUCK_SECONDS = 0.05
_AUDIT_SECONDS = 5.0


class Processing(Stage):
    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        super().__init__(context, worker, heartbeat)
        self._receiver = receiver = context.app.receivers[worker.owner]
        self._routed = context.layout.plan(receiver).classes
        self._deferral = context.layout.deferral(receiver.name)
        self._worker_context = WorkerContext(context, receiver, heartbeat)
        self._target = self._worker_context.target
        self._audit = Audit(context, receiver.name)
        # The testing kit's clock leaps, and nothing restores its targets unasked.
        self._is_auditor = context.is_worker and receiver.keeps_receipts and not worker.number
        self._is_audit_wanted, self._audit_pause = False, Pause()
        self._mailbox: Mailbox[tuple[str, int]] = Mailbox()
        self._batches: dict[int, Batch] = {}
        self._open: set[int] = set()  # every worker's
        self._taken: set[int] = set()  # reported for good, or left to async calls
        self._in_doubt: set[int] | None = None  # until the first look at the store
        self._unfiled: list[Report] = []  # kept while the report store fails, since running again could repeat effects
        self._outages = self._resumes = 0
        self._pause = Pause()  # this worker's own, which the ledger may not have heard of yet
        self._run: Run | None = None
        self._running = threading.Event()
        self._last_seen: tuple[int, int | None] | None = None  # by `look`: a batch, and the position of its call
        self._async_calls: AsyncCalls | None = None
        if receiver.is_concurrent:
            from restante.runtime.stages.processing import async_calls

            self._async_calls = async_calls.AsyncCalls(
                self._worker_context, receiver.calls_at_once(worker.number), self.wake
            )
        if receiver.workers > 1:
            context.threads.watch(self.look, _STUCK_SECONDS, during=self._running)

    def step(self) -> StepResult:
        result = self._step()
        if not self._is_auditor:
            return result
        if self._is_audit_wanted or not self._audit_pause.ends(self.context.clock()):
            self._audit_between_batches()
        return result._replace(wake_at=min(result.wake_at or math.inf, self._audit_pause.until))

    def _step(self) -> StepResult:
        self._collect()
        if self._unfiled:
            return self._file()
        summary, now = self._refresh(), self.context.clock()
        self.show_problem("")
        wake_at = now + _STUCK_SECONDS if self._async_calls and self._async_calls.batches else None
        waiting = [batch for batch in self._batches.values() if batch.id not in self._taken]
        if not waiting or summary.halt:
            return StepResult(wake_at=wake_at)
        if until := max(summary.outage_pause.ends(now), self._pause.ends(now)):
            return StepResult(wake_at=wake_at or until)
        # Batches that a crash interrupted go before new ones: their receipt is the only record of a commit.
        waiting = [batch for batch in waiting if batch.id in (self._in_doubt or ())] or waiting
        lane = self._mailbox.choose({(batch.name, batch.priority): (batch.priority, 0) for batch in waiting})
        batch = next(batch for batch in waiting if (batch.name, batch.priority) == lane)
        try:
            report = self._process(batch, summary)
        except Mismatch as mismatch:
            self._halt(mismatch)
            return StepResult(True, [self._deferral])
        if report is None:
            return StepResult(again=True)
        self._unfiled.append(report)
        return self._file()

    def _audit_between_batches(self) -> None:
        """A target may be restored while no batch comes that would show it."""
        pool, target = self.context.pool(self._receiver.name), self._target
        with pool.read() as txn:
            summary = local_pool.read_summary(txn)
        if target and summary.serials and not (summary.halt or self._pause.ends(self.context.clock())):
            try:
                with self._worker_context.waiting():
                    target.begin_reading()
                    self._audit.run(target, summary)
            except Mismatch as mismatch:
                self._halt(mismatch)
                self.context.folder.ring(self._deferral)
            except Exception as error:
                if not isinstance(error, Unavailable) and target.fault(error) is Fault.OTHER:
                    raise
                self._audit.is_due = True  # so the next batch does it, or reports why it cannot
            finally:
                target.rollback()
        if self._is_audit_wanted:
            with pool.write() as txn:
                local_pool.META.put(txn, local_pool.AUDIT_WANTED, False)
        self._is_audit_wanted, self._audit_pause = False, Pause.of(_AUDIT_SECONDS, self.context.clock())

    def _halt(self, mismatch: Mismatch) -> None:
        with self.context.pool(self._receiver.name).write() as txn:
            local_pool.post_command(txn, commands.Halt(str(mismatch)))
        self._pause = Pause.of(1, self.context.clock())  # until the halt shows

    def finish(self) -> None:
        if self._async_calls:
            self._async_calls.cancel()
            self._async_calls.wait_until_finished()
            self._collect()
        if self._unfiled:
            self._file()

    def close(self) -> None:
        self._worker_context.close()

    def _collect(self) -> None:
        for report, pause in self._async_calls.reports() if self._async_calls else ():
            self._unfiled.append(replace(report, outage=self._outage(pause)) if pause else report)

    def _refresh(self) -> Summary:
        pool = self.context.layout.processing(self._receiver.name)
        if self._in_doubt is None:  # before the batches are read, since a report may go once its batch is closed
            with self.context.report_store(self._receiver.name).read() as txn:
                filed = [read_report(record) for _, record in REPORTS.items(txn)]
            self._taken = {report.batch_id for report in filed if report.is_final}
        with self.context.pool(self._receiver.name).read() as txn:
            keys = local_pool.open_batches(txn)
            own = [key for key in keys if pool.worker_for(key.worker_index) == self.worker]
            self._batches = {
                key.batch_id: self._batches.get(key.batch_id) or local_pool.open_batch(txn, key) for key in own
            }
            summary = local_pool.read_summary(txn)
            self._is_audit_wanted = self._is_auditor and local_pool.META.get(txn, local_pool.AUDIT_WANTED)
        self._open = {key.batch_id for key in keys}
        if summary.resumes != self._resumes:
            self._pause, self._resumes = Pause(), summary.resumes
        if self._in_doubt is None:
            self._in_doubt = set(self._batches) - self._taken
        self._taken &= self._batches.keys()
        return summary

    def _process(self, batch: Batch, summary: Summary) -> Report | None:
        """Returns None for a batch that is now left to async calls."""
        policy, receipts = handler_of(self._receiver, batch).policy, None
        is_doubted = batch.id in (self._in_doubt or ())
        if self._target and (policy.delivery is Delivery.EFFECTIVELY_ONCE or batch.name not in self._routed):
            receipts = Receipts(self._target, self._audit, batch.worker_index, summary, self._open)
        try:
            if batch.message_ids and is_doubted and (report := self._resolve_doubt(batch, receipts)):
                return report
            names = (
                {object_id.name for object_id in batch.object_ids} if isinstance(batch, CycleBatch) else {batch.name}
            )
            if batch.message_ids and (summary.is_paused(batch.name) or not names <= self._routed.keys()):
                return Report(batch.id, dict.fromkeys(batch.message_ids, NOT_STARTED))
            self._worker_context.open_resource()
            if isinstance(batch, LookupBatch):
                return look_up(self._worker_context, batch)
            job = self._job(batch)
            if self._async_calls and isinstance(job, HandlerJob) and handler_of(self._receiver, batch).is_concurrent:
                self._start_async(self._async_calls, job)
                return None
            self._in_doubt = {*(self._in_doubt or ()), batch.id}  # until its report is stored
            self._run = Run(job, policy, receipts)
            if not job.in_bulk:
                self._running.set()
            report = self._run.execute()
            return replace(report, outage=self._outage(self._run.pause)) if self._run.pause else report
        except InDoubt as doubt:
            return self._still_running(batch, doubt.__cause__ or doubt)
        except Exception as error:
            fault = self._target and self._target.fault(error)
            if isinstance(error, Unavailable) or fault in (Fault.OUTAGE, Fault.CONFLICT, Fault.LOCKED, Fault.REFUSED):
                return self._still_running(batch, error)
            raise
        finally:
            self._running.clear()
            self._run = None
            if self._target:
                self._target.rollback()

    def _job(self, batch: MessageBatch) -> Job:
        kind = FilterJob if batch.op == UNDECIDED else TableJob if batch.name in self._receiver.tables else HandlerJob
        return kind(self._worker_context, batch)

    def _start_async(self, async_calls: "AsyncCalls", job: HandlerJob) -> None:
        async_calls.start(job, handler_of(self._receiver, job.batch).policy)
        self._taken.add(job.batch.id)
        self.context.threads.started(async_calls.wait_until_finished)

    def _resolve_doubt(self, batch: Batch, receipts: Receipts | None) -> Report | None:
        """What became of a batch that may have been started, or None if it was not."""
        with self.context.report_store(self._receiver.name).read() as txn:
            crash_report, interim = CRASH_REPORTS.get(txn, batch.id), REPORTS.get(txn, batch.id)
        if crash_report:
            report = read_report(crash_report)
            if interim and not self._target:
                report = report.corrected_by(read_report(interim))
        elif receipts and self._target:
            self._target.begin(self._worker_context.waiting)
            if committed := receipts.lock().get(batch.id):
                return committed
            report = Report(batch.id, dict.fromkeys(batch.message_ids, MAY_HAVE_RUN))
        else:
            return None
        call = self.heartbeat.interrupted
        if not call or call.batch != batch.id:
            return report
        # The heartbeat holds message ids, since positions shift when a worker gives up part of a batch.
        suspects = [message_id for message_id in batch.message_ids if call.first <= message_id <= call.end]
        crashed = Crashed(call.cause, Kind.TIMEOUT if call.timed_out else Kind.CRASH, suspects=len(suspects))
        blamed = {
            message_id: crashed for message_id in suspects if isinstance(report.outcomes.get(message_id), MayHaveRun)
        }
        return replace(report, outcomes={**report.outcomes, **blamed})

    def _still_running(self, batch: Batch, error: BaseException) -> Report:
        return Report(batch.id, dict.fromkeys(batch.message_ids or [0], STILL_RUNNING), outage=self._outage(error))

    def _outage(self, error: BaseException) -> Outage:
        now, self._audit.is_due = self.context.clock(), True
        asked = Pause.asked(error, backoff(_PROBE_PAUSES, self._outages), now)
        self._pause = max(asked, self._pause, key=lambda pause: pause.ends(now))
        return Outage(self._pause.until, error_line(error), self._pause.seconds, self._resumes)

    def _file(self) -> StepResult:
        self.file_reports(*self._unfiled)
        reports, self._unfiled = self._unfiled, []
        self._outages = self._outages + 1 if any(report.outage for report in reports) else 0
        final = {report.batch_id for report in reports if report.is_final}
        self._taken |= final
        self._in_doubt = (self._in_doubt or set()) - final
        return StepResult(True, [self._deferral])

    def file_reports(self, *reports: Report) -> None:
        # Ids ascend, so a batch older than one that was seen, and not open then, is closed for good.
        newest = max(self._open, default=0)
        with self.context.report_store(self._receiver.name).write() as txn:
            for table in (REPORTS, CRASH_REPORTS):
                closed = [batch for batch in table.keys(txn) if batch < newest and batch not in self._open]
                table.put_all(txn, ((batch, None) for batch in closed))
            REPORTS.put_all(txn, {report.batch_id: report for report in reports}.items())

    def look(self) -> None:
        """Runs in another thread. A call that two looks find in flight is slow, so others get its batch's rest."""
        run, before = self._run, self._last_seen
        position = run.position if run else None
        self._last_seen = seen = (run.batch.id, position) if run else None
        if run and seen == before and run.give_up(position, self.file_reports):
            self.context.folder.ring(self._deferral)
