"""Runs one batch under its delivery promise, in such a way that a handler cannot tell that there is a batch.

Every call has a savepoint, so one that raises leaves no writes and its neighbours are not called again. A call for
many messages that raises is halved until the culprit is alone. Only a culprit uses an attempt, and not for a row
that another transaction has locked.
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from restante.runtime.faults.calling import failure
from restante.runtime.faults.halving import halves
from restante.runtime.faults.text import error_line
from restante.runtime.ledger.batches import CycleBatch, Report
from restante.runtime.ledger.outcomes import LOST_IN_CALL, MAY_HAVE_RUN, Locked, Outcome
from restante.runtime.ledger.records import Kind
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace
from restante.runtime.ports.target import Fault
from restante.runtime.stages.processing.job import Job, Span
from restante.runtime.stages.processing.progress import BatchProgress
from restante.runtime.stages.processing.receipts import Receipts
from restante.runtime.store import cancelling, commit_order, local_pool
from restante.topology.errors import Unavailable
from restante.topology.policies import Policy

LONGEST_BATCH = 0.25  # seconds; then the rest goes back, so that more urgent messages and a stop get their turn


class InDoubt(Exception):
    """A commit got no answer. Only the receipt can say whether it happened."""


class _Undone(Exception):
    """The whole transaction is gone. The cause is the error that did it, and `span` the call that it came from."""

    def __init__(self, span: Span) -> None:
        self.span = span


def _locked(error: BaseException) -> Outcome:
    text = f"Another transaction has locked a row that it needs; it applies when that ends. {error_line(error)}"
    return Locked(text, Kind.LOCKED)


class Run(BatchProgress):
    def __init__(self, job: Job, policy: Policy, receipts: Receipts | None) -> None:
        super().__init__(job, policy)
        self._target = self.worker_context.target
        self._receipts = receipts
        self._lock = threading.Lock()
        self._may_repeat = job.divisible or not self.lossy
        self.position: int | None = None  # of the single call in flight

    def execute(self) -> Report:
        while True:
            try:
                self.measure(report := self._transaction())
                return report
            except _Undone as undone:
                if last := self._after_undoing(undone.span, undone.__cause__ or undone):
                    return last
            finally:
                with self._lock:
                    self.position = None

    def _transaction(self) -> Report:
        target = self._target
        self.outcomes, self.started = {}, 0
        if target and self.todo:
            self._begin()
            self.began = time.perf_counter()
        if not self._receipts and not self.acknowledges_each:
            self.worker_context.leave_crash_reports(self.first_crash_report())
        self._call_in_bulk() if self.job.in_bulk else self._call_each()
        self.worker_context.heartbeat.beat()
        with self._lock:
            self.position = None
        report = self.report(self.todo[: self.started])
        # A cycle of rows may have made room for itself without applying any of them, and that must not last.
        if not target or len(report.outcomes) == len(self.batch.message_ids):
            return report
        if report.follow_ups and commit_order.matters_to(report):
            self._note_commit(report)
        if self._receipts:
            report = self._guarded((), self._receipts.write, report)
        try:
            with self.worker_context.waiting():
                target.commit()
        except Exception as error:
            if self._receipts and target.fault(error) is Fault.OUTAGE:
                raise InDoubt from error
            raise _Undone(self.todo[: self.started]) from error
        self.worker_context.run_callbacks(self.policy.timeout)
        return replace(report, seconds=time.perf_counter() - self.began)

    def _note_commit(self, report: Report) -> None:
        receiver = self.worker_context.receiver.name
        with self.context.node.write() as txn, self.context.pool(receiver).read() as pool:
            open_ids = {key.batch_id for key in local_pool.open_batches(pool)}
            commit_order.note(txn, receiver, self.batch.id, open_ids)
            if cancelling.messages_in(report):
                cancelling.note(txn, receiver, self.batch.id, open_ids)

    def _begin(self) -> None:
        assert self._target
        self._guarded((), self._target.begin, self.worker_context.waiting)
        if self._receipts:
            self._guarded((), self._receipts.lock)
        self._limit_waits()

    def _limit_waits(self) -> None:
        if self._target and self._may_repeat:  # a call that has only one chance waits as long as the target lets it
            self._target.limit_waits(self.worker_context.patience.seconds(time.monotonic()))

    def _guarded(self, span: Span, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            if self._target and self._target.fault(error) is not Fault.OTHER:
                raise _Undone(span) from error
            raise

    def _call_in_bulk(self) -> None:
        self.started = len(self.todo)
        if self.todo:
            self._call(self.todo, repeated=bool(self.called))

    def _call_each(self) -> None:
        deadline, lock, ordered = self.began + LONGEST_BATCH, self._lock, self.batch.ordered
        may_rewind = ordered and not self._target and not self.lossy
        unacknowledged: set[ObjectId] = set()
        target, clock = self._target, time.perf_counter
        while not (self.pause or (ordered and self.outcomes)):
            lock.acquire()  # in half the time of `with`
            try:
                if self.started == len(self.todo):
                    return
                self.position = at = self.todo[self.started]
                self.started += 1
            finally:
                lock.release()
            if may_rewind:  # after a crash an object's older message must not run again once its next one has
                if self.batch.object_ids[at] in unacknowledged:
                    self.worker_context.leave_crash_reports(
                        self.report(self.todo, self.todo[self.started - 1 :], MAY_HAVE_RUN)
                    )
                    unacknowledged.clear()
                unacknowledged.add(self.batch.object_ids[at])
            self._call((at,), at in self.called)
            if clock() > deadline or (target and target.is_full()):
                return

    def _call(self, span: Span, repeated: bool) -> None:
        target, message_ids = self._target, self.batch.message_ids
        if self.acknowledges_each:
            self.worker_context.leave_crash_reports(self.report(self.todo[: self.started], span, LOST_IN_CALL))
        if len(span) == 1:
            first = last = message_ids[span[0]]
            is_whole = False  # an error that is to be explained needs the savepoint: without it its cause could go
        else:
            own = message_ids if len(span) == len(message_ids) else list(map(message_ids.__getitem__, span))
            first, last = min(own), max(own)
            is_whole = self.job.spares_savepoint and span is self.todo and self.job.divisible
        self.worker_context.heartbeat.enter(self.batch.id, first, last, self.policy.timeout)
        try:
            if target and not is_whole:
                target.savepoint()
            if self.job.traced and not self.job.traced.isdisjoint(span):
                with self.job.tracing(span):
                    outcomes = self.job.call(span, repeated)
            else:
                outcomes = self.job.call(span, repeated)
            if target and not is_whole:
                target.release()
        except BaseException as raised:
            error = failure(raised)
            self.worker_context.heartbeat.beat()
            self.job.forget_call(span)
            fault = target and target.fault(error)
            if target:
                if fault in (Fault.OUTAGE, Fault.CONFLICT) or not target.is_intact():
                    raise _Undone(span) from error
                if is_whole:
                    target.rollback()
                    self._begin()
                else:
                    self._guarded(span, target.undo)
            if fault is Fault.LOCKED and self._may_repeat:
                self._after_waiting(span, error)
            else:
                self._after_raising(span, error)
        else:
            if outcomes:
                self.outcomes.update(outcomes)

    def _after_raising(self, span: Span, error: BaseException) -> None:
        if isinstance(error, Unavailable):
            self._pause_for(span, error)
        elif len(span) == 1 or not self.job.divisible:
            for at in span:
                self.outcomes[at] = self._guarded(span, self.job.explain, error, at) or self.error(error, at)
        else:
            self._call_parts(halves(span))

    def _after_waiting(self, span: Span, error: BaseException) -> None:
        assert self._target
        if self._guarded(span, self._target.is_table_locked):
            self._pause_for(span, error)
            return
        self.worker_context.patience.ran_out()
        self._limit_waits()
        if len(span) == 1 or not self.job.divisible:
            self.outcomes.update(dict.fromkeys(span, _locked(error)))
        elif locked := self._guarded(span, self.job.locked, span):
            self.outcomes.update(dict.fromkeys(locked, _locked(error)))
            self._call_parts([[at for at in span if at not in self.outcomes]])
        else:
            self._call_parts(halves(span))

    def _pause_for(self, span: Span, error: BaseException) -> None:
        self.pause = error
        self.outcomes.update(dict.fromkeys(span, MAY_HAVE_RUN))

    def _call_parts(self, parts: Sequence[Span]) -> None:
        """Calls again for parts of a failed call. They go back instead if the batch has run long and has news."""
        for part in filter(None, parts):
            is_over = self.batch.ordered or time.perf_counter() > self.began + LONGEST_BATCH
            if self.pause or (self.outcomes and is_over) or (self._target and self._target.is_full()):
                self.outcomes.update(dict.fromkeys(part, MAY_HAVE_RUN))
            else:
                self._call(part, repeated=True)

    def _after_undoing(self, span: Span, error: BaseException) -> Report | None:
        """Narrows what the next transaction tries, or gives the report if there is to be none."""
        assert self._target
        fault, started = self._target.fault(error), self.todo[: self.started]
        self._target.rollback()
        self.job.forget_calls()
        self.called.update(started)
        if fault is Fault.OUTAGE or (not span and fault is not Fault.CONFLICT):
            self.pause = error
        elif fault is Fault.LOCKED:
            self.worker_context.patience.ran_out()
        if not self._may_repeat:
            self.final.update({at: self.error(error, at) for at in started})  # they may not be called again
        elif self.pause or fault is Fault.CONFLICT:
            pass
        elif len(span) == 1 or isinstance(self.batch, CycleBatch):
            self.final.update({at: _locked(error) if fault is Fault.LOCKED else self.error(error, at) for at in span})
        else:
            first_half, _ = halves(span)
            with self._lock:
                self.todo = list(first_half)
            return None
        self.outcomes = {}
        return self.report(())

    def give_up(self, position: int | None, file: Callable[[Report], None]) -> bool:
        """From another thread: if the call at `position` is still in flight, reports all that need not wait for it."""
        with self._lock:
            if position is None or position != self.position or len(self.batch.message_ids) == 1:
                return False
            self.position = None  # once is enough
            self.todo = self.todo[: self.started]
            held = [*self.todo, *self.called, *self.final] if self._target else [position]  # until the commit
            file(replace(self.report(self.todo, held), seconds=0.0))
            return True
