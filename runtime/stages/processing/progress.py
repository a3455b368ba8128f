"""What has become of each message of a batch so far, and the reports that say so."""

import time
from collections.abc import Iterable

from restante.runtime.faults.calling import faults, leaves
from restante.runtime.faults.logs import log
from restante.runtime.faults.text import error_line, error_trace
from restante.runtime.ledger.batches import Report
from restante.runtime.ledger.outcomes import (
    LOST_IN_CALL,
    MAY_HAVE_RUN,
    NOT_STARTED,
    STILL_RUNNING,
    Outcome,
    Raised,
    Relinked,
    RetryBudget,
)
from restante.runtime.stages.processing.job import Job, Span
from restante.topology.errors import DamagedRecord, InvalidMessage, Reject
from restante.topology.policies import Delivery, Policy, Retry


def budget_of(retry: Retry | None) -> RetryBudget | None:
    return RetryBudget(retry.attempts, retry.pauses) if retry else None


class BatchProgress:
    def __init__(self, job: Job, policy: Policy) -> None:
        self.job = job
        self.batch = job.batch
        self.worker_context = job.worker_context
        self.context = job.context
        self.policy = policy
        self.lossy = bool(policy.delivery and policy.delivery.may_lose)
        self.acknowledges_each = policy.delivery is Delivery.AT_MOST_ONCE
        self.todo = job.runnable
        self.started = 0  # of `todo`, in this transaction
        self.outcomes: dict[int, Outcome] = {}  # by position
        # These stand even if a transaction is undone.
        self.final: dict[int, Outcome] = {
            at: why if isinstance(why, Relinked) else self.error(why, at) for at, why in job.unfit.items()
        }
        self.called: set[int] = set()  # in transactions that were undone
        self.began = time.perf_counter()
        self.pause: BaseException | None = None  # what said that the target is away

    def error(self, error: BaseException, at: int) -> Outcome:
        self.context.on_error(error)
        hopeless = isinstance(error, Reject | InvalidMessage | DamagedRecord)
        retry = None if hopeless else self._retry_for(error)
        line, kind = self.job.concealed(error_line(error), at), type((faults(error) or leaves(error))[0]).__name__
        if retry and retry.attempts > 1:
            log.warning("%s raised at %r: %s", self.batch.object_ids[at].title, self.worker_context.receiver.name, line)
        self.job.trace_failure(at, kind)
        trace = error_trace(error) if error.__traceback__ and not isinstance(error, DamagedRecord) else ""
        return Raised(line, kind, self.job.concealed(trace, at), budget_of(retry))

    def _retry_for(self, error: BaseException) -> Retry | None:
        """A group is retried as often as all its members may be, or else as a `Retry` for groups says."""
        retries = [self.policy.retry_for(member) for member in faults(error)]
        if retries and all(retries):
            return min(filter(None, retries), key=lambda retry: retry.attempts)
        return self.policy.retry_for(error)

    def report(self, ran: Span, open_calls: Iterable[int] = (), verdict: Outcome = STILL_RUNNING) -> Report:
        """Those that ran and have no outcome count as applied, except `open_calls`, which get the verdict."""
        message_ids, job = self.batch.message_ids, self.job
        outcomes = {**self.final, **self.outcomes, **dict.fromkeys(open_calls, verdict)}
        if len(ran) < len(message_ids):
            skipped = set(range(len(message_ids))).difference(ran)
            outcomes = {**{at: MAY_HAVE_RUN if at in self.called else NOT_STARTED for at in skipped}, **outcomes}
        return Report(
            self.batch.id,
            {message_ids[at]: outcome for at, outcome in outcomes.items()},
            time.perf_counter() - self.began if ran else 0.0,
            memos={message_ids[at]: memo for at, memo in list(job.memos.items()) if at not in outcomes},
            follow_ups={message_ids[at]: drafts for at, drafts in list(job.follow_ups.items()) if at not in outcomes},
        )

    def first_crash_report(self) -> Report:
        """What stands if the worker dies during a batch that is acknowledged as a whole."""
        return Report(
            self.batch.id, dict.fromkeys(self.batch.message_ids, LOST_IN_CALL if self.lossy else MAY_HAVE_RUN)
        )

    def measure(self, report: Report) -> None:
        if (recorder := self.context.recorder) and report.is_final:
            message_ids = self.batch.message_ids
            applied = [at for at in self.todo[:: len(self.todo) // 16 + 1] if message_ids[at] not in report.outcomes]
            recorder.applied(
                self.worker_context.receiver.name,
                self.batch.name,
                len(message_ids) - len(report.outcomes),
                map(self.job.number, applied),
            )
