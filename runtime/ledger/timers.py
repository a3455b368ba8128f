"""What happens when a timer fires. Waiting is not failing: it has its own attempts, which count only while the object
that is waited for is not known to be on its way."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any

from restante.runtime.faults.backoff import backoff
from restante.runtime.ledger import deletes, left_out, strangers, waiters
from restante.runtime.ledger.batches import LOOKUP, Batch, Report
from restante.runtime.ledger.failures import fail
from restante.runtime.ledger.ledger import FOUND, Ledger
from restante.runtime.ledger.lifecycle import (
    CHAIN,
    MID,
    NOTE,
    OP,
    ORPHANED,
    READY,
    RETRYING,
    STATE,
    WAITING,
    Head,
    Note,
    ObjectId,
    noted,
    title,
)
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.readiness import (
    LOOK,
    POLL,
    RERUN,
    RETRY,
    SKIP,
    arm,
    place,
    priority_of,
    promote,
    skip_again,
    suspect,
    wake,
    wake_deletes,
)
from restante.runtime.messages.frames import PUT
from restante.runtime.scheduling.pauses import Pause

Page = tuple[Any, ...]  # due, kind, round, attempts used, objects, their messages' ids
Queue = tuple[str, float, int]  # class, pause, kind
HEADS_A_TURN = 1024
POLL_SECONDS = 10.0


def queues(ledger: Ledger) -> list[Queue]:
    """Those of a class that is paused, or no longer routed here, stand still like its messages."""
    return [queue for queue in ledger.timers.ends if ledger.is_active(queue[0])]


def due_at(ledger: Ledger, queue: Queue) -> float:
    if queue in ledger.summary.sweep:
        return ledger.now
    return Pause(ledger.timers.peek(queue)[0], queue[1]).ends(ledger.now) or ledger.now


def start_sweep(ledger: Ledger) -> None:
    """Gives every waiting message a look now, which uses no attempt."""
    ledger.summary.sweep = {queue: ledger.timers.length(queue) for queue in queues(ledger) if queue[2] != RETRY}


def _live(ledger: Ledger, page: Page) -> Iterator[tuple[ObjectId, Head]]:
    """The heads that the timer still speaks for. One with `due` in its note obeys only the timer with that time."""
    due, kind, _, _, object_ids, message_ids = page
    state, own_due = RETRYING if kind == RETRY else WAITING, due if kind in (RETRY, RERUN) else None
    for object_id, message_id, head in zip(object_ids, message_ids, map(ledger.heads.get, object_ids)):
        if head and head[MID] == message_id and head[STATE] == state and object_id not in ledger.running:
            if (head[NOTE].get("due") if head[NOTE] else None) == own_due:
                yield object_id, head


def pop(ledger: Ledger, queue: Queue) -> Page:
    sweep = ledger.summary.sweep
    if queue in sweep and (left := sweep.pop(queue) - 1):
        sweep[queue] = left
    return ledger.timers.pop(queue)  # type: ignore[no-any-return]


def fire(ledger: Ledger, queue: Queue) -> tuple[list[ObjectId], Any]:
    """Fires a queue's due timers. Returns objects to look up in the target, and what `after_lookup` needs."""
    pages: list[Page] = []
    size = 0
    while size < HEADS_A_TURN and queue in ledger.timers.ends and due_at(ledger, queue) <= ledger.now:
        pages.append(pop(ledger, queue))
        size += len(pages[-1][4])
    if queue[2] == LOOK:
        return _to_look_up(ledger, queue, pages)
    if queue[2] == POLL:
        return _to_poll(ledger, queue, pages)
    if queue[2] == SKIP:
        for object_id in (object_id for page in pages for object_id in page[4]):
            if head := ledger.heads.get(object_id):
                skip_again(ledger, object_id, head)
    elif queue[2] == RETRY:
        ledger.unplaced += [object_id for page in pages for object_id, _ in _live(ledger, page)]
    else:
        for page in pages:
            for object_id, head in list(_live(ledger, page)):
                _rerun(ledger, object_id, head, page)
    place(ledger)
    return [], None


def _to_look_up(ledger: Ledger, queue: Queue, pages: list[Page]) -> tuple[list[ObjectId], Any]:
    wanted: dict[ObjectId, None] = {}
    left = []
    for page in pages:
        if live := list(_live(ledger, page)):
            left.append((*page[:4], [object_id for object_id, _ in live], [head[MID] for _, head in live]))
            pairs = (
                (object_id, head[NOTE]["stranger"])
                for object_id, head in live
                if head[NOTE] and "stranger" in head[NOTE]
            )
            strange = (object_id for pair in pairs for object_id in pair if strangers.may_exist(ledger, object_id[0]))
            wanted.update(
                {
                    object_id: None
                    for object_id in strange
                    if object_id[0] in ledger.plan.classes and ledger.present.get(object_id) is None
                }
            )
            # A delete that comes after the child waits for it, and so cannot outdate the answer.
            lacking = ((parent, head[MID]) for _, head in live for parent in unmet(ledger, head))
            wanted.update(
                {parent: None for parent, message_id in lacking if not deletes.precedes(ledger, parent, message_id)}
            )
    object_ids = [parent for parent in wanted if _worth_looking_up(ledger, parent)]
    if not object_ids:
        _count_attempts(ledger, queue, left)
    return object_ids, (queue, left, ledger.summary.deletes)


def _poll_later(ledger: Ledger, name: str, object_ids: Sequence[ObjectId]) -> None:
    """No message says which parent a handler's row from before had, so only the target can tell when it has gone."""
    arm(ledger, name, POLL_SECONDS, (ledger.now + POLL_SECONDS, POLL, 0, 0), object_ids)


def _still_failed(ledger: Ledger, pages: Sequence[Page]) -> list[ObjectId]:
    failed = []
    for object_id, message_id in (pair for page in pages for pair in zip(*page[4:])):
        if (head := ledger.heads.get(object_id)) and head[MID] == message_id:
            if head[STATE] == ORPHANED and (head[NOTE] or {}).get("needs") == object_id:
                failed.append(object_id)
            else:
                ledger.annotate(object_id, message_id, is_polled=None)
    return failed


def _to_poll(ledger: Ledger, queue: Queue, pages: list[Page]) -> tuple[list[ObjectId], Any]:
    object_ids = _still_failed(ledger, pages)
    return object_ids, (
        queue,
        [(0, POLL, 0, 0, object_ids, [ledger.heads.get(object_id)[MID] for object_id in object_ids])],
        0,
    )  # type: ignore[index]


def _after_poll(ledger: Ledger, name: str, pages: Sequence[Page], free: Container[ObjectId]) -> None:
    failed = _still_failed(ledger, pages)
    _poll_later(ledger, name, failed)
    ledger.unplaced += [object_id for object_id in failed if object_id in free]
    place(ledger)


def _worth_looking_up(ledger: Ledger, parent: ObjectId) -> bool:
    head = ledger.heads.get(parent)
    return ledger.plan.classes[parent[0]].findable and not (head and head[STATE] == READY)


def has_first_look_pending(ledger: Ledger, name: str) -> bool:
    in_hand = (batch.name for batch in ledger.batches.values() if batch.kind == LOOKUP)
    return (name, 0, LOOK) in ledger.timers.ends or name in in_hand


def after_lookup(ledger: Ledger, batch: Batch, report: Report) -> None:
    queue, pages, deletes_before = batch.extra
    if queue[2] == POLL:
        _after_poll(ledger, queue[0], pages, {batch.object_ids[at] for at in report.found})
        return
    found, unsure = report.found, {*report.found, *report.unanswered}
    for object_id in (
        object_id
        for at, object_id in enumerate(batch.object_ids)
        if at not in unsure and strangers.may_exist(ledger, object_id[0])
    ):
        if (head := ledger.heads.get(object_id)) and ledger.present.get(object_id) is None:
            ledger.annotate(object_id, head[MID], is_new=True)
            wake_deletes(ledger, [object_id])
    object_ids = [
        object_id for object_id in (batch.object_ids[at] for at in found) if ledger.present.get(object_id) is None
    ]
    if object_ids and ledger.summary.deletes != deletes_before:
        # The answer may be older than a delete. Only what a delete cannot have touched is believed.
        tracked = ledger.summary.tracked
        if any(object_id[0] in tracked for object_id in object_ids):
            for page in pages:
                ledger.timers.push((queue[0], 0, LOOK), (ledger.now, *page[1:]), front=True)
            pages, object_ids = (), [object_id for object_id in object_ids if object_id[0] not in tracked]
    ledger.present.put_all(dict.fromkeys(object_ids, FOUND))
    wake(ledger, object_ids)
    place(ledger)
    _count_attempts(ledger, queue, pages)


def _is_coming(ledger: Ledger, object_id: ObjectId) -> bool:
    return object_id[0] in ledger.coming or ledger.heads.get(object_id) is not None


def _defer(ledger: Ledger, name: str, op: int) -> tuple[int, tuple[float, ...]]:
    plan = ledger.plan.classes.get(name)
    return plan.defer[op != PUT] if plan else (2**31, (1,))  # its route was removed while it ran


def _count_attempts(ledger: Ledger, queue: Queue, pages: Sequence[Page]) -> None:
    name = queue[0]
    if name not in ledger.plan.classes:
        for page in pages:
            ledger.timers.push(queue, page)
        return
    attempts, pauses = _defer(ledger, name, PUT)
    # Only now: a parent that was in the target already closes no cycle.
    suspect(ledger, name, (object_id for page in pages if page[2] == 0 for object_id, _ in _live(ledger, page)))
    again: dict[tuple[float, tuple[Any, ...]], list[ObjectId]] = defaultdict(list)
    for page in pages:
        due, _, round_, used = page[:4]
        for object_id, head in _live(ledger, page):
            if Pause(due, queue[1]).holds(ledger.now):  # a drain's look, ahead of time
                again[queue[1], page[:4]].append(object_id)
                continue
            if head[OP] != PUT and not _is_unanswered(ledger, head):  # whatever else it waits for wakes it
                continue
            absent = [parent for parent in unmet(ledger, head) if not _is_coming(ledger, parent)]
            now_used = used + bool(absent and round_)
            if now_used >= attempts:
                _give_up(ledger, object_id, head, absent[0], attempts)
            else:
                pause = backoff(pauses, round_)
                again[pause, (ledger.now + pause, LOOK, round_ + 1, now_used)].append(object_id)
    for (pause, timer), object_ids in again.items():
        arm(ledger, name, pause, timer, object_ids)
    place(ledger)


def _is_unanswered(ledger: Ledger, head: Head) -> bool:
    stranger = (head[NOTE] or {}).get("stranger")
    return stranger is not None and ledger.present.get(stranger) is None


def _give_up(ledger: Ledger, object_id: ObjectId, head: Head, absent: ObjectId, attempts: int) -> None:
    cause = "has not arrived"
    if ledger.left_out.get(absent):
        cause = "is left out by the route's filter"
    elif left_out.may_be_forgotten(ledger, absent):
        cause += ", or was left out by the route's filter long ago"
    text = f"Its parent {title(absent)} {cause} (looked for {attempts} times). It applies by itself if that comes."
    fail(ledger, object_id, head, ORPHANED, error=text, kind="MissingParent")


def wait_for(ledger: Ledger, object_id: ObjectId, head: Head, note: Note, round_: int | None = None) -> None:
    """Parks a message on the object that its last call needed, with a timer to call again."""
    attempts, pauses = _defer(ledger, object_id[0], head[OP])
    waits = note.get("waits", 0)
    if ledger.observer:
        ledger.observer.looked_at([object_id])
    if round_ is None:
        ledger.summary.has_needs = True
        if note["needs"] != object_id:  # which stands for a row of a table that no class has
            waiters.add(ledger, {note["needs"]: [object_id]})
            promote(ledger, [note["needs"]], priority_of(ledger, object_id))
        if waits >= attempts:
            text = f"{note['error']} (tried {attempts} times)."
            if note["needs"] != object_id:
                text += " It applies by itself if a message changes that."
            elif note["kind"] == "Blocked":
                text += " It applies by itself when they have gone."
                if "is_polled" not in note:
                    _poll_later(ledger, object_id[0], [object_id])
                    note = noted(note, is_polled=True)
            fail(ledger, object_id, (*head[:4], note, head[CHAIN]), ORPHANED, error=text, waits=None)
            return
    pause = backoff(pauses, round_ or waits)
    ledger.move(object_id, head, WAITING, noted(note, due=ledger.now + pause))
    arm(ledger, object_id[0], pause, (ledger.now + pause, RERUN, round_ or waits, 0), [object_id])
    if ledger.heads.get(note["needs"]):
        suspect(ledger, object_id[0], [object_id])


def _rerun(ledger: Ledger, object_id: ObjectId, head: Head, page: Page) -> None:
    note: Note = head[NOTE]  # type: ignore[assignment]
    if ledger.heads.get(note["needs"]) and note["needs"] != object_id:
        wait_for(ledger, object_id, head, note, page[2] + 1)
        return
    if page[0] <= ledger.now and note["needs"][0] not in ledger.coming:
        ledger.move(object_id, head, WAITING, noted(note, waits=note.get("waits", 0) + 1))
    ledger.unplaced.append(object_id)
