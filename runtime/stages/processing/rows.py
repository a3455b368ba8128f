"""Applies the messages of a batch to tables, and finds the rows that stand in the way of one that is refused."""

import json
from functools import cached_property
from itertools import islice

from restante.runtime.faults.text import error_line
from restante.runtime.ledger.batches import ApplyBatch, CycleBatch, MessageBatch
from restante.runtime.ledger.outcomes import NOT_STARTED, CycleRefused, Outcome, ParentAbsent, Raised, RowInDoubt
from restante.runtime.ledger.records import Kind
from restante.runtime.messages.frames import PUT
from restante.runtime.ports.target import Change, Fault, Target
from restante.runtime.stages.processing import row_versions
from restante.runtime.stages.processing.job import Job, Span
from restante.runtime.stages.processing.progress import budget_of
from restante.runtime.stages.processing.referrers import (
    Obstacles,
    blocked_by,
    held_by_other_tables,
    mapped_referrers,
    object_of,
)
from restante.runtime.stages.processing.worker_context import WorkerContext
from restante.topology.errors import brief
from restante.topology.tables import TableMapping

_WATCHED = 32  # of the other members of a refused cycle, by each


class TableJob(Job):
    in_bulk = True

    def __init__(self, worker_context: WorkerContext, batch: MessageBatch) -> None:
        super().__init__(worker_context, batch, as_objects=False)
        assert worker_context.target
        self._target: Target = worker_context.target
        self._tables = worker_context.receiver.tables
        self.spares_savepoint = worker_context.target.has_dear_savepoints
        self._markers_in_doubt = (batch.in_doubt or ()) if isinstance(batch, ApplyBatch) else ()
        self.divisible = not isinstance(batch, CycleBatch)
        self.doing = f"write {self._tables[batch.name].table}"
        if isinstance(batch, CycleBatch) or self.context.codecs[batch.name].json_fields:
            self._spell_json()

    def _spell_json(self) -> None:
        """A table takes text for a JSON document, and has no bool of JSON's in SQLite."""
        for at in self.runnable:
            if (self.batch.ops[at] if isinstance(self.batch, CycleBatch) else self.batch.op) == PUT:
                for field in self.context.codecs[self.batch.object_ids[at].name].json_fields:
                    if isinstance(value := self.values[at][field], str | bool):
                        self.values[at][field] = json.dumps(value, ensure_ascii=False)

    def _mapping(self, at: int) -> TableMapping:
        return self._tables[self.batch.object_ids[at].name]

    def call(self, span: Span, repeated: bool) -> dict[int, Outcome] | None:
        outdated = row_versions.outdated(self, self._target, span)
        if isinstance(self.batch, CycleBatch):  # without those, the others may be no cycle
            return {**dict.fromkeys(span, NOT_STARTED), **outdated} if outdated else self._apply_together(span)
        if not (rest := [at for at in span if at not in outdated] if outdated else span):
            return outdated
        return outdated | (self._put(rest) if self.batch.op == PUT else self._delete(rest))

    def _put(self, span: Span) -> dict[int, Outcome]:
        rows = self.values if len(span) == len(self.values) else list(map(self.values.__getitem__, span))
        self._target.upsert(self._tables[self.batch.name], rows, keep_order=self.batch.ordered)
        row_versions.refuse_unwritten(self, self._target, span)
        return {}

    def _delete(self, span: Span) -> dict[int, Outcome]:
        batch, values, target = self.batch, self.values, self._target
        blocked = {at: blocked_by(obstacles) for at, obstacles in mapped_referrers(self, target, span).items()}
        blocked |= held_by_other_tables(self, target, [at for at in span if at not in blocked])
        blocked |= self._in_doubt(span)
        # The row of a marker in doubt was not there, and one that has come since is not this route's.
        spared = {*blocked, *self._markers_in_doubt}
        going = [at for at in span if at not in spared]
        target.delete(self._tables[batch.name], [values[at] for at in going])
        row_versions.refuse_kept(self, target, going)
        return blocked

    def _in_doubt(self, span: Span) -> dict[int, Outcome]:
        positions, mapping = sorted({*self._markers_in_doubt}.intersection(span)), self._tables[self.batch.name]
        text = (
            f"The route's filter leaves it out, and {mapping.table} has its row, but no record says whether this route "
            "answers for that. Retry it to remove the row, or discard it to keep the row."
        )
        found = self._target.find(mapping, [self.values[at] for at in positions])
        return {positions[index]: RowInDoubt(text, Kind.ROW_IN_DOUBT) for index in found}

    def _apply_together(self, span: Span) -> dict[int, Outcome]:
        """Rows that wait for each other. A delete that a row outside the cycle refers to is left to wait."""
        object_ids, target = self.batch.object_ids, self._target
        puts, deletes = [at for at in span if not self.is_delete(at)], {at for at in span if self.is_delete(at)}
        members = set(object_ids)
        holders = {
            (object_id, tuple(holder.columns)): holder
            for at in puts
            for holder in target.holders(self._mapping(at), self.values[at])
            if (object_id := object_of(self, holder, at)) in members
        }
        for holder in holders.values():
            target.vacate(holder)
        target.upsert_together([Change(self._mapping(at), self.values[at]) for at in puts])
        row_versions.refuse_unwritten(self, target, puts)
        referrers, blocked = mapped_referrers(self, target, deletes), held_by_other_tables(self, target, deletes)
        deletes -= blocked.keys()
        while True:
            going = {object_ids[at] for at in deletes}
            if not (held := {at for at in deletes if referrers.get(at, {}).keys() - going}):
                break
            blocked.update({at: blocked_by(referrers[at]) for at in held})
            deletes -= held
        target.delete_together([Change(self._mapping(at), self.values[at]) for at in sorted(deletes)])
        row_versions.refuse_kept(self, target, sorted(deletes))
        return blocked

    def locked(self, span: Span) -> list[int]:
        batch, mapping = self.batch, self._tables[self.batch.name]
        if batch.ordered or mapping.is_keyless:
            return []
        keys = self.context.codecs[batch.name].key_rows([batch.object_ids[at].key for at in span])
        return [span[index] for index in self._target.locked(mapping, keys, to_delete=batch.op != PUT)]

    def _holders(self, at: int) -> Obstacles:
        holders = [] if self.is_delete(at) else self._target.holders(self._mapping(at), self.values[at])
        return {object_of(self, holder, at): holder.reason for holder in holders}

    @cached_property
    def _outside_holders(self) -> Obstacles:
        members = set(self.batch.object_ids)
        found = (
            (object_id, reason)
            for at in self.runnable
            for object_id, reason in self._holders(at).items()
            if object_id not in members
        )
        return dict(islice(found, 16))

    def explain(self, error: BaseException, position: int) -> Outcome | None:
        batch, fault = self.batch, self._target.fault(error)
        if isinstance(batch, CycleBatch) and fault in (Fault.UNIQUE, Fault.REFUSED):
            if fault is Fault.UNIQUE and (outside := self._outside_holders):
                # Each also waits for the next, so that the cycle is found again whole, with the newcomers in it.
                following = batch.object_ids[(position + 1) % len(batch.object_ids)]
                return blocked_by({**outside, following: "is in a cycle with it"})
            members = ", ".join(member.title for member in batch.object_ids[:8])
            text = f"These rows block each other and cannot be applied together: {members}. {error_line(error)}"
            watched = (*batch.object_ids[position:], *batch.object_ids[:position])[:_WATCHED]
            return CycleRefused(self.concealed(text, position), Kind.MUTUAL_BLOCK, members=watched)
        if fault is Fault.UNIQUE and (holders := self._holders(position)):
            return blocked_by(holders)
        if fault is Fault.REFERENCE and batch.op == PUT and (outcome := self._missing_reference(position)):
            return outcome
        if fault is Fault.OTHER:
            return None
        self.context.on_error(error)
        # Another row may be about to change what a constraint objects to.
        retry = None if fault is Fault.REFUSED else self.worker_context.receiver.policy.retry_for(error)
        text, kind = error_line(error), type(error).__name__
        if fault is Fault.REFERENCE and batch.op == PUT and (absent := self._absent_rows(position)):
            text, kind = absent, Kind.MISSING_ROW
        return Raised(self.concealed(text, position), kind, budget=budget_of(retry))

    def _absent_rows(self, at: int) -> str:
        """Names the parents that the target lacks, and that no message could bring. It is empty if there are none."""
        target, mapping = self._target, self._mapping(at)
        target.savepoint()
        try:
            absent = target.absent_parents(mapping, self.values[at])
        except Exception as error:
            if target.fault(error) is Fault.OUTAGE:
                raise
            absent = []  # a foreign key needs no right to read its parent
        target.undo()
        if not absent:
            return ""
        rows = (
            f"{each.table} with " + " and ".join(f"{name} = {brief(value)}" for name, value in zip(*each[1:]))
            for each in absent
        )
        way_out = "Add that table to the sync, or insert the row" if mapping.mirror else "Insert that row"
        return f"The target lacks its parent, the row of {', and that of '.join(rows)}. {way_out}, and retry."

    def _missing_reference(self, at: int) -> Outcome | None:
        codecs, own = self.context.codecs, self.batch.object_ids[at]
        parents = [parent for parent in self.parents(at) if parent.name in self._tables and parent != own]
        for parent in parents:  # applied once, and removed from the target since
            if not self._target.find(self._tables[parent.name], codecs[parent.name].key_rows([parent.key])):
                return ParentAbsent(parent=parent)
        # A unique column that rows refer to can change, and then they have to change with it.
        by_value = self._target.is_referred_to_by_value
        obstacles = {
            parent: "does not have the value that it refers to"
            for parent in parents
            if by_value(self._tables[parent.name])
        }
        if not self._mapping(at).is_keyless and by_value(self._mapping(at)):  # a digest finds no row
            obstacles |= mapped_referrers(self, self._target, [at]).get(at, {})
        return blocked_by(obstacles) if obstacles else None
