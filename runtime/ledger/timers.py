"""What happens when a timer fires.

Waiting is not failing. It has its own attempts, and they count only while the object that is waited for is not known to
be on its way.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from restante.runtime.faults.backoff import backoff
from restante.runtime.ledger import (
    asking,
    deletes,
    filtered_parents,
    lateness,
    newer_rows,
    possible_children,
    queueing,
    waiters,
    waking,
)
from restante.runtime.ledger.batches import FiredTimers, LookupBatch, Report
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.queues import Timer, TimerKind, TimerQueue
from restante.runtime.ledger.readiness import classify
from restante.runtime.ledger.records import FOUND, Head, Kind, Note
from restante.runtime.ledger.transitions import ORPHANED, READY, RETRYING, WAITING
from restante.runtime.messages.frames import PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace
from restante.runtime.scheduling.pauses import Pause
from restante.runtime.scheduling.plan import WaitBudget

HEADS_A_TURN = 1024
POLL_SECONDS = 10.0
_UNLIMITED = WaitBudget(attempts=2**31, pauses=(1,))


class Question(NamedTuple):
    """What fired timers want to ask the target."""

    object_ids: list[ObjectId]
    fired: FiredTimers


def queues(ledger: Ledger) -> list[TimerQueue]:
    """Those of a class that is paused, or no longer routed here, stand still like its messages."""
    return [queue for queue in ledger.timers.ends if ledger.is_active(queue.name)]


def due_at(ledger: Ledger, queue: TimerQueue) -> float:
    if queue in ledger.summary.sweep:
        return ledger.now
    return Pause(ledger.timers.peek(queue).due, queue.pause).ends(ledger.now) or ledger.now


def start_sweep(ledger: Ledger) -> None:
    """Fires the timers of all waiting messages now, for a drain. That uses none of their attempts."""
    waiting = (queue for queue in queues(ledger) if queue.kind not in (TimerKind.RETRY, TimerKind.EXPIRE))
    ledger.summary.sweep = {queue: ledger.timers.length(queue) for queue in waiting}


def pop(ledger: Ledger, queue: TimerQueue) -> Timer:
    sweep = ledger.summary.sweep
    if queue in sweep and (left := sweep.pop(queue) - 1):
        sweep[queue] = left
    return ledger.timers.pop(queue)


def fire(ledger: Ledger, queue: TimerQueue) -> Question | None:
    """Fires a queue's due timers. The answer to a question has to go to `after_lookup`."""
    due: list[Timer] = []
    size = 0
    while size < HEADS_A_TURN and queue in ledger.timers.ends and due_at(ledger, queue) <= ledger.now:
        due.append(timer := pop(ledger, queue))
        size += len(timer.object_ids)
    if queue.kind is TimerKind.LOOKUP:
        return _ask_for_parents(ledger, queue, due)
    if queue.kind is TimerKind.POLL:
        return _ask_about_deletes(ledger, queue, due)
    if queue.kind is TimerKind.COMPARE:
        object_ids = newer_rows.worth_asking_for(ledger, due)
        return Question(object_ids, FiredTimers(queue, ())) if object_ids else None
    if queue.kind in (TimerKind.ASK, TimerKind.EXPIRE):
        asking.fire(ledger, queue.name, due)
        return None
    for timer in due:
        if queue.kind is TimerKind.SUPERSEDE:
            for object_id in timer.object_ids:
                if head := ledger.heads.get(object_id):
                    waking.reconsider_versions(ledger, object_id, head)
        elif queue.kind is TimerKind.RETRY:
            ledger.to_classify += [object_id for object_id, _ in _live(ledger, timer)]
        else:
            for object_id, head in list(_live(ledger, timer)):
                _rerun(ledger, object_id, head, timer)
    classify(ledger)
    return None


def _live(ledger: Ledger, timer: Timer) -> Iterator[tuple[ObjectId, Head]]:
    """The heads that the timer still speaks for. One with `due` in its note obeys only the timer with that time."""
    state = RETRYING if timer.kind is TimerKind.RETRY else WAITING
    own_due = timer.due if timer.kind in (TimerKind.RETRY, TimerKind.RERUN) else None
    heads = map(ledger.heads.get, timer.object_ids)
    for object_id, message_id, head in zip(timer.object_ids, timer.message_ids, heads):
        if head and head.message_id == message_id and head.state is state and object_id not in ledger.running:
            if head.note.due == own_due:
                yield object_id, head


def _for_heads(timer: Timer, heads: dict[ObjectId, Head]) -> Timer:
    return replace(timer, object_ids=tuple(heads), message_ids=tuple([head.message_id for head in heads.values()]))


def _budget(ledger: Ledger, name: str, op: int) -> WaitBudget:
    if not (plan := ledger.plan.classes.get(name)):  # its route was removed while it ran
        return _UNLIMITED
    return (plan.put if op == PUT else plan.delete).wait_budget


# A message that waits for a declared parent.


def _ask_for_parents(ledger: Ledger, queue: TimerQueue, due: list[Timer]) -> Question | None:
    """The target may have had a parent before Restante came. Possible children are asked for in the same way."""
    wanted: dict[ObjectId, None] = {}
    left = []
    for timer in due:
        if live := dict(_live(ledger, timer)):
            left.append(_for_heads(timer, live))
            for object_id, head in live.items():
                for each in (object_id, child) if (child := head.note.possible_child) else ():
                    if possible_children.may_exist(ledger, each.name) and ledger.present.get(each) is None:
                        wanted[each] = None
            for head in live.values():
                # A delete that comes after the child waits for it, and so cannot outdate the answer.
                for parent in unmet(ledger, head):
                    if not deletes.precedes(ledger, parent, head.message_id):
                        wanted[parent] = None
    if object_ids := [object_id for object_id in wanted if _is_worth_asking_for(ledger, object_id)]:
        return Question(object_ids, FiredTimers(queue, left, ledger.summary.deletes))
    _count_attempts(ledger, queue, left)
    return None


def _is_worth_asking_for(ledger: Ledger, parent: ObjectId) -> bool:
    head = ledger.heads.get(parent)
    return ledger.plan.classes[parent.name].findable and not (head and head.state is READY)


def has_first_lookup_pending(ledger: Ledger, name: str) -> bool:
    in_hand = (batch.name for batch in ledger.batches.values() if isinstance(batch, LookupBatch))
    return TimerQueue(name, 0, TimerKind.LOOKUP) in ledger.timers.ends or name in in_hand


def after_lookup(ledger: Ledger, batch: LookupBatch, report: Report) -> None:
    queue, fired = batch.fired.queue, batch.fired.timers
    found = [batch.object_ids[at] for at in report.found]
    if queue.kind is TimerKind.POLL:
        _after_poll(ledger, queue.name, fired, set(found))
        return
    if queue.kind is TimerKind.COMPARE:
        newer_rows.after_lookup(ledger, batch, report)
        return
    not_absent = {*report.found, *report.unanswered}
    for at, object_id in enumerate(batch.object_ids):
        if at not in not_absent and possible_children.may_exist(ledger, object_id.name):
            if (head := ledger.heads.get(object_id)) and ledger.present.get(object_id) is None:
                ledger.set_note(object_id, head.message_id, replace(head.note, is_new=True))
                waking.wake_deletes(ledger, [object_id])
    found = [object_id for object_id in found if ledger.present.get(object_id) is None]
    counted = ledger.summary.counted
    if ledger.summary.deletes != batch.fired.deletes and any(object_id.name in counted for object_id in found):
        # The answer may be older than a delete. So it holds only for classes without deletes, and the rest ask again.
        for timer in fired:
            ledger.timers.push(TimerQueue(queue.name, 0, TimerKind.LOOKUP), replace(timer, due=ledger.now), front=True)
        fired, found = (), [object_id for object_id in found if object_id.name not in counted]
    ledger.present.put_all(dict.fromkeys(found, FOUND))
    waking.wake(ledger, found)
    classify(ledger)
    _count_attempts(ledger, queue, fired, {batch.object_ids[at] for at in report.unanswered})


def _ask_sources(ledger: Ledger, name: str, fired: Sequence[Timer], unsure: Container[ObjectId]) -> None:
    plan = ledger.plan.classes[name]
    if plan.put.wait_budget.asks and any(ledger.plan.classes[each].suppliers for each in (name, *plan.ancestors)):
        looks = [(timer.round, object_id, head) for timer in fired for object_id, head in _live(ledger, timer)]
        needs = [
            (head, parent, round_ >= asking.PATIENT_LOOKS)
            for round_, object_id, head in looks
            if (lacking := unmet(ledger, head))
            and not asking.fail_if_hopeless(ledger, object_id, head, head.note, lacking)
            for parent in lacking
        ]
        asking.for_parents(ledger, needs, unsure)


def _count_attempts(
    ledger: Ledger, queue: TimerQueue, fired: Sequence[Timer], unsure: Container[ObjectId] = ()
) -> None:
    """Starts the next timer for each head that still waits, or gives it up."""
    name = queue.name
    if name not in ledger.plan.classes:
        for timer in fired:
            ledger.timers.push(queue, timer)
        return
    budget = _budget(ledger, name, PUT)
    lateness.ask_for_rows(ledger, name, [each for timer in fired if timer.round for each, _ in _live(ledger, timer)], 0)
    # The check comes only after the first lookup, since a parent that was in the target already closes no cycle.
    first_time = (object_id for timer in fired if timer.round == 0 for object_id, _ in _live(ledger, timer))
    queueing.check_for_cycles(ledger, name, first_time)
    _ask_sources(ledger, name, fired, unsure)
    again: dict[tuple[float, Timer], list[ObjectId]] = defaultdict(list)
    for timer in fired:
        is_early = Pause(timer.due, queue.pause).holds(ledger.now)  # fired by a drain
        pause = backoff(budget.pauses, timer.round)
        for object_id, head in _live(ledger, timer):
            if is_early:
                again[queue.pause, Timer(timer.due, timer.kind, timer.round, timer.attempts)].append(object_id)
                continue
            if head.op != PUT and not _is_unanswered(ledger, head):  # whatever else it waits for wakes it
                continue
            absent = next((parent for parent in unmet(ledger, head) if not _is_coming(ledger, parent)), None)
            attempts = timer.attempts + bool(absent and timer.round)
            if absent and attempts >= budget.attempts:
                _give_up(ledger, object_id, head, absent, budget.attempts)
            else:
                again[pause, Timer(ledger.now + pause, TimerKind.LOOKUP, timer.round + 1, attempts)].append(object_id)
    for (pause, timer), object_ids in again.items():
        queueing.start_timer(ledger, name, pause, timer, object_ids)
    classify(ledger)


def _is_coming(ledger: Ledger, object_id: ObjectId) -> bool:
    return object_id.name in ledger.coming or _is_on_its_way(ledger, object_id)


def _is_on_its_way(ledger: Ledger, object_id: ObjectId) -> bool:
    request = ledger.requests.get(object_id) if ledger.summary.unanswered else None
    return ledger.heads.get(object_id) is not None or (request is not None and bool(request.awaited))


def _is_unanswered(ledger: Ledger, head: Head) -> bool:
    child = head.note.possible_child
    return child is not None and ledger.present.get(child) is None


def _give_up(ledger: Ledger, object_id: ObjectId, head: Head, absent: ObjectId, attempts: int) -> None:
    cause = "has been deleted" if lateness.is_gone(ledger, absent) else "has not arrived"
    if ledger.filtered_parents.get(absent):
        cause = "is left out by the route's filter"
    elif account := asking.account_of(ledger, absent):
        cause = account
    elif filtered_parents.may_be_forgotten(ledger, absent):
        cause += ", or was left out by the route's filter long ago"
    text = f"Its parent {absent.title} {cause} (looked for {attempts} times). It applies by itself if that comes."
    ledger.fail(object_id, head, ORPHANED, replace(head.note, error=text, kind=Kind.MISSING_PARENT))


# A message that waits for what its last call needed.


def wait_for(ledger: Ledger, object_id: ObjectId, head: Head, note: Note, needed: ObjectId) -> None:
    """Parks a message on that object, with a timer to call again.

    A delete names itself as needed when the rows in its way belong to no class.
    """
    budget = _budget(ledger, object_id.name, head.op)
    ledger.summary.has_needs = True
    if ledger.observer:
        ledger.observer.looked_at([object_id])
    if needed != object_id:
        waiters.add(ledger, {needed: [object_id]})
        queueing.inherit_priority(ledger, [needed], queueing.priority_of(ledger, object_id))
    if note.kind == Kind.MISSING_PARENT and needed != object_id and budget.asks:
        if asking.fail_if_hopeless(ledger, object_id, head, note, [needed]):
            return
        asking.for_parents(ledger, [(head, needed, head.note.needs == needed)])
    if note.waits < budget.attempts:
        _rerun_later(ledger, object_id, head, note, note.waits)
        return
    text = f"{note.error} (tried {budget.attempts} times)."
    if needed != object_id:
        text += " It applies by itself if a message changes that."
    elif note.kind == Kind.BLOCKED:
        text += " It applies by itself when they have gone."
        if not note.is_polled:
            _poll_later(ledger, object_id.name, [object_id])
            note = replace(note, is_polled=True)
    ledger.fail(object_id, head, ORPHANED, replace(note, error=text, waits=0))


def _rerun_later(ledger: Ledger, object_id: ObjectId, head: Head, note: Note, round_: int) -> None:
    pause = backoff(_budget(ledger, object_id.name, head.op).pauses, round_)
    timer = Timer(ledger.now + pause, TimerKind.RERUN, round_)
    ledger.move(object_id, head, WAITING, replace(note, due=timer.due))
    queueing.start_timer(ledger, object_id.name, pause, timer, [object_id])
    if note.needs and ledger.heads.get(note.needs):
        queueing.check_for_cycles(ledger, object_id.name, [object_id])


def _rerun(ledger: Ledger, object_id: ObjectId, head: Head, timer: Timer) -> None:
    note = head.note
    needed = note.needs or object_id
    if needed != object_id and _is_on_its_way(ledger, needed):  # so a call would be in vain
        _rerun_later(ledger, object_id, head, note, timer.round + 1)
        ledger.to_supersede[object_id] = None
        return
    if timer.due <= ledger.now and needed.name not in ledger.coming:
        ledger.set_note(object_id, head.message_id, replace(note, waits=note.waits + 1))
    ledger.to_classify.append(object_id)


# A delete that has failed for rows which no class has. No message will say when they go, so the target is polled.


def _poll_later(ledger: Ledger, name: str, object_ids: Sequence[ObjectId]) -> None:
    queueing.start_timer_after(ledger, name, POLL_SECONDS, TimerKind.POLL, object_ids)


def _still_failed(ledger: Ledger, fired: Sequence[Timer]) -> dict[ObjectId, Head]:
    failed = {}
    for timer in fired:
        for object_id, message_id in zip(timer.object_ids, timer.message_ids):
            if (head := ledger.heads.get(object_id)) and head.message_id == message_id:
                if head.state is ORPHANED and head.note.needs == object_id:
                    failed[object_id] = head
                else:
                    ledger.set_note(object_id, message_id, replace(head.note, is_polled=False))
    return failed


def _ask_about_deletes(ledger: Ledger, queue: TimerQueue, due: list[Timer]) -> Question | None:
    if failed := _still_failed(ledger, due):
        return Question(list(failed), FiredTimers(queue, [_for_heads(Timer(0, TimerKind.POLL), failed)]))
    return None


def _after_poll(ledger: Ledger, name: str, fired: Sequence[Timer], free: Container[ObjectId]) -> None:
    failed = list(_still_failed(ledger, fired))
    _poll_later(ledger, name, failed)
    ledger.to_classify += [object_id for object_id in failed if object_id in free]
    classify(ledger)
