"""Brings a ledger in line with a topology that has changed since its last step."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from restante.runtime.ledger import delivered
from restante.runtime.ledger.ledger import Ledger, Summary
from restante.runtime.ledger.lifecycle import APPLIED, OP, STATE, WAITING, ObjectId
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.readiness import place, suspect
from restante.runtime.messages.frames import PUT
from restante.runtime.scheduling.plan import ClassPlan, Plan


class Shape(NamedTuple):
    """What a class's records and waits depend on."""

    per_source: bool
    remembered: bool
    recorded_parents: tuple[str, ...]
    deleted_parents: tuple[str, ...]
    has_found_parents: bool
    is_table: bool
    latest_wins: bool
    is_routed: bool = True


def _shape(plan: ClassPlan) -> Shape:
    return Shape(*(getattr(plan, field) for field in Shape._fields[:-1]))


def _stored(summary: Summary) -> dict[str, Shape]:
    return {name: Shape(*shape) for name, shape in summary.shapes.items()}


def rescoped(plan: Plan, summary: Summary) -> Iterator[str]:
    """The classes whose objects would get other names than those under which the ledger still needs them."""
    scopes = summary.scopes | {name: shape.per_source for name, shape in _stored(summary).items()}
    for name, per_source in scopes.items():
        if name in plan.classes and plan.classes[name].per_source != per_source and name in summary.counts:
            counts = summary.counts[name]
            if any(counts[:APPLIED]) or (counts[APPLIED] and (plan.classes[name].has_children or summary.has_memos)):
                yield name


def replan(ledger: Ledger) -> None:
    summary, before = ledger.summary, _stored(ledger.summary)
    shapes = {name: shape._replace(is_routed=False) for name, shape in before.items()}
    shapes |= {name: _shape(plan) for name, plan in ledger.plan.classes.items()}
    delivered.note_tables(ledger)
    if shapes != before:
        _note_gaps(summary, before, shapes)
        summary.shapes = dict(shapes)
        _look_again(ledger)


def _note_gaps(summary: Summary, before: Mapping[str, Shape], shapes: Mapping[str, Shape]) -> None:
    """Says what the ledger does not know of the objects that are applied already."""
    if not before:  # an upgrade marks each class that has no record at all, and cannot tell which are tables
        summary.unrecorded = {name: True for name in summary.unrecorded if name not in shapes or shapes[name].is_table}
    for name, shape in shapes.items():
        if name in summary.counts and summary.counts[name][APPLIED]:
            old = before.get(name, shape)
            # A table says so itself when it keeps no key, except under a release that had no shapes.
            if not old.remembered and (not old.is_table if before else shape.is_table):
                summary.unrecorded[name] = True
            if (
                old.per_source if before else summary.scopes.get(name, old.per_source)
            ) != shape.per_source and shape.is_table:  # its rows are known under other names
                summary.unrecorded[name] = True
            if not set(old.recorded_parents if old.remembered else ()) >= set(shape.recorded_parents):
                summary.unlinked[name] = True


def _look_again(ledger: Ledger) -> None:
    """What a head waits for may be waited for no longer, and a cycle may have closed."""
    waiting: dict[str, list[ObjectId]] = defaultdict(list)
    for object_id, head in ledger.heads.items():
        if head[STATE] == WAITING:
            waiting[object_id[0]].append(object_id)
            if head[OP] != PUT or not unmet(ledger, head):
                ledger.unplaced.append(object_id)
    for name, object_ids in waiting.items():
        suspect(ledger, name, object_ids)
    place(ledger)
