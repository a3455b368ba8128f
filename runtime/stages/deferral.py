"""The deferral actor's work: the one writer of a receiver's ledger.

This is the shell around `ledger/step.py`. It reads the commands and the workers' reports, lets the rules take a step,
commits all of its effects in one transaction, and only then wakes the workers that have new batches.
"""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from restante.runtime.faults.logs import log
from restante.runtime.faults.text import error_line
from restante.runtime.ledger import commands, replanning
from restante.runtime.ledger.batches import Report, read_report
from restante.runtime.ledger.commands import read_commands
from restante.runtime.ledger.effects import Effects
from restante.runtime.ledger.step import Inputs, Rules
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.pool import FORMATION, Worker
from restante.runtime.stages.arrivals import PoolArrivals
from restante.runtime.stages.base import STORE_PAUSE, Stage, StepResult
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import commit_order, local_pool, node, pool_cleaning
from restante.runtime.store.journal import Journal
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import ADMITTED, ARRIVALS, COMMANDS, META, REPORTS
from restante.runtime.store.pool_cleaning import PoolCleaning
from restante.runtime.store.records import Entry
from restante.runtime.store.shedding import Shedding
from restante.topology.errors import StoreError, TopologyError

if TYPE_CHECKING:
    from restante.runtime.telemetry.waits import Waits

_IDLE_CHECKPOINT = 2.0  # seconds of quiet after which a sizeable journal is written out, and its memory freed
_SIZEABLE = 0.1  # of a journal's fullness
_COMMANDS_A_STEP = 64


class _Loaded(NamedTuple):
    journal: Journal
    rules: Rules
    shedding: Shedding
    cleanings: dict[int, PoolCleaning]  # the one that is under way, by its request


class Deferral(Stage):
    def __init__(self, context: NodeContext, worker: Worker, heartbeat: Heartbeat) -> None:
        super().__init__(context, worker, heartbeat)
        self._receiver = worker.owner
        self._plan = context.layout.plan(context.app.receivers[worker.owner])
        self._loaded: _Loaded | None = None
        self._last_change = 0.0
        self._owes_slice = self._gave_way = False  # of a checkpoint
        self._waits: Waits | None = None

    def step(self, *, dispatch: bool = True) -> StepResult:
        # Memory runs ahead of the disk during a step. Unless the step ends well, the next one loads the ledger again.
        loaded, self._loaded = self._loaded, None
        pool, now = self.context.pool(self._receiver), self.context.clock()
        if loaded and self._owes_slice:  # only now, when the workers have heard of their batches and are busy
            self._checkpoint(loaded.journal)
        with pool.read(buffers=True) as txn:
            loaded = loaded or self._load(txn)
            loaded.journal.txn = txn
            arrivals = PoolArrivals(self.context, self._receiver, txn)
            orders, cleaning = COMMANDS.first(txn, "", _COMMANDS_A_STEP), pool_cleaning.progress(txn)
            inputs = Inputs(
                now=now,
                arrivals=arrivals,
                commands=read_commands([order.value for order in orders]),
                reports=self._reports(list(loaded.journal.ledger.batches)),
                newest_id=local_pool.newest_id(txn),
                has_more_commands=len(orders) == _COMMANDS_A_STEP,
                may_dispatch=dispatch,
            )
            effects = loaded.rules.step(inputs)
            loaded.shedding.review(txn, effects.thinned_frames)
            if self._waits:
                self._waits.review(effects.failures)
        has_committed = self._commit(loaded, effects, arrivals, orders)
        self._last_change = now if has_committed else min(self._last_change, now)  # the clock may have been set back
        self._loaded = loaded

        self._log(effects)
        self.show_problem(arrivals.damage)
        is_cleaning = cleaning.is_wanted and dispatch and self._clean(loaded, cleaning.asked)
        fullness, idle_at = loaded.journal.fullness(), self._last_change + _IDLE_CHECKPOINT
        self._owes_slice = loaded.journal.is_checkpointing or fullness >= 1 or (fullness > _SIZEABLE and now >= idle_at)
        times = [
            effects.wake_at,
            loaded.shedding.next_review(),
            idle_at if fullness > _SIZEABLE else None,
            now + STORE_PAUSE if arrivals.damage else None,
        ]
        return StepResult(
            effects.again or self._owes_slice or is_cleaning,
            self._woken(effects),
            min(filter(None, times), default=None),
        )

    def _commit(self, loaded: _Loaded, effects: Effects, arrivals: PoolArrivals, orders: Sequence[Entry]) -> bool:
        """Returns whether there was anything to commit."""
        record = loaded.journal.record_of(effects)
        if record is None and not orders and not loaded.shedding.rewritten:
            return False
        with self.context.pool(self._receiver).write() as txn:
            for stream, entries in arrivals.taken.items():
                ARRIVALS.remove(txn, stream, entries)
                ADMITTED.append(txn, stream, [entry._replace(messages=1) for entry in entries])
            loaded.journal.commit(txn, effects, record or b"")
            loaded.shedding.commit(txn)
            if orders:
                COMMANDS.remove(txn, "", orders)
            if self._waits:
                self._waits.commit(txn)
        return True

    def _clean(self, loaded: _Loaded, request: int) -> bool:
        """Does one slice, and returns whether to step again. A failure is left to whoever has asked."""
        pool, self._loaded = self.context.pool(self._receiver), None
        try:
            if request not in loaded.cleanings:
                loaded.cleanings.clear()
                loaded.cleanings[request] = PoolCleaning(pool, loaded.journal, loaded.shedding)
            if not loaded.cleanings[request].advance():
                pool_cleaning.answer(pool, request)
            self._loaded = loaded
        except Exception as error:
            with suppress(StoreError):
                pool_cleaning.answer(pool, request, error_line(error))
                return True
            return False
        return True

    def _woken(self, effects: Effects) -> set[Worker]:
        workers = set(map(self.context.layout.processing(self._receiver).worker_for, effects.workers_to_wake))
        if effects.follow_ups and self._receiver in self.context.app.sources:
            workers.add(Worker(FORMATION, self._receiver, 0))
        for source in {page.source for page in effects.requests}:
            pool = self.context.layout.receiving if source in self.context.app.sources else self.context.layout.link
            workers.add(pool.worker_for(self._receiver))
        return workers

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

    def _load(self, txn: Txn) -> _Loaded:
        journal = Journal(txn, self._plan)
        summary = journal.ledger.summary
        summary.pool_id = summary.pool_id or self._first_pool_id()
        # A ledger that was restored from a backup must not use an id again, and take an old receipt for its own.
        summary.last_id += secrets.randbits(32)
        journal.ledger.observer = self.context.observers.get(self._receiver)
        if self.context.recorder and self.context.recorder.is_tracing:
            from restante.runtime.telemetry import waits  # it imports OpenTelemetry

            journal.ledger.observer = self._waits = waits.Waits(
                self.context.recorder, self._receiver, journal.ledger, txn
            )
        return _Loaded(journal, Rules(journal.ledger), Shedding(journal.ledger), {})

    def _first_pool_id(self) -> int:
        """The node's store gives it, so that a backup from before the first step finds the same receipts."""
        epoch = node.claim(self.context.node, self.context.app)
        with self.context.node.read() as txn:
            return int(node.META.get(txn, ("pool id", self._receiver), epoch))

    def _reports(self, batches: list[int]) -> list[Report]:
        if not batches:
            return []
        with self.context.report_store(self._receiver).read() as txn:
            reports = [read_report(record) for batch in batches if (record := REPORTS.get(txn, batch))]
        if not any(report.follow_ups and commit_order.matters_to(report) for report in reports):
            return reports
        with self.context.node.read() as txn:
            return commit_order.ready(txn, self._receiver, reports, batches)

    def _log(self, effects: Effects) -> None:
        for failure in effects.failures:
            trace = f"\n{failure.note.traceback.rstrip()}" if failure.note.traceback else ""
            log.error("%s failed at %r: %s%s", failure.object_id.title, self._receiver, failure.note.error, trace)
        if effects.new_halt:
            log.error("Receiver %r is halted. %s %s", self._receiver, effects.new_halt, commands.HALT_ADVICE)
        if effects.new_outage:
            log.warning("Receiver %r pauses, and will probe its target: %s", self._receiver, effects.new_outage)
        if effects.has_outage_ended:
            log.info("Receiver %r has its target back.", self._receiver)


def check_scopes(context: NodeContext, receiver: str) -> None:
    """Under another scope an object would be a second one, with no order between the two.

    Nor is there one between versions of two scales.
    """
    with context.pool(receiver).read() as txn:
        summary = local_pool.read_summary(txn)
    plan = context.layout.plan(context.app.receivers[receiver])
    for name in replanning.rescaled(plan, summary):
        raise TopologyError(
            f"version= of {name} is {plan.classes[name].scale}, and receiver {receiver!r} knows its objects by "
            f"{summary.scales[name]}. Put it back; or let the backlog drain, give the class a new name=, and resend it."
        )
    for name in replanning.unversioned(plan, summary):
        raise TopologyError(
            f"{name} has gained version=, and receiver {receiver!r} has begun on messages without it. "
            "Take it out, drain, retry or discard those that have failed, and then add it again."
        )
    for name in replanning.rescoped(plan, summary):
        raise TopologyError(
            f"{name} has gained or lost scope='source', and receiver {receiver!r} knows its objects the other way. "
            "Put it back; or let the backlog drain, give the class a new name=, and resend it."
        )


def name_pool(context: NodeContext, receiver: str) -> None:
    """Stores the receiver's name in its pool, so that a backlog still shows after the receiver is removed."""
    with context.node.read() as txn:
        restored = node.META.get(txn, node.RESTORED)
    with context.pool(receiver).write() as txn:
        META.put(txn, "receiver", receiver)
        META.put(txn, node.RESTORED, restored)  # for its workers, which do not open the node's store
        # With a new id, what the ledger said of itself under the last topology no longer counts.
        META.put(txn, "started at", local_pool.next_id(txn))
