"""What has become of each message of a batch so far, and the reports and wills that say so."""

import time
from collections.abc import Iterable

from restante.runtime.faults.calling import faults, leaves
from restante.runtime.faults.logs import log
from restante.runtime.faults.text import error_line, error_trace
from restante.runtime.ledger import batches
from restante.runtime.ledger.batches import Report, Trouble
from restante.runtime.ledger.lifecycle import title
from restante.runtime.stages.processing.job import Job, Span
from restante.topology.errors import DamagedRecord, InvalidMessage, Reject
from restante.topology.policies import Delivery, Policy, Retry

RETURNED, MAYBE, RUNNING, DROPPED = map(Trouble, (batches.RETURNED, batches.MAYBE, batches.RUNNING, batches.DROPPED))


class BatchProgress:
    def __init__(self, job: Job, policy: Policy) -> None:
        self.job = job
        self.batch = job.batch
        self.place = job.place
        self.policy = policy
        self.lossy = bool(policy.delivery and policy.delivery.may_lose)
        self.acknowledges_each = policy.delivery is Delivery.AT_MOST_ONCE
        self.todo = job.runnable
        self.started = 0  # of `todo`, in this transaction
        self.troubles: dict[int, Trouble] = {}  # by position
        # These stand even if a transaction is undone.
        self.final = {at: why if isinstance(why, Trouble) else self.error(why, at) for at, why in job.unfit.items()}
        self.called: set[int] = set()  # in transactions that were undone
        self.began = time.perf_counter()
        self.pause: BaseException | None = None  # what said that the target is away

    def error(self, error: BaseException, at: int) -> Trouble:
        self.place.context.on_error(error)
        hopeless = isinstance(error, Reject | InvalidMessage | DamagedRecord)
        retry = None if hopeless else self._retry_for(error)
        line, kind = error_line(error), type((faults(error) or leaves(error))[0]).__name__
        if retry and retry.attempts > 1:
            log.warning("%s raised at %r: %s", title(self.batch.object_ids[at]), self.place.receiver.name, line)
        self.job.trace_failure(at, kind)
        trace = error_trace(error) if error.__traceback__ and not isinstance(error, DamagedRecord) else ""
        return Trouble(batches.ERROR, line, kind, trace, retry and (retry.attempts, retry.pauses))

    def _retry_for(self, error: BaseException) -> Retry | None:
        """A group is retried as often as all its members may be, or else as a `Retry` for groups says."""
        retries = [self.policy.retry_for(member) for member in faults(error)]
        if retries and all(retries):
            return min(filter(None, retries), key=lambda retry: retry.attempts)
        return self.policy.retry_for(error)

    def report(self, ran: Span, open_calls: Iterable[int] = (), verdict: Trouble = RUNNING) -> Report:
        """Those that ran with no trouble count as applied, except `open_calls`, which get the verdict."""
        message_ids, job = self.batch.message_ids, self.job
        troubles = {**self.final, **self.troubles, **dict.fromkeys(open_calls, verdict)}
        if len(ran) < len(message_ids):
            skipped = set(range(len(message_ids))).difference(ran)
            troubles = {**{at: MAYBE if at in self.called else RETURNED for at in skipped}, **troubles}
        return Report(
            self.batch.id,
            {message_ids[at]: trouble for at, trouble in troubles.items()},
            time.perf_counter() - self.began if ran else 0.0,
            memos={message_ids[at]: memo for at, memo in list(job.memos.items()) if at not in troubles},
            follow_ups={message_ids[at]: drafts for at, drafts in list(job.follow_ups.items()) if at not in troubles},
        )

    def first_crash_report(self) -> Report:
        """For a batch that is about to start, and is acknowledged as a whole."""
        return Report(self.batch.id, dict.fromkeys(self.batch.message_ids, DROPPED if self.lossy else MAYBE))

    def measure(self, report: Report) -> None:
        if (recorder := self.place.context.recorder) and report.is_final:
            message_ids = self.batch.message_ids
            applied = [at for at in self.todo[:: len(self.todo) // 16 + 1] if message_ids[at] not in report.troubles]
            recorder.applied(
                self.place.receiver.name,
                self.batch.name,
                len(message_ids) - len(report.troubles),
                map(self.job.number, applied),
            )
