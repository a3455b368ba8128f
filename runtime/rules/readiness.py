"""Decides whether a head may run or must wait, and what follows when one is settled."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from restante.runtime.frames import DELETE, FILTERED, PUT
from restante.runtime.rules import deletes, delivered, left_out, strangers, versions, waiters
from restante.runtime.rules.ledger import PAGE, Ledger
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
    RETRYING,
    STATE,
    SUPERSEDED,
    WAITING,
    Head,
    Note,
    Obj,
    Refs,
    noted,
)
from restante.runtime.rules.parents import is_met, unmet

LOOK, CHECK, RERUN, RETRY, SKIP, POLL = range(6)
"""Timers: look parents up; look for a cycle; call again a handler that waited; call again one that raised; see whether
a later version may supersede a stuck one by now; see whether the rows that have failed a delete are gone."""
WAKING = "waking"
_SECOND_THOUGHT = 1.0  # seconds, by which most waits have ended by themselves


def lane_of(ledger: Ledger, obj: Obj, head: Head) -> tuple[str, int, int, int]:
    """The ready queue of a head: class, op, priority, and the cap on its batches or 0."""
    op, note = head[OP], head[NOTE]
    return obj[0], DELETE if op == FILTERED else op, priority_of(ledger, obj), note.get("cap", 0) if note else 0


def priority_of(ledger: Ledger, obj: Obj) -> int:
    plan = ledger.plan.classes.get(obj[0])
    return max(plan.priority if plan else 1, ledger.wanted.get(obj) or 0)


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


def suspect(ledger: Ledger, name: str, objs: Iterable[Obj], pause: float = 0) -> None:
    """Has these waiting heads searched for a cycle. One that nobody waits for is in none."""
    summary, plan = ledger.summary, ledger.plan.classes.get(name)
    if plan and (plan.cyclic or summary.has_needs or summary.tracked):
        heads = ((obj, ledger.heads.get(obj)) for obj in objs)
        awaited = [
            obj for obj, head in heads if head and (ledger.waiters.get(obj) or any(deletes.held_up_by(ledger, head)))
        ]
        arm(ledger, name, pause, (ledger.now + pause, CHECK, 0, 0), awaited)


def place(ledger: Ledger, *, front: bool = False) -> None:
    """Makes each unplaced head ready, or parks it on the first parent that it lacks."""
    while ledger.unplaced or ledger.outdated:
        while ledger.outdated:
            outdated, ledger.outdated = ledger.outdated, {}
            for obj in outdated:
                _skip_versions(ledger, obj)
        by_class: dict[str, list[Obj]] = defaultdict(list)
        for obj in dict.fromkeys(ledger.unplaced):
            by_class[obj[0]].append(obj)
        ledger.unplaced = []
        for name, objs in by_class.items():
            place_class(ledger, name, objs, list(map(ledger.heads.get, objs)), front)


def place_class(
    ledger: Ledger, name: str, objs: list[Obj], heads: Collection[Head | None], front: bool = False
) -> None:
    """For distinct objects, with their heads. `place` has to follow."""
    get, put, running = ledger.heads.get, ledger.heads.put, ledger.running
    present = ledger.present.read_ahead(parent for head in heads if head for parent in head[REFS])
    classes, tracked, counts = ledger.plan.classes, ledger.summary.tracked, ledger.counts(name)
    if ledger.observer:
        ledger.observer.looked_at(objs)
    ready: list[Obj] = []
    special: list[Obj] = []
    newly_parked: list[Obj] = []
    markers: list[Obj] = []
    held: list[Obj] = []
    seeking: list[Obj] = []
    parked: dict[Obj, list[Obj]] = defaultdict(list)
    for obj, head in zip(objs, heads):
        if head is None or obj in running:
            continue
        mid, op, refs, was, note, chain = head
        state = READY
        if note:
            note = _without_wait(ledger, obj, head)
        if op != PUT:
            if op == FILTERED and not delivered.may_have_row(ledger, obj, head):
                markers.append(obj)
                continue
            if deletes.must_wait(ledger, obj, head):
                state = WAITING
            elif stranger := strangers.awaited(ledger, obj, head):
                state, note = WAITING, noted(note, stranger=stranger)
                waiters.add(ledger, {stranger: [obj]})
                seeking += [obj] * classes[stranger[0]].findable
            held += [obj] * (state == WAITING)
        else:
            for parent in refs:
                # Until something is deleted, presence decides, which spares the common case a call.
                if not is_met(ledger, parent, mid) if tracked else present(parent) is None and parent[0] in classes:
                    state = WAITING
                    parked[parent].append(obj)
                    if was != WAITING or head[NOTE]:
                        newly_parked.append(obj)
                    break
        if note or head[NOTE] or was >= FAILED:
            ledger.move(obj, head, state, note)
        elif state != was:
            counts[was] -= 1
            counts[state] += 1
            put(obj, (mid, op, refs, state, note, chain))
        if state == READY:
            (special if note or op != PUT else ready).append(obj)
        elif chain:
            ledger.outdated[obj] = None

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
        waiters.add(ledger, parked)
        arm(ledger, name, 0, (ledger.now, LOOK, 0, 0), newly_parked)
        everyone = list(itertools.chain.from_iterable(parked.values()))
        if len(newly_parked) < len(everyone):  # the others are suspected after their first look
            first_time = set(newly_parked)
            suspect(ledger, name, [obj for obj in everyone if obj not in first_time])
        if ledger.plan.has_priorities:
            for obj in everyone:
                promote(ledger, unmet(ledger, get(obj)), priority_of(ledger, obj))  # type: ignore[arg-type]
    if held:
        suspect(ledger, name, held)
        arm(ledger, name, _SECOND_THOUGHT, (ledger.now + _SECOND_THOUGHT, LOOK, 1, 0), seeking)
    if markers:  # last, since it may change other heads
        settle(ledger, markers, LEFT_OUT)


def _without_wait(ledger: Ledger, obj: Obj, head: Head) -> Note | None:
    note = head[NOTE] or {}
    if lists := waiters.beside_parents(note):
        waiters.leave(ledger, obj, [other for other in lists if other not in head[REFS]])
    return noted(note, due=None, stranger=None, watching=None, postponed=None) or None


def promote(ledger: Ledger, parents: Iterable[Obj], priority: int) -> None:
    """Makes parents, and those that they wait for, as urgent as a child that needs them."""
    todo = list(parents)
    while todo:
        if priority_of(ledger, obj := todo.pop()) >= priority:
            continue
        ledger.wanted.put(obj, priority)
        ledger.summary.awaited[obj[0]] = True  # so that its arrival clears the entry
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
        ledger.observer.settled(objs, heads, state)
    mids, ops, refs, states, notes, chains = zip(*heads)
    ledger.heads.remove_all(objs)
    if state == APPLIED:
        delivered.record(ledger, objs, mids, ops, refs)
    ledger.release_frames(mids)
    counts[state] += len(objs)
    tracked = ledger.summary.tracked
    if ops.count(PUT) == states.count(READY) == len(objs) and not (tracked or any(notes) or any(chains)):
        counts[READY] -= len(objs)
    else:
        for obj, head in zip(objs, heads):
            counts[head[STATE]] -= 1
            if head[OP] != PUT or head[STATE] != READY or head[CHAIN] or head[NOTE] or tracked:
                _after_unusual(ledger, obj, head, state)
    if state != SUPERSEDED and plan and plan.has_children and plan.is_filtered:
        left_out.note(ledger, {obj: head[MID] for obj, head in zip(objs, heads) if head[OP] == FILTERED})
    if name in ledger.summary.awaited:
        if state == APPLIED:
            wake(ledger, objs)
        elif state != SUPERSEDED and strangers.may_exist(ledger, name):
            wake_deletes(ledger, objs)


def wake_deletes(ledger: Ledger, strange: Iterable[Obj]) -> None:
    """Only those: a child that has given up on such an object has no reason to look again."""
    ledger.unplaced += [obj for each in strange for obj in waiters.of(ledger, each) if deletes.is_next(ledger, obj)]


def _after_unusual(ledger: Ledger, obj: Obj, head: Head, state: int) -> None:
    mid, op, refs, was, note, chain = head
    if was in (FAILED, ORPHANED):
        ledger.failed.put(mid, None)
    if state != APPLIED and was in (WAITING, ORPHANED):
        waiters.leave(ledger, obj, waiters.awaitable(head))
    elif note and "watching" in note:
        waiters.leave(ledger, obj, note["watching"])
    if op != PUT and state == APPLIED:
        ledger.present.put(obj, None)
        ledger.summary.deletes += 1
        if ledger.summary.has_memos:
            ledger.memos[obj] = None
    elif state != APPLIED and not chain and note and "had_row" in note and ledger.present.get(obj) is None:
        ledger.present.put(obj, note.get("maybe", ()))  # a resend is given up, and what it had doubted stands
    freed = []
    if chain:
        following, last, length = chain
        if state != APPLIED and (note or ledger.later.get(following)[2]):  # type: ignore[index]
            freed = deletes.hand_on(ledger, obj, head, following)
        next_op, next_refs, next_note, after = ledger.later.get(following)  # type: ignore[misc]
        ledger.later.put(following, None)
        rest = (after, last, length - 1) if after else None
        ledger.heads.put(obj, (following, next_op, next_refs, BEHIND, next_note, rest))
        ledger.unplaced.append(obj)
        if rest:
            ledger.outdated[obj] = None
    if op == DELETE and deletes.forget(ledger, obj, mid):
        wake(ledger, [obj])  # later children waited for this delete
    freed += deletes.let_go(ledger, mid, refs, note)
    if note and state == APPLIED:  # the target may have refused a parent's delete for this object's row
        freed += [up for up in note.get("held", ()) if (own := ledger.heads.get(up)) and "needs" in (own[NOTE] or ())]
    _look_at_freed(ledger, freed)


def _look_at_freed(ledger: Ledger, parents: Iterable[Obj]) -> None:
    for parent in parents:
        if (head := ledger.heads.get(parent)) and head[CHAIN]:
            ledger.outdated[parent] = None
        if head and deletes.is_next(ledger, parent):
            ledger.unplaced.append(parent)


def relink(ledger: Ledger, obj: Obj, head: Head, refs: Refs, note: Note) -> None:
    """Gives a head other parents."""
    mid, refs = head[MID], tuple(ref for ref in refs if ref != obj)
    waiters.leave(ledger, obj, head[REFS])
    if (plan := ledger.plan.classes.get(obj[0])) and plan.holds_parents:
        standing = (*note.get("held", ()), *(ledger.present.get(obj) or ()))
        note = noted(note, held=tuple(parent for parent in dict.fromkeys(standing) if parent not in refs) or None)
        if chain := head[CHAIN]:
            theirs = ledger.later.get(chain[0])[2] or {}  # type: ignore[index]
            deletes.hold_instead(ledger, obj, chain[0], (*theirs.get("held", ()), *refs), theirs.get("frees", ()))
    ledger.heads.put(obj, (mid, head[OP], refs, head[STATE], note, head[CHAIN]))
    deletes.hold(ledger, mid, refs, note)
    _look_at_freed(ledger, deletes.let_go(ledger, mid, head[REFS], head[NOTE]))


def wake(ledger: Ledger, parents: Sequence[Obj]) -> None:
    """Looks again at those that wait for these distinct objects. A long list is left to `wake_page`."""
    lists, wanted = ledger.waiters, ledger.wanted
    woken: list[Obj] = []
    records = list(map(lists.get, parents))
    for record in filter(None, records):
        woken += record[2:]
        if record[1]:
            ledger.chores.push(WAKING, record[1])
    lists.put_all(dict.fromkeys(itertools.compress(parents, records)))
    wanted.put_all(dict.fromkeys(filter(wanted.get, parents)))
    _wake_waiting(ledger, woken)


def wake_page(ledger: Ledger) -> None:
    page = ledger.chores.pop(WAKING)
    older, *children = ledger.pages.get(page)  # type: ignore[misc]
    ledger.pages.put(page, None)
    if older:
        ledger.chores.push(WAKING, older)
    _wake_waiting(ledger, children)


def _wake_waiting(ledger: Ledger, objs: list[Obj]) -> None:
    for obj, head in zip(objs, map(ledger.heads.get, objs)):
        if head and head[STATE] in (WAITING, ORPHANED):
            ledger.unplaced.append(obj)
        if head and head[CHAIN]:
            skip_again(ledger, obj, head)


def _skip_versions(ledger: Ledger, obj: Obj) -> None:
    """Under latest_wins, lets an object's later messages supersede its head."""
    plan, head = ledger.plan.classes.get(obj[0]), ledger.heads.get(obj)
    if not (plan and plan.latest_wins and head and head[CHAIN]) or obj in ledger.running:
        return
    choice = versions.choose(ledger, obj, head)
    while (head := ledger.heads.get(obj)) and head[MID] < choice.mid:
        settle(ledger, [obj], SUPERSEDED)
    if head and choice.lacking and head[STATE] in (WAITING, RETRYING, FAILED, ORPHANED):
        is_new = choice.lacking != (head[NOTE] or {}).get("watching")
        _watch(ledger, obj, head, choice.lacking)
        if is_new and any(not ledger.heads.get(parent) and parent[0] in ledger.coming for parent in choice.lacking):
            arm(ledger, obj[0], _SECOND_THOUGHT, (ledger.now + _SECOND_THOUGHT, SKIP, 0, 0), [obj])


def _watch(ledger: Ledger, obj: Obj, head: Head, parents: Refs) -> None:
    """Puts a stuck head on the lists of just these parents of its later versions."""
    note = head[NOTE] or {}
    if (before := note.get("watching", ())) != parents:
        own = (*head[REFS], note.get("needs"), note.get("stranger"))
        waiters.leave(ledger, obj, [parent for parent in before if parent not in parents and parent not in own])
        waiters.add(ledger, {parent: [obj] for parent in parents if parent not in before})
        ledger.annotate(obj, head[MID], watching=parents or None)


def skip_again(ledger: Ledger, obj: Obj, head: Head) -> None:
    _watch(ledger, obj, head, ())
    ledger.outdated[obj] = None
