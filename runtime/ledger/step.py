"""One step of a receiver's ledger: commands and reports in, effects out. Start reading the ledger here."""

from collections.abc import Sequence
from typing import NamedTuple

from restante.runtime.ledger import commands, replanning, reports
from restante.runtime.ledger.arrivals import Arrivals
from restante.runtime.ledger.batches import Report
from restante.runtime.ledger.capacity import Capacity
from restante.runtime.ledger.commands import Command
from restante.runtime.ledger.dispatch import Dispatcher
from restante.runtime.ledger.effects import Effects
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import Kind


class Inputs(NamedTuple):
    now: float
    arrivals: Arrivals
    commands: Sequence[Command] = ()
    reports: Sequence[Report] = ()
    newest_id: int = 0  # of a frame or a command in the local pool
    has_more_commands: bool = False
    may_dispatch: bool = True  # false during a stop, and when an operator's process stands in for the actor


class Rules:
    """Steps a ledger that has just been loaded. What this keeps beside the ledger only saves time."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._capacity = Capacity(ledger)
        self._dispatcher = Dispatcher(ledger, self._capacity)
        self._has_replanned = False

    def step(self, inputs: Inputs) -> Effects:
        """Changes the ledger in memory. If the effects are not committed, the ledger has to be loaded again."""
        ledger, summary = self._ledger, self._ledger.summary
        ledger.now, ledger.arrivals, summary.seen_id = inputs.now, inputs.arrivals, inputs.newest_id
        was_halted, had_outage, resumes = bool(summary.halt), bool(summary.outage), summary.resumes

        if not self._has_replanned:
            replanning.replan(ledger)
            self._has_replanned = True
        for command in inputs.commands:
            commands.obey(ledger, command)
        for report in inputs.reports:
            self._capacity.observe(report)
            reports.conclude(ledger, report)
        again = not inputs.may_dispatch or self._dispatcher.run(inputs.arrivals) or inputs.has_more_commands
        summary.busy |= again

        effects = ledger.take_effects()
        # A head that is only stuck may have given way to its object's next message at once. That is no failure.
        effects.failures = [
            each
            for each in effects.failures
            if each.note.kind not in (Kind.CYCLE, Kind.MISSING_PARENT) or ledger.failed.get(each.message_id)
        ]
        effects.again, effects.wake_at = again, self._dispatcher.next_timer()
        effects.workers_to_wake = {batch.worker_index for batch in effects.opened_batches.values()}
        if (was_halted and not summary.halt) or resumes != summary.resumes:
            effects.workers_to_wake.update(range(ledger.plan.workers))
        effects.new_halt = "" if was_halted else summary.halt
        effects.new_outage = "" if had_outage else summary.outage
        effects.has_outage_ended = had_outage and not summary.outage
        return effects
