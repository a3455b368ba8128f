"""Decides whether a head may run or must wait, and what follows when one is settled."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from restante.runtime.frames import DELETE, FILTERED, PUT
from restante.runtime.rules import deletes
from restante.runtime.rules.ledger import FOUND, PAGE, Ledger
from restante.runtime.rules.lifecycle import (
    APPLIED,
    BEHIND,
    CHAIN,
    FAILED,
    LEFT_OUT,
    MID,
    NOTE,
    OP,
    ORPHANED,
    READY,
    REFS,
    STATE,
    SUPERSEDED,
    WAITING,
    Head,
    Note,
    Obj,
    Refs,
)

LOOK, CHECK, RERUN, RETRY = range(4)
"""Timers: look parents up; look for a cycle; call again a handler that waited; call again one that raised."""
WAKING = "waking"


def lane_of(ledger: Ledger, obj: Obj, head: Head) -> tuple[str, int, int, int]:
    """The ready queue of a head: class, op, priority, and the cap on its batches or 0."""
    op, note = head[OP], head[NOTE]
    return obj[0], DELETE if op == FILTERED else op, priority_of(ledger, obj), note.get("cap", 0) if note else 0


def priority_of(ledger: Ledger, obj: Obj) -> int:
    plan = ledger.plan.classes.get(obj[0])
    return max(plan.priority if plan else 1, ledger.wanted.get(obj) or 0)


def is_met(ledger: Ledger, parent: Obj, mid: int) -> bool:
    """Whether a message may count on this parent. One whose class is not routed here is not waited for."""
    if parent[0] not in ledger.plan.classes:
        return True
    return ledger.present.get(parent) is not None and not deletes.precedes(ledger, parent, mid)


def unmet(ledger: Ledger, head: Head) -> list[Obj]:
    return [parent for parent in head[REFS] if not is_met(ledger, parent, head[MID])] if head[OP] == PUT else []


def arm(ledger: Ledger, name: str, pause: float, timer: tuple[Any, ...], objs: Sequence[Obj]) -> None:
    """Starts a timer, (due, kind, round, attempts used), for heads of one class. Equal pauses make a sorted queue."""
    heads = ledger.heads.get
    for start in range(0, len(objs), PAGE):
        page = tuple(objs[start : start + PAGE])
        mids = tuple([heads(obj)[MID] for obj in page])  # type: ignore[index]
        ledger.timers.push((name, pause, timer[1]), (*timer, page, mids))


def enqueue(ledger: Ledger, lane: Any, objs: Sequence[Obj], *, front: bool = False) -> None:
    starts = range(0, len(objs), PAGE)
    for start in reversed(starts) if front else starts:
        ledger.ready.push(lane, tuple(objs[start : start + PAGE]), front=front)


def place(ledger: Ledger, *, front: bool = False) -> None:
    """Makes each unplaced head ready, or parks it on the first parent that it lacks."""
    while ledger.unplaced:
        by_class: dict[str, list[Obj]] = defaultdict(list)
        for obj in dict.fromkeys(ledger.unplaced):
            by_class[obj[0]].append(obj)
        ledger.unplaced = []
        for name, objs in by_class.items():
            _place_class(ledger, name, objs, front)


def _place_class(ledger: Ledger, name: str, objs: list[Obj], front: bool) -> None:
    get, put, running = ledger.heads.get, ledger.heads.put, ledger.running
    heads = list(map(get, objs))
    present = ledger.present.read_ahead(parent for head in heads if head for parent in head[REFS])
    classes, tracked, counts = ledger.plan.classes, ledger.summary.tracked, ledger.counts(name)
    if ledger.observer:
        ledger.observer.looked_at(objs)
    ready: list[Obj] = []
    special: list[Obj] = []
    newly_parked: list[Obj] = []
    left_out: list[Obj] = []
    parked: dict[Obj, list[Obj]] = defaultdict(list)
    for obj, head in zip(objs, heads):
        if head is None or obj in running:
            continue
        mid, op, refs, was, note, chain = head
        state = READY
        if op != PUT:
            if op == FILTERED and not _has_delivered_row(ledger, obj):
                left_out.append(obj)
                continue
            if op == DELETE and deletes.referrers_of(ledger, obj, mid):
                state = WAITING
        else:
            for parent in refs:
                # The first test spares the common case a call.
                if (tracked or present(parent) is None) and not is_met(ledger, parent, mid):
                    state = WAITING
                    parked[parent].append(obj)
                    if was != WAITING or note:
                        newly_parked.append(obj)
                    break
        if note or was >= FAILED:
            ledger.move(obj, head, state, _without_wait(note))
        elif state != was:
            counts[was] -= 1
            counts[state] += 1
            put(obj, (mid, op, refs, state, note, chain))
        if state == READY:
            (special if note or op != PUT else ready).append(obj)

    urgency = ledger.plan.urgency
    if name not in classes or classes[name].priority < urgency:
        special += ready  # any of them may have inherited a priority
    else:
        enqueue(ledger, (name, PUT, urgency, 0), ready, front=front)
    lanes = defaultdict(list)
    for obj in special:
        lanes[lane_of(ledger, obj, get(obj))].append(obj)  # type: ignore[arg-type]
    for lane, members in lanes.items():
        enqueue(ledger, lane, members, front=front)
    if parked:
        ledger.add_waiters(parked)
        arm(ledger, name, 0, (ledger.now, LOOK, 0, 0), newly_parked)
        everyone = [obj for children in parked.values() for obj in children]
        if name in classes and classes[name].cyclic:
            arm(ledger, name, 0, (ledger.now, CHECK, 0, 0), list(set(everyone).difference(newly_parked)))
        if ledger.plan.has_priorities:
            for obj in everyone:
                promote(ledger, unmet(ledger, get(obj)), priority_of(ledger, obj))  # type: ignore[arg-type]
    if left_out:  # last, since it may change other heads
        settle(ledger, left_out, LEFT_OUT)


def _without_wait(note: Note | None) -> Note | None:
    return note and {name: value for name, value in note.items() if name != "due"}  # type: ignore[return-value]


def _has_delivered_row(ledger: Ledger, obj: Obj) -> bool:
    plan = ledger.plan.classes.get(obj[0])
    known = ledger.present.get(obj)
    return bool(plan and plan.is_table) and known is not None and known is not FOUND


def promote(ledger: Ledger, parents: Iterable[Obj], priority: int) -> None:
    """Makes parents, and those that they wait for, as urgent as a child that needs them."""
    todo = list(parents)
    while todo:
        if priority_of(ledger, obj := todo.pop()) >= priority:
            continue
        ledger.wanted.put(obj, priority)
        head = ledger.heads.get(obj)
        if head is None:
            ledger.summary.demand[obj[0]] = max(priority, ledger.summary.demand.get(obj[0], 0))
        elif head[STATE] == WAITING:
            todo += unmet(ledger, head)
        elif head[STATE] == READY and obj not in ledger.running:
            enqueue(ledger, lane_of(ledger, obj, head), [obj])


def settle(ledger: Ledger, objs: Sequence[Obj], state: int) -> None:
    """Ends the heads of distinct objects of one class, and moves up what was behind or waiting for each."""
    name = objs[0][0]
    plan, counts = ledger.plan.classes.get(name), ledger.counts(name)
    heads: list[Head] = list(map(ledger.heads.get, objs))  # type: ignore[arg-type]
    if ledger.observer:
        ledger.observer.looked_at(objs)
    ledger.heads.remove_all(objs)
    ledger.release_frames([head[MID] for head in heads])
    counts[state] += len(objs)
    remembered = state == APPLIED and (plan is None or plan.remembered)
    if remembered:
        keeps_refs = plan is None or not plan.is_table
        ledger.present.put_all({obj: head[REFS] if keeps_refs else () for obj, head in zip(objs, heads)})
    tracked = ledger.summary.tracked
    for obj, head in zip(objs, heads):
        counts[head[STATE]] -= 1
        if head[OP] != PUT or head[STATE] != READY or head[CHAIN] or tracked:
            _after_unusual(ledger, obj, head, state)
    if state == APPLIED and name in ledger.summary.awaited:
        wake(ledger, objs)


def _after_unusual(ledger: Ledger, obj: Obj, head: Head, state: int) -> None:
    mid, op, refs, was, note, chain = head
    if was in (FAILED, ORPHANED):
        ledger.failed.put(mid, None)
    if op != PUT and state == APPLIED:
        ledger.present.put(obj, None)
        ledger.summary.deletes += 1
        if ledger.summary.has_memos:
            ledger.memos[obj] = None
    plan = ledger.plan.classes.get(obj[0])
    if op == FILTERED and state != SUPERSEDED and plan and plan.has_children:
        ledger.left_out.put(obj, True)
    if chain:
        following, last, length = chain
        next_op, next_refs, next_note, after = ledger.later.get(following)  # type: ignore[misc]
        ledger.later.put(following, None)
        rest = (after, last, length - 1) if after else None
        ledger.heads.put(obj, (following, next_op, next_refs, BEHIND, next_note, rest))
        ledger.unplaced.append(obj)
    if op == DELETE and deletes.forget(ledger, obj, mid):
        wake(ledger, [obj])  # later children waited for this delete
    for parent in deletes.let_go(ledger, mid, refs, note):
        skip_versions(ledger, parent)
        if deletes.is_next(ledger, parent):
            ledger.unplaced.append(parent)


def relink(ledger: Ledger, obj: Obj, head: Head, refs: Refs, note: Note) -> None:
    """Gives a head other parents."""
    mid, refs = head[MID], tuple(ref for ref in refs if ref != obj)
    ledger.heads.put(obj, (mid, head[OP], refs, head[STATE], note, head[CHAIN]))
    deletes.hold(ledger, mid, refs, note)
    freed = deletes.let_go(ledger, mid, head[REFS], head[NOTE])
    ledger.unplaced += [parent for parent in freed if deletes.is_next(ledger, parent)]


def wake(ledger: Ledger, parents: Iterable[Obj]) -> None:
    """Looks again at those that wait for these objects. A long list is left to `wake_page`, a page at a time."""
    waiters, wanted = ledger.waiters, ledger.wanted
    woken: list[Obj] = []
    for parent in parents:
        if record := waiters.get(parent):
            waiters.put(parent, None)
            woken += record[2:]
            if record[1]:
                ledger.chores.push(WAKING, record[1])
        if wanted.get(parent):
            wanted.put(parent, None)
    _wake_waiting(ledger, woken)


def wake_page(ledger: Ledger) -> None:
    page = ledger.chores.pop(WAKING)
    older, *children = ledger.pages.get(page)  # type: ignore[misc]
    ledger.pages.put(page, None)
    if older:
        ledger.chores.push(WAKING, older)
    _wake_waiting(ledger, children)


def _wake_waiting(ledger: Ledger, objs: list[Obj]) -> None:
    heads = map(ledger.heads.get, objs)
    ledger.unplaced += [obj for obj, head in zip(objs, heads) if head and head[STATE] in (WAITING, ORPHANED)]


def skip_versions(ledger: Ledger, obj: Obj) -> None:
    """Under latest_wins, lets an object's later messages supersede its head."""
    plan = ledger.plan.classes.get(obj[0])
    while plan and plan.latest_wins and obj not in ledger.running and (head := ledger.heads.get(obj)) and head[CHAIN]:
        newest = head[CHAIN][1]
        op, refs, _, _ = ledger.later.get(newest)  # type: ignore[misc]
        if head[OP] == PUT and ledger.present.get(obj) is None:
            # This version would create the object. Earlier children need that, and so might a cycle to come.
            if op == DELETE and deletes.is_held(ledger, obj):
                return
            if op == PUT and plan.cyclic and not plan.is_table and _may_close_cycle(ledger, head, refs, newest):
                return
        if not plan.is_transactional and _is_unfinished(head):
            return
        if plan.holds_parents and not deletes.hand_on(ledger, obj, head[MID], head[CHAIN][0]):
            return
        settle(ledger, [obj], SUPERSEDED)


def _is_unfinished(head: Head) -> bool:
    """A call that a crash cut short may have had its effect. Only its repeat brings the memo and the follow-ups."""
    return bool(
        head[STATE] in (READY, BEHIND) and head[NOTE] and "redelivered" in head[NOTE] and "attempts" not in head[NOTE]
    )


def _may_close_cycle(ledger: Ledger, head: Head, refs: Refs, mid: int) -> bool:
    if head[STATE] in (FAILED, ORPHANED):
        return False
    classes = ledger.plan.classes
    return any(ref not in head[REFS] and not is_met(ledger, ref, mid) and classes[ref[0]].cyclic for ref in refs)
