"""Brings a ledger in line with a topology that has changed since its last step."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from restante.runtime.ledger import delivered, queueing
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.readiness import classify
from restante.runtime.ledger.summary import ClassShape, Summary
from restante.runtime.ledger.transitions import APPLIED, UNSETTLED, WAITING
from restante.runtime.messages.frames import PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace
from restante.runtime.scheduling.plan import ClassPlan, Plan


def _shape(plan: ClassPlan) -> ClassShape:
    return ClassShape(
        per_source=plan.per_source,
        remembered=plan.remembered,
        recorded_parents=plan.recorded_parents,
        deleted_parents=plan.deleted_parents,
        has_found_parents=plan.has_found_parents,
        is_table=plan.is_table,
        latest_wins=plan.latest_wins,
        scale=plan.scale,
    )


def rescoped(plan: Plan, summary: Summary) -> Iterator[str]:
    """The classes whose objects would get other ids than those under which the ledger still needs them."""
    scopes = summary.scopes | {name: shape.per_source for name, shape in summary.shapes.items()}
    for name, per_source in scopes.items():
        if (own := plan.classes.get(name)) and own.per_source != per_source:
            if summary.count(name, *UNSETTLED) or (
                summary.count(name, APPLIED) and (own.has_children or summary.has_memos or name in summary.scales)
            ):
                yield name


def rescaled(plan: Plan, summary: Summary) -> Iterator[str]:
    """The classes whose `version=` cannot be compared with the versions that the ledger holds."""
    return (
        name for name, own in plan.classes.items() if own.scale and summary.scales.get(name, own.scale) != own.scale
    )


def unversioned(plan: Plan, summary: Summary) -> Iterator[str]:
    """The classes that have gained `version=` while the ledger has unsettled messages, whose versions it lacks."""
    for name, own in plan.classes.items():
        shape = summary.shapes.get(name)
        if own.scale and not (shape and shape.scale) and summary.count(name, *UNSETTLED):
            yield name


def replan(ledger: Ledger) -> None:
    summary, before = ledger.summary, ledger.summary.shapes
    shapes = {name: replace(shape, is_routed=False) for name, shape in before.items()}
    shapes |= {name: _shape(plan) for name, plan in ledger.plan.classes.items()}
    delivered.note_tables(ledger)
    if shapes != before:
        _note_gaps(summary, before, shapes)
        summary.shapes = shapes
        _look_again(ledger)


def _note_gaps(summary: Summary, before: Mapping[str, ClassShape], shapes: Mapping[str, ClassShape]) -> None:
    """Notes what the ledger does not know of the objects that are applied already.

    There are no shapes from before in a ledger that has just been upgraded from format 1.
    """
    if not before:  # the upgrade marks each class that has no record at all, and cannot tell which are tables
        summary.unrecorded = {name: True for name in summary.unrecorded if name not in shapes or shapes[name].is_table}
    for name, shape in shapes.items():
        if not summary.count(name, APPLIED):
            continue
        old = before.get(name, shape)
        # A table that keeps no keys is marked as its rows are applied, except in format 1.
        if not old.remembered and (not old.is_table if before else shape.is_table):
            summary.unrecorded[name] = True
        was_per_source = old.per_source if before else summary.scopes.get(name, old.per_source)
        if shape.is_table and shape.per_source != was_per_source:  # its rows are known under other ids
            summary.unrecorded[name] = True
        if not set(old.recorded_parents if old.remembered else ()) >= set(shape.recorded_parents):
            summary.unlinked[name] = True


def _look_again(ledger: Ledger) -> None:
    """What a head waits for may be waited for no longer, and a cycle may have closed."""
    waiting: dict[str, list[ObjectId]] = defaultdict(list)
    for object_id, head in ledger.heads.items():
        if head.state is WAITING:
            waiting[object_id.name].append(object_id)
            if head.op != PUT or not unmet(ledger, head):
                ledger.to_classify.append(object_id)
    for name, object_ids in waiting.items():
        queueing.check_for_cycles(ledger, name, object_ids)
    classify(ledger)
