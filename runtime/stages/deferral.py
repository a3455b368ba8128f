"""The deferral actor's work: the one writer of a receiver's ledger.

Each step takes in commands and reports, hands out batches, and commits all of that at once.
"""

import math
import secrets
from typing import TYPE_CHECKING

from restante.runtime.faults.logs import log
from restante.runtime.ledger import commands, outcomes, replanning
from restante.runtime.ledger.batches import Report
from restante.runtime.ledger.dispatch import Dispatcher
from restante.runtime.ledger.lifecycle import title
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.pool import FORMATION, Worker
from restante.runtime.stages.arrivals import PoolArrivals
from restante.runtime.stages.base import STORE_PAUSE, Stage, StepResult
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node
from restante.runtime.store.journal import Journal
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import ADMITTED, ARRIVALS, COMMANDS, META, REPORTS
from restante.runtime.store.shedding import Shedding
from restante.topology.errors import TopologyError

if TYPE_CHECKING:
    from restante.runtime.telemetry.waits import Waits

_IDLE_CHECKPOINT = 2.0  # seconds of quiet after which a sizeable journal is written out, and its memory freed
_SIZEABLE = 0.1


class Deferral(Stage):
    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        super().__init__(context, worker, heartbeat)
        self._receiver = worker.owner
        self._plan = context.layout.plan(context.app.receivers[worker.owner])
        self._loaded: tuple[Journal, Dispatcher, Shedding] | None = None
        self._last_change = 0.0
        self._owes_slice = self._gave_way = False
        self._waits: Waits | None = None

    def step(self, *, dispatch: bool = True) -> StepResult:
        # Memory runs ahead of the disk during a step. Unless the step ends well, the next one loads the ledger again.
        loaded, self._loaded = self._loaded, None
        pool, now = self.context.pool(self._receiver), self.context.clock()
        if loaded and self._owes_slice:  # only now, when the workers have heard of their batches and are busy
            self._checkpoint(loaded[0])
        with pool.read(buffers=True) as txn:
            is_new = loaded is None
            journal, dispatcher, shedding = loaded = loaded or self._load(txn)
            journal.txn, journal.ledger.now = txn, now
            ledger, before = journal.ledger, (journal.ledger.summary.halt, journal.ledger.summary.outage)
            resumes, self._last_change = ledger.summary.resumes, min(self._last_change, now)
            ledger.coming = arrivals = PoolArrivals(self.context, self._receiver, txn)
            if is_new:
                replanning.replan(ledger)
            orders = COMMANDS.first(txn, "", 64)
            for order in orders:
                commands.obey(ledger, order.value)
            for report in self._reports(list(ledger.batches)):
                dispatcher.observe(report)
                outcomes.conclude(ledger, report)
            again = not dispatch or dispatcher.run(arrivals) or len(orders) == 64
            ledger.summary.busy |= again
            ledger.summary.seen_place = META.get(txn, "place", 0)
            wake_at = dispatcher.next_timer()
            shedding.review(txn)
            if self._waits:
                self._waits.review()
        tell = [ledger.batches[batch].worker_index for batch in ledger.changed_batches if batch in ledger.batches]
        if (before[0] and not ledger.summary.halt) or resumes != ledger.summary.resumes:
            tell += range(self._plan.workers)
        told = set(map(self.context.layout.processing(self._receiver).worker_for, tell))
        if ledger.follow_ups and self._receiver in self.context.app.sources:
            told.add(Worker(FORMATION, self._receiver, 0))
        record = journal.changes()
        if record is not None or orders or shedding.rewritten:
            with pool.write() as txn:
                for stream, entries in arrivals.taken.items():
                    ARRIVALS.remove(txn, stream, entries)
                    ADMITTED.append(txn, stream, [entry._replace(messages=1) for entry in entries])
                journal.commit(txn, record or b"")
                shedding.commit(txn)
                if orders:
                    COMMANDS.remove(txn, "", orders)
                if self._waits:
                    self._waits.commit(txn)
            self._last_change = now
        fullness, is_idle = journal.fullness(), now >= self._last_change + _IDLE_CHECKPOINT
        self._owes_slice = journal.is_checkpointing or fullness >= 1 or (fullness > _SIZEABLE and is_idle)
        if review_at := shedding.next_review():
            wake_at = min(wake_at or math.inf, review_at)
        if fullness > _SIZEABLE:
            wake_at = min(wake_at or math.inf, self._last_change + _IDLE_CHECKPOINT)
        self._loaded = loaded
        self._announce(journal, *before)
        self.complain(arrivals.damage)
        if arrivals.damage:
            wake_at = min(wake_at or math.inf, now + STORE_PAUSE)
        return StepResult(again or self._owes_slice, told, wake_at)

    def finish(self) -> None:
        self.step(dispatch=False)

    def _checkpoint(self, journal: Journal) -> None:
        """Gives way to an urgent frame, but not twice in a row."""
        may_give_way, self._gave_way = self._plan.has_priorities and not self._gave_way, False
        urgency = self._plan.urgency
        urgent = {name for name, plan in self._plan.classes.items() if plan.priority == urgency}
        while True:
            with self.context.pool(self._receiver).write() as txn:
                if may_give_way and any(name in urgent for _, name in ARRIVALS.totals(txn)):
                    self._gave_way = True
                    return
                journal.checkpoint(txn)
            if not journal.is_behind:
                return

    def _load(self, txn: Txn) -> tuple[Journal, Dispatcher, Shedding]:
        journal = Journal(txn, self._plan)
        summary = journal.ledger.summary
        summary.pool_id = summary.pool_id or self._first_pool_id()
        # A ledger that was restored from a backup must not use an id again, and take an old receipt for its own.
        summary.last_id += secrets.randbits(32)
        journal.ledger.observer = self.context.observers.get(self._receiver)
        if self.context.recorder and self.context.recorder.is_tracing:
            journal.ledger.observer = self._waits = self.context.recorder.waits(self._receiver, journal.ledger, txn)
        return journal, Dispatcher(journal.ledger), Shedding(journal.ledger)

    def _first_pool_id(self) -> int:
        """The node's store gives it, so that a backup from before the first step finds the same receipts."""
        epoch = node.claim(self.context.node, self.context.app)
        with self.context.node.read() as txn:
            return int(node.META.get(txn, ("pool id", self._receiver), epoch))

    def _reports(self, batches: list[int]) -> list[Report]:
        if not batches:
            return []
        with self.context.report_store(self._receiver).read() as txn:
            return [Report.read(record) for batch in batches if (record := REPORTS.get(txn, batch))]

    def _announce(self, journal: Journal, halt: str, outage: str) -> None:
        ledger, summary = journal.ledger, journal.ledger.summary
        for object_id, _, note in ledger.failures:
            trace = f"\n{note['traceback'].rstrip()}" if "traceback" in note else ""
            log.error("%s failed at %r: %s%s", title(object_id), self._receiver, note.get("error"), trace)
        ledger.failures.clear()
        if summary.halt and not halt:
            log.error("Receiver %r is halted. %s %s", self._receiver, summary.halt, commands.HALT_ADVICE)
        if summary.outage and not outage:
            log.warning("Receiver %r pauses, and will probe its target: %s", self._receiver, summary.outage)
        elif outage and not summary.outage:
            log.info("Receiver %r has its target back.", self._receiver)


def check_scopes(context: NodeContext, receiver: str) -> None:
    """Under another scope an object would be a second one, with no order between the two."""
    with context.pool(receiver).read() as txn:
        summary = local_pool.read_summary(txn)
    for name in replanning.rescoped(context.layout.plan(context.app.receivers[receiver]), summary):
        raise TopologyError(
            f"{name} has gained or lost scope='source', and receiver {receiver!r} knows its objects the other way. "
            "Put it back; or let the backlog drain, give the class a new name=, and resend it."
        )


def name_pool(context: NodeContext, receiver: str) -> None:
    """Stores the receiver's name in its pool, so that a backlog still shows after the receiver is removed."""
    with context.pool(receiver).write() as txn:
        META.put(txn, "receiver", receiver)
        # With a new place, what the ledger said of itself under the last topology no longer counts.
        META.put(txn, "started at", local_pool.next_place(txn))
