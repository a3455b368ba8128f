"""Takes the messages of a frame into the ledger."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

from restante.runtime.ledger import deletes, strangers
from restante.runtime.ledger.ledger import FOUND, Ledger
from restante.runtime.ledger.lifecycle import (
    BEHIND,
    CHAIN,
    MID,
    NOTE,
    POSITION_BITS,
    READY,
    REFS,
    Head,
    Note,
    ObjectId,
    Refs,
    noted,
)
from restante.runtime.ledger.readiness import place, place_class, suspect
from restante.runtime.messages.frames import DELETE, FILTERED, PUT, FrameView, Key, ParentColumn
from restante.runtime.scheduling.plan import Plan


def objects(plan: Plan, name: str, keys: Iterable[Key], source: str) -> Iterable[ObjectId]:
    if name in plan.classes and plan.classes[name].per_source:
        return zip(repeat(name), keys, repeat(source))
    return zip(repeat(name), keys)


def parents(plan: Plan, columns: Sequence[ParentColumn], source: str, count: int) -> Iterable[Refs]:
    """Each message's parents, of the classes that are routed here."""
    single = [(name, column) for name, column in columns if name and name in plan.classes]
    listed = [column for name, column in columns if name is None]
    rows: Iterable[Refs] = zip(*(objects(plan, name, column, source) for name, column in single))
    if not single:
        rows = repeat((), count)
    elif any(None in column for _, column in single):
        rows = [tuple([ref for ref in refs if ref[1] is not None]) for refs in rows]
    for column in listed:
        rows = [(*refs, *_listed(plan, pairs, source)) for refs, pairs in zip(rows, column)]
    return rows


def _listed(plan: Plan, pairs: Iterable[Any], source: str) -> Iterable[ObjectId]:
    return (
        object_id for name, key in pairs if name in plan.classes for object_id in objects(plan, name, [key], source)
    )


def admit(ledger: Ledger, place_in_pool: int, frame: FrameView) -> None:
    source, name = frame.label.source, frame.label.name
    keys, columns = frame.index
    plan, summary = ledger.plan.classes[name], ledger.summary
    object_ids = list(objects(ledger.plan, name, keys, source))
    refs = list(parents(ledger.plan, columns, source, frame.count))
    if plan.cyclic:  # an object that is its own parent does not wait for itself
        refs = [
            tuple([ref for ref in own if ref != object_id]) if object_id in own else own
            for object_id, own in zip(object_ids, refs)
        ]
    ops = bytes(frame.ops)
    if DELETE in ops and plan.has_children and name not in summary.tracked:
        deletes.track(ledger, name)
    summary.turn += 1
    ledger.frames.put(summary.turn, (place_in_pool, frame.count, source, name))

    first = summary.turn << POSITION_BITS
    if ledger.observer:
        ledger.observer.admitted(first, object_ids, frame)
    if strangers.may_exist(ledger, name):
        strangers.admit(ledger, name, zip(object_ids, range(first, first + frame.count), ops))
    ledger.counts(name)[READY] += frame.count
    message_ids, get = range(first, first + frame.count), ledger.heads.get
    is_plain = not (summary.tracked or plan.holds_parents) and ops.count(PUT) == frame.count
    heads = (
        dict(zip(object_ids, zip(message_ids, ops, refs, repeat(READY), repeat(None), repeat(None))))
        if is_plain
        else {}
    )
    if are_alone := len(heads) == frame.count and not any(map(get, object_ids)):  # each the only message of its object
        ledger.heads.put_all(heads)
    else:
        for message_id, object_id, op, own in zip(message_ids, object_ids, ops, refs):
            _admit_one(ledger, object_id, get(object_id), message_id, op, () if op == FILTERED else own)
    if frame.label.only:
        _doubt(ledger, name, [object_id for object_id, op in zip(object_ids, ops) if op == PUT])
    if are_alone:
        place_class(ledger, name, object_ids, heads.values())
    place(ledger)


def _doubt(ledger: Ledger, name: str, resent: list[ObjectId]) -> None:
    """The target may have lost what the ledger knows it to have, so children wait for the resend."""
    plan, known = ledger.plan.classes[name], {object_id: ledger.present.get(object_id) for object_id in resent}
    if plan.is_table and not plan.remembered:
        return
    ledger.present.put_all({object_id: None for object_id, refs in known.items() if refs is not None})
    if plan.holds_parents or plan.key_log_bytes or (plan.is_table and plan.is_filtered):
        # A later version may take the resend's place.
        for object_id, refs in known.items():
            if refs is not None and refs is not FOUND and (head := ledger.heads.get(object_id)):
                ledger.annotate(
                    object_id, head[MID], had_row=True, maybe=(*refs, *(head[NOTE] or {}).get("maybe", ())) or None
                )


def _admit_one(ledger: Ledger, object_id: ObjectId, head: Head | None, message_id: int, op: int, refs: Refs) -> None:
    note = (
        _holding_previous_parents(ledger, object_id, head, message_id, refs)
        if ledger.plan.classes[object_id[0]].holds_parents
        else None
    )
    if ledger.summary.tracked:
        deletes.hold(ledger, message_id, refs, note)
    if op == DELETE:
        deletes.doom(ledger, object_id, message_id)
    if head is None:
        ledger.heads.put(object_id, (message_id, op, refs, READY, note, None))
        ledger.unplaced.append(object_id)
        return
    counts = ledger.counts(object_id[0])
    counts[READY] -= 1
    counts[BEHIND] += 1
    ledger.later.put(message_id, (op, refs, note, 0))
    if chain := head[CHAIN]:
        ledger.later.put(chain[1], (*ledger.later.get(chain[1])[:3], message_id))  # type: ignore[index, arg-type]
    ledger.heads.put(
        object_id, (*head[:5], (chain[0], message_id, chain[2] + 1) if chain else (message_id, message_id, 1))
    )
    ledger.outdated[object_id] = None
    if note and "frees" in note:
        suspect(ledger, object_id[0], [object_id])


def _holding_previous_parents(
    ledger: Ledger, object_id: ObjectId, head: Head | None, message_id: int, refs: Refs
) -> Note | None:
    """Until this message is applied, the target's object still refers to the parents of the one before."""
    last, last_message_id = ledger.present.get(object_id) or (), 0
    if head:
        last_message_id = head[CHAIN][1] if head[CHAIN] else head[MID]
        last = later[1] if (later := ledger.later.get(last_message_id)) else head[REFS]
    own = set(refs)
    if not (held := tuple(ref for ref in dict.fromkeys(last) if ref not in own)):
        return None
    frees = deletes.between(ledger, (ref for ref in last if ref not in own), last_message_id, message_id)
    return noted({"held": held}, frees=frees or None)
