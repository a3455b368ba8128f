"""Decides whether a head may run or must wait, and what follows when one is settled."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from restante.runtime.ledger import deletes, delivered, left_out, strangers, versions, waiters
from restante.runtime.ledger.ledger import PAGE, Ledger
from restante.runtime.ledger.lifecycle import (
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
    ObjectId,
    Refs,
    noted,
)
from restante.runtime.ledger.parents import is_met, unmet
from restante.runtime.messages.frames import DELETE, FILTERED, PUT

LOOK, CHECK, RERUN, RETRY, SKIP, POLL = range(6)
"""Timers: look parents up; look for a cycle; call again a handler that waited; call again one that raised; see whether
a later version may supersede a stuck one by now; see whether the rows that have failed a delete are gone."""
WAKING = "waking"
_SECOND_THOUGHT = 1.0  # seconds, by which most waits have ended by themselves


def lane_of(ledger: Ledger, object_id: ObjectId, head: Head) -> tuple[str, int, int, int]:
    """The ready queue of a head: class, op, priority, and the cap on its batches or 0."""
    op, note = head[OP], head[NOTE]
    return (
        object_id[0],
        DELETE if op == FILTERED else op,
        priority_of(ledger, object_id),
        note.get("cap", 0) if note else 0,
    )


def priority_of(ledger: Ledger, object_id: ObjectId) -> int:
    plan = ledger.plan.classes.get(object_id[0])
    return max(plan.priority if plan else 1, ledger.wanted.get(object_id) or 0)


def arm(ledger: Ledger, name: str, pause: float, timer: tuple[Any, ...], object_ids: Sequence[ObjectId]) -> None:
    """Starts a timer, (due, kind, round, attempts used), for heads of one class. Equal pauses make a sorted queue."""
    heads = ledger.heads.get
    for start in range(0, len(object_ids), PAGE):
        page = tuple(object_ids[start : start + PAGE])
        message_ids = tuple([heads(object_id)[MID] for object_id in page])  # type: ignore[index]
        ledger.timers.push((name, pause, timer[1]), (*timer, page, message_ids))


def enqueue(ledger: Ledger, lane: Any, object_ids: Sequence[ObjectId], *, front: bool = False) -> None:
    starts = range(0, len(object_ids), PAGE)
    for start in reversed(starts) if front else starts:
        ledger.ready.push(lane, tuple(object_ids[start : start + PAGE]), front=front)


def suspect(ledger: Ledger, name: str, object_ids: Iterable[ObjectId], pause: float = 0) -> None:
    """Has these waiting heads searched for a cycle. One that nobody waits for is in none."""
    summary, plan = ledger.summary, ledger.plan.classes.get(name)
    if plan and (plan.cyclic or summary.has_needs or summary.tracked):
        heads = ((object_id, ledger.heads.get(object_id)) for object_id in object_ids)
        awaited = [
            object_id
            for object_id, head in heads
            if head and (ledger.waiters.get(object_id) or any(deletes.held_up_by(ledger, head)))
        ]
        arm(ledger, name, pause, (ledger.now + pause, CHECK, 0, 0), awaited)


def place(ledger: Ledger, *, front: bool = False) -> None:
    """Makes each unplaced head ready, or parks it on the first parent that it lacks."""
    while ledger.unplaced or ledger.outdated:
        while ledger.outdated:
            outdated, ledger.outdated = ledger.outdated, {}
            for object_id in outdated:
                _skip_versions(ledger, object_id)
        by_class: dict[str, list[ObjectId]] = defaultdict(list)
        for object_id in dict.fromkeys(ledger.unplaced):
            by_class[object_id[0]].append(object_id)
        ledger.unplaced = []
        for name, object_ids in by_class.items():
            place_class(ledger, name, object_ids, list(map(ledger.heads.get, object_ids)), front)


def place_class(
    ledger: Ledger, name: str, object_ids: list[ObjectId], heads: Collection[Head | None], front: bool = False
) -> None:
    """For distinct objects, with their heads. `place` has to follow."""
    get, put, running = ledger.heads.get, ledger.heads.put, ledger.running
    present = ledger.present.read_ahead(parent for head in heads if head for parent in head[REFS])
    classes, tracked, counts = ledger.plan.classes, ledger.summary.tracked, ledger.counts(name)
    if ledger.observer:
        ledger.observer.looked_at(object_ids)
    ready: list[ObjectId] = []
    special: list[ObjectId] = []
    newly_parked: list[ObjectId] = []
    markers: list[ObjectId] = []
    held: list[ObjectId] = []
    seeking: list[ObjectId] = []
    parked: dict[ObjectId, list[ObjectId]] = defaultdict(list)
    for object_id, head in zip(object_ids, heads):
        if head is None or object_id in running:
            continue
        message_id, op, refs, was, note, chain = head
        state = READY
        if note:
            note = _without_wait(ledger, object_id, head)
        if op != PUT:
            if op == FILTERED and not delivered.may_have_row(ledger, object_id, head):
                markers.append(object_id)
                continue
            if deletes.must_wait(ledger, object_id, head):
                state = WAITING
            elif stranger := strangers.awaited(ledger, object_id, head):
                state, note = WAITING, noted(note, stranger=stranger)
                waiters.add(ledger, {stranger: [object_id]})
                seeking += [object_id] * classes[stranger[0]].findable
            held += [object_id] * (state == WAITING)
        else:
            for parent in refs:
                # Until something is deleted, presence decides, which spares the common case a call.
                if (
                    not is_met(ledger, parent, message_id)
                    if tracked
                    else present(parent) is None and parent[0] in classes
                ):
                    state = WAITING
                    parked[parent].append(object_id)
                    if was != WAITING or head[NOTE]:
                        newly_parked.append(object_id)
                    break
        if note or head[NOTE] or was >= FAILED:
            ledger.move(object_id, head, state, note)
        elif state != was:
            counts[was] -= 1
            counts[state] += 1
            put(object_id, (message_id, op, refs, state, note, chain))
        if state == READY:
            (special if note or op != PUT else ready).append(object_id)
        elif chain:
            ledger.outdated[object_id] = None

    urgency = ledger.plan.urgency
    if name not in classes or classes[name].priority < urgency:
        special += ready  # any of them may have inherited a priority
    else:
        enqueue(ledger, (name, PUT, urgency, 0), ready, front=front)
    lanes = defaultdict(list)
    for object_id in special:
        lanes[lane_of(ledger, object_id, get(object_id))].append(object_id)  # type: ignore[arg-type]
    for lane, members in lanes.items():
        enqueue(ledger, lane, members, front=front)
    if parked:
        waiters.add(ledger, parked)
        arm(ledger, name, 0, (ledger.now, LOOK, 0, 0), newly_parked)
        everyone = list(itertools.chain.from_iterable(parked.values()))
        if len(newly_parked) < len(everyone):  # the others are suspected after their first look
            first_time = set(newly_parked)
            suspect(ledger, name, [object_id for object_id in everyone if object_id not in first_time])
        if ledger.plan.has_priorities:
            for object_id in everyone:
                promote(ledger, unmet(ledger, get(object_id)), priority_of(ledger, object_id))  # type: ignore[arg-type]
    if held:
        suspect(ledger, name, held)
        arm(ledger, name, _SECOND_THOUGHT, (ledger.now + _SECOND_THOUGHT, LOOK, 1, 0), seeking)
    if markers:  # last, since it may change other heads
        settle(ledger, markers, LEFT_OUT)


def _without_wait(ledger: Ledger, object_id: ObjectId, head: Head) -> Note | None:
    note = head[NOTE] or {}
    if lists := waiters.beside_parents(note):
        waiters.leave(ledger, object_id, [other for other in lists if other not in head[REFS]])
    return noted(note, due=None, stranger=None, watching=None, postponed=None) or None


def promote(ledger: Ledger, parents: Iterable[ObjectId], priority: int) -> None:
    """Makes parents, and those that they wait for, as urgent as a child that needs them."""
    todo = list(parents)
    while todo:
        if priority_of(ledger, object_id := todo.pop()) >= priority:
            continue
        ledger.wanted.put(object_id, priority)
        ledger.summary.awaited[object_id[0]] = True  # so that its arrival clears the entry
        head = ledger.heads.get(object_id)
        if head is None:
            ledger.summary.demand[object_id[0]] = max(priority, ledger.summary.demand.get(object_id[0], 0))
        elif head[STATE] == WAITING:
            todo += unmet(ledger, head)
        elif head[STATE] == READY and object_id not in ledger.running:
            enqueue(ledger, lane_of(ledger, object_id, head), [object_id])


def settle(ledger: Ledger, object_ids: Sequence[ObjectId], state: int) -> None:
    """Ends the heads of distinct objects of one class, and moves up what was behind or waiting for each."""
    name = object_ids[0][0]
    plan, counts = ledger.plan.classes.get(name), ledger.counts(name)
    heads: list[Head] = list(map(ledger.heads.get, object_ids))  # type: ignore[arg-type]
    if ledger.observer:
        ledger.observer.settled(object_ids, heads, state)
    message_ids, ops, refs, states, notes, chains = zip(*heads)
    ledger.heads.remove_all(object_ids)
    if state == APPLIED:
        delivered.record(ledger, object_ids, message_ids, ops, refs)
    ledger.release_frames(message_ids)
    counts[state] += len(object_ids)
    tracked = ledger.summary.tracked
    if ops.count(PUT) == states.count(READY) == len(object_ids) and not (tracked or any(notes) or any(chains)):
        counts[READY] -= len(object_ids)
    else:
        for object_id, head in zip(object_ids, heads):
            counts[head[STATE]] -= 1
            if head[OP] != PUT or head[STATE] != READY or head[CHAIN] or head[NOTE] or tracked:
                _after_unusual(ledger, object_id, head, state)
    if state != SUPERSEDED and plan and plan.has_children and plan.is_filtered:
        left_out.note(
            ledger, {object_id: head[MID] for object_id, head in zip(object_ids, heads) if head[OP] == FILTERED}
        )
    if name in ledger.summary.awaited:
        if state == APPLIED:
            wake(ledger, object_ids)
        elif state != SUPERSEDED and strangers.may_exist(ledger, name):
            wake_deletes(ledger, object_ids)


def wake_deletes(ledger: Ledger, strange: Iterable[ObjectId]) -> None:
    """Only those: a child that has given up on such an object has no reason to look again."""
    ledger.unplaced += [
        object_id for each in strange for object_id in waiters.of(ledger, each) if deletes.is_next(ledger, object_id)
    ]


def _after_unusual(ledger: Ledger, object_id: ObjectId, head: Head, state: int) -> None:
    message_id, op, refs, was, note, chain = head
    if was in (FAILED, ORPHANED):
        ledger.failed.put(message_id, None)
    if state != APPLIED and was in (WAITING, ORPHANED):
        waiters.leave(ledger, object_id, waiters.awaitable(head))
    elif note and "watching" in note:
        waiters.leave(ledger, object_id, note["watching"])
    if op != PUT and state == APPLIED:
        ledger.present.put(object_id, None)
        ledger.summary.deletes += 1
        if ledger.summary.has_memos:
            ledger.memos[object_id] = None
    elif state != APPLIED and not chain and note and "had_row" in note and ledger.present.get(object_id) is None:
        ledger.present.put(object_id, note.get("maybe", ()))  # a resend is given up, and what it had doubted stands
    freed = []
    if chain:
        following, last, length = chain
        if state != APPLIED and (note or ledger.later.get(following)[2]):  # type: ignore[index]
            freed = deletes.hand_on(ledger, object_id, head, following)
        next_op, next_refs, next_note, after = ledger.later.get(following)  # type: ignore[misc]
        ledger.later.put(following, None)
        rest = (after, last, length - 1) if after else None
        ledger.heads.put(object_id, (following, next_op, next_refs, BEHIND, next_note, rest))
        ledger.unplaced.append(object_id)
        if rest:
            ledger.outdated[object_id] = None
    if op == DELETE and deletes.forget(ledger, object_id, message_id):
        wake(ledger, [object_id])  # later children waited for this delete
    freed += deletes.let_go(ledger, message_id, refs, note)
    if note and state == APPLIED:  # the target may have refused a parent's delete for this object's row
        freed += [up for up in note.get("held", ()) if (own := ledger.heads.get(up)) and "needs" in (own[NOTE] or ())]
    _look_at_freed(ledger, freed)


def _look_at_freed(ledger: Ledger, parents: Iterable[ObjectId]) -> None:
    for parent in parents:
        if (head := ledger.heads.get(parent)) and head[CHAIN]:
            ledger.outdated[parent] = None
        if head and deletes.is_next(ledger, parent):
            ledger.unplaced.append(parent)


def relink(ledger: Ledger, object_id: ObjectId, head: Head, refs: Refs, note: Note) -> None:
    """Gives a head other parents."""
    message_id, refs = head[MID], tuple(ref for ref in refs if ref != object_id)
    waiters.leave(ledger, object_id, head[REFS])
    if (plan := ledger.plan.classes.get(object_id[0])) and plan.holds_parents:
        standing = (*note.get("held", ()), *(ledger.present.get(object_id) or ()))
        note = noted(note, held=tuple(parent for parent in dict.fromkeys(standing) if parent not in refs) or None)
        if chain := head[CHAIN]:
            theirs = ledger.later.get(chain[0])[2] or {}  # type: ignore[index]
            deletes.hold_instead(ledger, object_id, chain[0], (*theirs.get("held", ()), *refs), theirs.get("frees", ()))
    ledger.heads.put(object_id, (message_id, head[OP], refs, head[STATE], note, head[CHAIN]))
    deletes.hold(ledger, message_id, refs, note)
    _look_at_freed(ledger, deletes.let_go(ledger, message_id, head[REFS], head[NOTE]))


def wake(ledger: Ledger, parents: Sequence[ObjectId]) -> None:
    """Looks again at those that wait for these distinct objects. A long list is left to `wake_page`."""
    lists, wanted = ledger.waiters, ledger.wanted
    woken: list[ObjectId] = []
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


def _wake_waiting(ledger: Ledger, object_ids: list[ObjectId]) -> None:
    for object_id, head in zip(object_ids, map(ledger.heads.get, object_ids)):
        if head and head[STATE] in (WAITING, ORPHANED):
            ledger.unplaced.append(object_id)
        if head and head[CHAIN]:
            skip_again(ledger, object_id, head)


def _skip_versions(ledger: Ledger, object_id: ObjectId) -> None:
    """Under latest_wins, lets an object's later messages supersede its head."""
    plan, head = ledger.plan.classes.get(object_id[0]), ledger.heads.get(object_id)
    if not (plan and plan.latest_wins and head and head[CHAIN]) or object_id in ledger.running:
        return
    choice = versions.choose(ledger, object_id, head)
    while (head := ledger.heads.get(object_id)) and head[MID] < choice.message_id:
        settle(ledger, [object_id], SUPERSEDED)
    if head and choice.lacking and head[STATE] in (WAITING, RETRYING, FAILED, ORPHANED):
        is_new = choice.lacking != (head[NOTE] or {}).get("watching")
        _watch(ledger, object_id, head, choice.lacking)
        if is_new and any(not ledger.heads.get(parent) and parent[0] in ledger.coming for parent in choice.lacking):
            arm(ledger, object_id[0], _SECOND_THOUGHT, (ledger.now + _SECOND_THOUGHT, SKIP, 0, 0), [object_id])


def _watch(ledger: Ledger, object_id: ObjectId, head: Head, parents: Refs) -> None:
    """Puts a stuck head on the lists of just these parents of its later versions."""
    note = head[NOTE] or {}
    if (before := note.get("watching", ())) != parents:
        own = (*head[REFS], note.get("needs"), note.get("stranger"))
        waiters.leave(ledger, object_id, [parent for parent in before if parent not in parents and parent not in own])
        waiters.add(ledger, {parent: [object_id] for parent in parents if parent not in before})
        ledger.annotate(object_id, head[MID], watching=parents or None)


def skip_again(ledger: Ledger, object_id: ObjectId, head: Head) -> None:
    _watch(ledger, object_id, head, ())
    ledger.outdated[object_id] = None
