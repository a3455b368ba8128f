"""Which workers can take a batch now, and how large that should be."""

from restante.runtime.ledger.batches import ApplyBatch, LookupBatch, Report
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.outcomes import NotStarted
from restante.runtime.scheduling.pauses import Pause

_FIRST_BATCH = 16  # calls of a handler, before any has been timed
_FIRST_ROWS = 1024
_PACED_SECONDS = 0.02  # under a rate, a batch holds the calls of this long


class Capacity:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._sizes: dict[tuple[str, int], int] = {}  # by class and op
        self._awaited_batch = 0  # until it ends, no worker is free for a priority up to `_stalled_priority`
        self._stalled_priority = 0

    def observe(self, report: Report) -> None:
        """Sizes later batches by how long this one took."""
        batch = self._ledger.batches[report.batch_id]
        if not (isinstance(batch, ApplyBatch) and report.seconds and batch.name in self._ledger.plan.classes):
            return
        if ran := len(batch.message_ids) - sum(isinstance(each, NotStarted) for each in report.outcomes.values()):
            size = self.batch_size(batch.name, batch.op)
            budget = self._ledger.plan.classes[batch.name].batch_seconds
            fitting = int(ran * budget / report.seconds)
            # A small batch is mostly overhead, so it says nothing against a larger one unless it ran over time.
            if report.seconds > budget or fitting > size:
                self._sizes[batch.name, batch.op] = max(1, size // 4, min(fitting, 4 * size))

    def batch_size(self, name: str, op: int) -> int:
        whole = self._ledger.plan
        plan = whole.classes[name]
        size = self._sizes.get((name, op), _FIRST_ROWS if plan.is_table else _FIRST_BATCH)
        if plan.calls(op).is_concurrent:
            size = max(1, min(whole.calls_at_once) // 2)
        if whole.rate and not plan.calls(op).in_bulk:
            size = min(size, max(1, int(whole.rate * _PACED_SECONDS)))
        return min(plan.largest_batch, size)

    def free_workers(self, priority: int = 0) -> list[int]:
        """The indexes of those that can take a batch of this priority."""
        ledger = self._ledger
        plan, summary = ledger.plan, ledger.summary
        if summary.halt or ledger.now < self.held_until():
            return []
        if self._awaited_batch in ledger.batches and priority <= self._stalled_priority:
            return []
        if summary.outage_since:
            return [] if ledger.batches else [0]  # one probe at a time
        # A lone worker has a second batch in hand, so that it never waits, and gets more of what is more urgent than
        # those two. Among several workers no batch may queue behind a slow call, and under a rate what had queued would
        # leave in a burst.
        in_hand, counted_from = (2, priority) if plan.workers == 1 and not plan.rate else (1, 0)
        loads = [0] * plan.workers
        for batch in ledger.batches.values():
            if batch.priority >= counted_from:
                loads[batch.worker_index % plan.workers] += len(batch.object_ids) if plan.is_concurrent else 1
        free = [index for index, load in enumerate(loads) if load < in_hand * (plan.calls_at_once[index] or 1)]
        return free[:1] if plan.rate else free

    def stall(self, priority: int) -> None:
        """For a turn that found nothing to run, perhaps because all of it waits for what a lone worker has in hand.

        More turns would park the children of those too, and so on down the whole backlog. So they wait for that batch.
        """
        plan = self._ledger.plan
        if plan.workers == 1 and not plan.is_concurrent:
            in_hand = (batch.id for batch in self._ledger.batches.values() if not isinstance(batch, LookupBatch))
            self._awaited_batch, self._stalled_priority = min(in_hand, default=0), priority

    def held_until(self) -> float:
        """When an outage or the rate lets the next batch go, or 0."""
        summary, now = self._ledger.summary, self._ledger.now
        return max(summary.outage_pause.ends(now), summary.rate_pause.ends(now) if self._ledger.plan.rate else 0)

    def pace(self, calls: int) -> None:
        """Charges calls to the receiver's rate."""
        summary, now = self._ledger.summary, self._ledger.now
        if rate := self._ledger.plan.rate:
            # A timer that fires a little late does not lower the rate, and a longer pause is not made up for.
            last = summary.rate_pause
            start = last.until if last.holds(now) or 0 <= now - last.until < _PACED_SECONDS / 4 else now
            summary.rate_pause = Pause.of(start + calls / rate - now, now)
