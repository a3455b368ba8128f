"""Runs one batch under its delivery promise, in such a way that a handler cannot tell that there is a batch.

Every call has a savepoint, so one that raises leaves no writes and its neighbours are not called again. A call for
many messages that raises is halved until the culprit is alone. Only a culprit uses an attempt.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from restante.runtime.logs import log
from restante.runtime.rules import batches
from restante.runtime.rules.batches import Batch, Report, Trouble
from restante.runtime.rules.lifecycle import title
from restante.runtime.slot import Slot
from restante.runtime.stages.base import Site
from restante.runtime.stages.receipts import Receipts
from restante.runtime.target import Fault, Target
from restante.runtime.text import error_line, error_trace
from restante.topology.endpoints import Receiver
from restante.topology.errors import DamagedRecord, InvalidMessage, Reject, Unavailable
from restante.topology.policies import Delivery, Policy

LONGEST_BATCH = 0.25  # seconds; then the rest goes back, so that more urgent messages and a stop get their turn
_RETURNED, _MAYBE, _RUNNING, _DROPPED = map(
    Trouble, (batches.RETURNED, batches.MAYBE, batches.RUNNING, batches.DROPPED)
)
Span = Sequence[int]  # positions in the batch


@dataclass
class Workplace:
    site: Site
    receiver: Receiver
    target: Target | None
    slot: Slot
    waiting: Callable[[], AbstractContextManager[Any]]
    leave_will: Callable[[Report], None]
    paused_until: float = 0.0


class Job(Protocol):
    """What to do for the messages of a batch."""

    runnable: list[int]  # positions, in the order of their calls
    unreadable: dict[int, Exception]
    in_bulk: bool  # one call takes many messages
    divisible: bool

    def call(self, span: Span, repeated: bool) -> dict[int, Trouble] | None:
        """Applies messages, except those that it returns by position."""

    def explain(self, error: BaseException, position: int) -> Trouble | None:
        """What a lone message has to wait for, if that is what its error means."""


class InDoubt(Exception):
    """A commit got no answer. Only the receipt can say whether it happened."""


class _Undone(Exception):
    """The whole transaction is gone. The cause is the error that did it, and `span` the call that it came from."""

    def __init__(self, span: Span) -> None:
        self.span = span


class Run:
    def __init__(self, place: Workplace, batch: Batch, job: Job, policy: Policy, receipts: Receipts | None) -> None:
        self._place = place
        self._target = place.target
        self._batch = batch
        self._job = job
        self._policy = policy
        self._lossy = bool(policy.delivery and policy.delivery.may_lose)
        self._receipts = receipts
        self._lock = threading.Lock()
        self._todo = job.runnable
        self._final = {at: self._error(error, at) for at, error in job.unreadable.items()}  # whatever is undone
        self._troubles: dict[int, Trouble] = {}
        self._started = 0  # of `_todo`, in this transaction
        self._called: set[int] = set()  # in transactions that were undone
        self._began = time.perf_counter()
        self.position: int | None = None  # of the single call in flight
        self.pause: BaseException | None = None

    def execute(self) -> Report:
        while True:
            try:
                return self._transaction()
            except _Undone as undone:
                if report := self._after_undoing(undone.span, undone.__cause__ or undone):
                    return report
            finally:
                with self._lock:
                    self.position = None

    def _transaction(self) -> Report:
        target = self._target
        self._troubles, self._started = {}, 0
        if target and self._todo:
            self._guarded((), target.begin, self._place.waiting)
            if self._receipts:
                self._guarded((), self._receipts.lock)
            self._began = time.perf_counter()
        if not self._receipts and self._policy.delivery is not Delivery.AT_MOST_ONCE:
            self._place.leave_will(
                Report(self._batch.id, dict.fromkeys(self._batch.mids, _DROPPED if self._lossy else _MAYBE))
            )
        self._call_all()
        self._place.slot.beat()
        with self._lock:
            self.position = None
        report = self._report(self._todo[: self._started])
        if not target or len(report.troubles) == len(self._batch.mids):
            return report
        if self._receipts:
            report = self._guarded((), self._receipts.write, report)
        try:
            with self._place.waiting():
                target.commit()
        except Exception as error:
            if self._receipts and target.fault(error) is Fault.OUTAGE:
                raise InDoubt from error
            raise _Undone(self._todo[: self._started]) from error
        return report._replace(seconds=time.perf_counter() - self._began)

    def _guarded(self, span: Span, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            if self._target and self._target.fault(error) is not Fault.OTHER:
                raise _Undone(span) from error
            raise

    def _call_all(self) -> None:
        if self._job.in_bulk:
            self._started = len(self._todo)
            if self._todo:
                self._call(self._todo, repeated=bool(self._called))
            return
        deadline, lock, ordered = self._began + LONGEST_BATCH, self._lock, self._batch.ordered
        while not (self.pause or (ordered and self._troubles)):
            with lock:
                if self._started == len(self._todo):
                    return
                self.position = at = self._todo[self._started]
                self._started += 1
            self._call((at,), at in self._called)
            if time.perf_counter() > deadline:
                return

    def _call(self, span: Span, repeated: bool) -> None:
        target, mids = self._target, self._batch.mids
        if self._policy.delivery is Delivery.AT_MOST_ONCE:
            will = self._report(self._todo[: self._started])
            self._place.leave_will(will._replace(troubles={**will.troubles, **{mids[at]: _DROPPED for at in span}}))
        own = (mids[span[0]],) if len(span) == 1 else [mids[at] for at in span]
        self._place.slot.enter(self._batch.id, min(own), max(own), self._policy.timeout)
        try:
            if target:
                target.savepoint()
            troubles = self._job.call(span, repeated)
            if target:
                target.release()
        except (Exception, SystemExit) as error:
            self._place.slot.beat()
            if target:
                if target.fault(error) in (Fault.OUTAGE, Fault.CONFLICT) or not target.is_intact():
                    raise _Undone(span) from error
                self._guarded(span, target.undo)
            self._after_raising(span, error)
        else:
            if troubles:
                self._troubles.update(troubles)

    def _after_raising(self, span: Span, error: BaseException) -> None:
        if isinstance(error, Unavailable):
            self.pause = error
            self._troubles.update(dict.fromkeys(span, _MAYBE))
        elif len(span) == 1 or not self._job.divisible:
            self._troubles.update(
                {at: self._guarded(span, self._job.explain, error, at) or self._error(error, at) for at in span}
            )
        else:
            for half in (span[: len(span) // 2], span[len(span) // 2 :]):
                out_of_time = self._troubles and time.perf_counter() > self._began + LONGEST_BATCH
                if self.pause or out_of_time or (self._batch.ordered and self._troubles):
                    self._troubles.update(dict.fromkeys(half, _MAYBE))
                else:
                    self._call(half, repeated=True)

    def _after_undoing(self, span: Span, error: BaseException) -> Report | None:
        """Narrows what the next transaction tries, or gives the report if there is to be none."""
        assert self._target
        fault, started = self._target.fault(error), self._todo[: self._started]
        self._target.rollback()
        self._called.update(started)
        if fault is Fault.OUTAGE or (not span and fault is not Fault.CONFLICT):
            self.pause = error
        if self._lossy and not self._job.divisible:
            self._final.update({at: self._error(error, at) for at in started})  # they may not be called again
        elif self.pause or fault is Fault.CONFLICT:
            pass
        elif len(span) == 1 or self._batch.kind == batches.TOGETHER:
            self._final.update({at: self._error(error, at) for at in span})
        else:
            with self._lock:
                self._todo = list(span[: len(span) // 2])
            return None
        self._troubles = {}
        return self._report(())

    def _error(self, error: BaseException, at: int) -> Trouble:
        self._place.site.on_error(error)
        hopeless = isinstance(error, Reject | InvalidMessage | DamagedRecord)
        retry = None if hopeless else self._policy.retry_for(error)
        line = error_line(error)
        if retry and retry.attempts > 1:
            log.warning("%s raised at %r: %s", title(self._batch.objs[at]), self._place.receiver.name, line)
        trace = error_trace(error) if error.__traceback__ and not hopeless else ""
        return Trouble(batches.ERROR, line, type(error).__name__, trace, retry and (retry.attempts, retry.pauses))

    def _report(self, ran: Span) -> Report:
        mids = self._batch.mids
        troubles = {**self._final, **self._troubles}
        if len(ran) < len(mids):
            skipped = set(range(len(mids))).difference(ran)
            troubles = {**{at: _MAYBE if at in self._called else _RETURNED for at in skipped}, **troubles}
        by_id = {mids[at]: trouble for at, trouble in troubles.items()}
        return Report(self._batch.id, by_id, time.perf_counter() - self._began if ran else 0.0)

    def give_up(self, position: int | None, file: Callable[[Report], None]) -> bool:
        """From another thread: if the call at `position` is still in flight, reports all that need not wait for it."""
        with self._lock:
            mids = self._batch.mids
            if position is None or position != self.position or len(mids) == 1:
                return False
            self.position = None  # once is enough
            self._todo = self._todo[: self._started]
            report = self._report(self._todo)
            held = [*self._todo, *self._called, *self._final] if self._target else [position]  # until the commit
            file(Report(report.batch, {**report.troubles, **{mids[at]: _RUNNING for at in held}}))
            return True
