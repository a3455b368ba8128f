"""Takes the messages of a frame into the ledger."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

from restante.runtime.frames import DELETE, FILTERED, PUT, FrameView, Key, ParentColumn
from restante.runtime.rules import deletes, strangers
from restante.runtime.rules.ledger import FOUND, Ledger
from restante.runtime.rules.lifecycle import (
    BEHIND,
    CHAIN,
    MID,
    NOTE,
    POSITION_BITS,
    READY,
    REFS,
    Head,
    Note,
    Obj,
    Refs,
    noted,
)
from restante.runtime.rules.plan import Plan
from restante.runtime.rules.readiness import place, place_class, suspect


def objects(plan: Plan, name: str, keys: Iterable[Key], source: str) -> Iterable[Obj]:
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


def _listed(plan: Plan, pairs: Iterable[Any], source: str) -> Iterable[Obj]:
    return (obj for name, key in pairs if name in plan.classes for obj in objects(plan, name, [key], source))


def admit(ledger: Ledger, place_in_pool: int, frame: FrameView) -> None:
    source, name = frame.label.source, frame.label.name
    keys, columns = frame.index
    plan, summary = ledger.plan.classes[name], ledger.summary
    objs = list(objects(ledger.plan, name, keys, source))
    refs = list(parents(ledger.plan, columns, source, frame.count))
    if plan.cyclic:  # an object that is its own parent does not wait for itself
        refs = [tuple([ref for ref in own if ref != obj]) if obj in own else own for obj, own in zip(objs, refs)]
    ops = bytes(frame.ops)
    if DELETE in ops and plan.has_children and name not in summary.tracked:
        deletes.track(ledger, name)
    summary.turn += 1
    ledger.frames.put(summary.turn, (place_in_pool, frame.count, source, name))

    first = summary.turn << POSITION_BITS
    if ledger.observer:
        ledger.observer.admitted(first, objs, frame)
    if strangers.may_exist(ledger, name):
        strangers.admit(ledger, name, zip(objs, range(first, first + frame.count), ops))
    ledger.counts(name)[READY] += frame.count
    mids, get = range(first, first + frame.count), ledger.heads.get
    is_plain = not (summary.tracked or plan.holds_parents) and ops.count(PUT) == frame.count
    heads = dict(zip(objs, zip(mids, ops, refs, repeat(READY), repeat(None), repeat(None)))) if is_plain else {}
    if are_alone := len(heads) == frame.count and not any(map(get, objs)):  # each the only message of its object
        ledger.heads.put_all(heads)
    else:
        for mid, obj, op, own in zip(mids, objs, ops, refs):
            _admit_one(ledger, obj, get(obj), mid, op, () if op == FILTERED else own)
    if frame.label.only:
        _doubt(ledger, name, [obj for obj, op in zip(objs, ops) if op == PUT])
    if are_alone:
        place_class(ledger, name, objs, heads.values())
    place(ledger)


def _doubt(ledger: Ledger, name: str, resent: list[Obj]) -> None:
    """The target may have lost what the ledger knows it to have, so children wait for the resend."""
    plan, known = ledger.plan.classes[name], {obj: ledger.present.get(obj) for obj in resent}
    if plan.is_table and not plan.remembered:
        return
    ledger.present.put_all({obj: None for obj, refs in known.items() if refs is not None})
    if plan.holds_parents or plan.key_log_bytes or (plan.is_table and plan.is_filtered):
        # A later version may take the resend's place.
        for obj, refs in known.items():
            if refs is not None and refs is not FOUND and (head := ledger.heads.get(obj)):
                ledger.annotate(
                    obj, head[MID], had_row=True, maybe=(*refs, *(head[NOTE] or {}).get("maybe", ())) or None
                )


def _admit_one(ledger: Ledger, obj: Obj, head: Head | None, mid: int, op: int, refs: Refs) -> None:
    note = (
        _holding_previous_parents(ledger, obj, head, mid, refs) if ledger.plan.classes[obj[0]].holds_parents else None
    )
    if ledger.summary.tracked:
        deletes.hold(ledger, mid, refs, note)
    if op == DELETE:
        deletes.doom(ledger, obj, mid)
    if head is None:
        ledger.heads.put(obj, (mid, op, refs, READY, note, None))
        ledger.unplaced.append(obj)
        return
    counts = ledger.counts(obj[0])
    counts[READY] -= 1
    counts[BEHIND] += 1
    ledger.later.put(mid, (op, refs, note, 0))
    if chain := head[CHAIN]:
        ledger.later.put(chain[1], (*ledger.later.get(chain[1])[:3], mid))  # type: ignore[index, arg-type]
    ledger.heads.put(obj, (*head[:5], (chain[0], mid, chain[2] + 1) if chain else (mid, mid, 1)))
    ledger.outdated[obj] = None
    if note and "frees" in note:
        suspect(ledger, obj[0], [obj])


def _holding_previous_parents(ledger: Ledger, obj: Obj, head: Head | None, mid: int, refs: Refs) -> Note | None:
    """Until this message is applied, the target's object still refers to the parents of the one before."""
    last, last_mid = ledger.present.get(obj) or (), 0
    if head:
        last_mid = head[CHAIN][1] if head[CHAIN] else head[MID]
        last = later[1] if (later := ledger.later.get(last_mid)) else head[REFS]
    own = set(refs)
    if not (held := tuple(ref for ref in dict.fromkeys(last) if ref not in own)):
        return None
    frees = deletes.between(ledger, (ref for ref in last if ref not in own), last_mid, mid)
    return noted({"held": held}, frees=frees or None)
