"""Takes a worker's report into the ledger. An interim report may be taken again, and then changes nothing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import assert_never

from restante.runtime.faults.backoff import backoff
from restante.runtime.ledger import delivered, outcomes, queueing, timers, waiters, waking
from restante.runtime.ledger.batches import SEVERAL_CYCLES, ApplyBatch, LookupBatch, MessageBatch, Report
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.outcomes import Outcome
from restante.runtime.ledger.queues import TimerKind
from restante.runtime.ledger.readiness import classify, relink
from restante.runtime.ledger.records import Head, Note
from restante.runtime.ledger.settling import settle, settle_outdated
from restante.runtime.ledger.transitions import APPLIED, FAILED, FILTERED_OUT, LOST, ORPHANED, RETRYING
from restante.runtime.messages.frames import FILTERED, PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace
from restante.runtime.scheduling.pauses import Pause

MAX_CRASHES = 3
_LOCKED_ROWS = 512
_LOCK_PAUSES = (0.25, 1, 2, 5)
_JITTER = (0.85, 0.95, 1.05, 1.15)  # few values, because each pause has a timer queue of its own
_ONE_ATTEMPT = outcomes.RetryBudget(attempts=1, pauses=())
# In a batch of several cycles, any of these may be another cycle's fault.
_SHARED = (outcomes.Raised, outcomes.CycleRefused, outcomes.Blocked, outcomes.ParentAbsent, outcomes.Locked)


def conclude(ledger: Ledger, report: Report) -> None:
    batch, summary = ledger.batches[report.batch_id], ledger.summary
    if report.serial:
        summary.serials[batch.worker_index] = max(report.serial, summary.serials.get(batch.worker_index, 0))
    _note_outage(ledger, report)
    if isinstance(batch, LookupBatch):
        if report.is_final:
            ledger.close_batch(batch)
            _keep_results(ledger, report, dict(enumerate(batch.object_ids)))
            timers.after_lookup(ledger, batch, report)
        return
    if report.memos or report.follow_ups:
        messages = zip(batch.message_ids, batch.object_ids)
        _keep_results(ledger, report, {each: object_id for each, object_id in messages if each not in report.outcomes})
    if not report.outcomes and not batch.ordered and isinstance(batch, ApplyBatch):
        ledger.close_batch(batch)
        _settle_applied(ledger, batch.name, batch.object_ids)
    else:
        running = report.still_running
        kept = [at for at, message_id in enumerate(batch.message_ids) if message_id in running]
        if len(kept) == len(batch.message_ids):
            return
        ledger.close_batch(batch)
        if kept:
            object_ids, message_ids = [batch.object_ids[at] for at in kept], [batch.message_ids[at] for at in kept]
            ledger.open_batch(replace(batch, object_ids=object_ids, message_ids=message_ids))
        _conclude_each(ledger, batch, report)
    classify(ledger)


def _note_outage(ledger: Ledger, report: Report) -> None:
    summary, now = ledger.summary, ledger.now
    if outage := report.outage:
        pause = Pause(outage.until, outage.seconds)
        if outage.resumes == summary.resumes and pause.ends(now) > summary.outage_pause.ends(now):
            summary.outage_pause = pause
        summary.outage_since, summary.outage = min(summary.outage_since or now, now), outage.reason
    elif report.is_final and report.seconds and not summary.outage_pause.holds(now):
        summary.outage_since, summary.outage = 0.0, ""


def _keep_results(ledger: Ledger, report: Report, applied: Mapping[int, ObjectId]) -> None:
    """Memos and follow-ups commit in the step that records their messages as applied, so neither exists alone."""
    memos, follow_ups = report.memos or {}, report.follow_ups or {}
    for message_id, object_id in applied.items():
        if message_id in memos:
            ledger.effects.memos[object_id], ledger.summary.has_memos = memos[message_id], True
        ledger.effects.follow_ups += follow_ups.get(message_id, ())


def _settle_applied(ledger: Ledger, name: str, object_ids: Sequence[ObjectId]) -> None:
    """A marker in doubt is reported as applied only if the target had no row. That counts as filtered."""
    if ledger.heads.require(next(iter(object_ids))).op != PUT:
        heads = zip(object_ids, ledger.heads.require_all(object_ids))
        if rowless := {each: None for each, head in heads if delivered.is_in_doubt(ledger, each, head)}:
            settle(ledger, list(rowless), FILTERED_OUT)
            object_ids = [object_id for object_id in object_ids if object_id not in rowless]
    if object_ids:
        settle(ledger, object_ids, APPLIED)


def _conclude_each(ledger: Ledger, batch: MessageBatch, report: Report) -> None:
    # An object's messages settle in order, so the batch is taken in rounds with one message of each object.
    rounds: dict[tuple[int, str], dict[ObjectId, int]] = defaultdict(dict)  # by round and class
    seen: dict[ObjectId, int] = {}
    for object_id, message_id in zip(batch.object_ids, batch.message_ids):
        seen[object_id] = round_ = seen.get(object_id, -1) + 1
        rounds[round_, object_id.name][object_id] = message_id
    returned: list[ObjectId] = []
    for (_, name), messages in sorted(rounds.items()):
        if applied := [
            object_id
            for object_id, message_id in messages.items()
            if message_id not in report.outcomes
            and (head := ledger.heads.get(object_id))
            and head.message_id == message_id
        ]:
            _settle_applied(ledger, name, applied)
        for object_id, message_id in messages.items() if report.outcomes else ():
            outcome = report.outcomes.get(message_id)
            if batch.op == SEVERAL_CYCLES and isinstance(outcome, _SHARED):
                ledger.set_note(object_id, message_id, replace(ledger.heads.require(object_id).note, cap=1))
                outcome = outcomes.NOT_STARTED
            if outcome and _take_outcome(ledger, object_id, message_id, outcome):
                returned.append(object_id)
    ledger.to_supersede.update(dict.fromkeys(returned))
    # A chained message is woken by the one that it followed, although its own call may have failed since.
    others = [
        object_id
        for object_id in ledger.to_classify
        if (head := ledger.heads.get(object_id)) and head.state not in (RETRYING, FAILED)
    ]
    ledger.to_classify = returned
    classify(ledger, front=True)  # they have had their turn once already
    ledger.to_classify = others


def _take_outcome(ledger: Ledger, object_id: ObjectId, message_id: int, outcome: Outcome) -> bool:
    """Returns whether the message can be classified again at once."""
    if isinstance(outcome, outcomes.StillRunning):
        return False
    head = ledger.heads.get(object_id)
    if head is None or head.message_id != message_id:
        if not isinstance(outcome, outcomes.NotStarted) and (version := ledger.queued.get(message_id)):
            # It was chained behind a message that was not applied, so its own call is undone.
            cap = 1 if isinstance(outcome, outcomes.Crashed | outcomes.Raised) else 0
            ledger.set_note(object_id, message_id, replace(version.note, redelivered=True, cap=cap))
        return False
    if head.op == FILTERED:  # children waited while the row was about to go
        waking.wake(ledger, [object_id])
    match outcome:
        case outcomes.NotStarted():
            pass
        case outcomes.MayHaveRun():
            ledger.move(object_id, head, head.state, replace(head.note, redelivered=True))
        case outcomes.PassedFilter():
            ledger.set_op(object_id, PUT)
        case outcomes.FailedFilter():
            ledger.set_op(object_id, FILTERED)
        case outcomes.ParentAbsent(parent=parent):
            ledger.present.put(parent, None)
            if parent not in head.parents:  # its class was not routed here when the message was admitted
                relink(ledger, object_id, head, (*head.parents, parent), head.note)
        case outcomes.Relinked(revision=revision):
            relink(ledger, object_id, head, revision.parents, replace(head.note, edited=revision.frame))
        case outcomes.Crashed():
            return _after_crash(ledger, object_id, head, outcome)
        case outcomes.NeedsObjects() | outcomes.Blocked():
            return _after_need(ledger, object_id, head, outcome)
        case outcomes.Raised():
            _after_error(ledger, object_id, head, outcome)
            return False
        case outcomes.Locked():
            _after_lock(ledger, object_id, head, outcome)
            return False
        case outcomes.CycleRefused():
            _after_refusal(ledger, object_id, head, outcome)
            return False
        case outcomes.RowInDoubt():
            ledger.fail(object_id, head, FAILED, replace(_described(head.note, outcome), is_in_doubt=True))
            return False
        case outcomes.Outdated():
            settle_outdated(ledger, object_id, outcome.row_version)
            return False
        case outcomes.Lost():
            settle(ledger, [object_id], LOST)
            return False
        case _:
            assert_never(outcome)
    return True


def _described(note: Note, outcome: Outcome) -> Note:
    return replace(note, error=outcome.error, kind=outcome.kind, traceback=outcome.traceback)


def _after_error(ledger: Ledger, object_id: ObjectId, head: Head, raised: outcomes.Raised) -> None:
    note = replace(_described(head.note, raised), attempts=head.note.attempts + 1, redelivered=True)
    budget = raised.budget or _ONE_ATTEMPT
    if note.attempts >= budget.attempts:
        ledger.fail(object_id, head, FAILED, note)
        return
    pause = backoff(budget.pauses, note.attempts - 1) * _JITTER[(head.message_id + note.attempts) % len(_JITTER)]
    _retry_after(ledger, object_id, head, pause, note.with_event(ledger.now, raised.error))


def _after_lock(ledger: Ledger, object_id: ObjectId, head: Head, locked: outcomes.Locked) -> None:
    # A table's locked rows are found in one query, while each of a handler's calls has to wait for its own lock.
    cap = _LOCKED_ROWS if (plan := ledger.plan.classes.get(object_id.name)) and plan.is_table else 1
    earlier = head.note.locks
    note = replace(_described(head.note, locked), locks=earlier + 1, cap=cap, redelivered=True)
    if not earlier:
        note = note.with_event(ledger.now, locked.error)
    _retry_after(ledger, object_id, head, backoff(_LOCK_PAUSES, earlier), note)


def _retry_after(ledger: Ledger, object_id: ObjectId, head: Head, pause: float, note: Note) -> None:
    ledger.move(object_id, head, RETRYING, replace(note, due=ledger.now + pause))
    queueing.start_timer_after(ledger, object_id.name, pause, TimerKind.RETRY, [object_id])
    ledger.to_supersede[object_id] = None


def _after_refusal(ledger: Ledger, object_id: ObjectId, head: Head, refused: outcomes.CycleRefused) -> None:
    """A newer version of any member may make the cycle acceptable, so the head waits for them all."""
    others = tuple(other for other in refused.members or () if other != object_id)
    waiters.add(ledger, {other: [object_id] for other in others})
    also_needs = tuple(dict.fromkeys(head.note.also_needs + others))
    ledger.fail(object_id, head, ORPHANED, replace(_described(head.note, refused), also_needs=also_needs))


def _after_crash(ledger: Ledger, object_id: ObjectId, head: Head, crashed: outcomes.Crashed) -> bool:
    """Suspects run in ever smaller batches. Only a crash in a call of its own counts against a message."""
    was_alone = crashed.suspects == 1
    note = replace(head.note, crashes=head.note.crashes + was_alone, redelivered=True)
    if note.crashes >= MAX_CRASHES:
        text = f"{crashed.error}, {note.crashes} times."
        ledger.fail(object_id, head, FAILED, replace(_described(note, crashed), error=text))
        return False
    if was_alone:
        note = note.with_event(ledger.now, crashed.error)
    ledger.move(object_id, head, head.state, replace(note, cap=max(1, crashed.suspects // 8)))
    return True


def _after_need(
    ledger: Ledger, object_id: ObjectId, head: Head, need: outcomes.NeedsObjects | outcomes.Blocked
) -> bool:
    # An object with no message here goes first: it cannot be part of a cycle, and nothing else helps until it has one.
    needed = min(need.objects, key=lambda other: ledger.heads.get(other) is not None)
    also_needs = tuple(other for other in need.objects if other != needed)
    text = need.error.replace("{}", needed.title, 1)
    note = replace(_described(head.note, need), error=text, needs=needed, also_needs=also_needs)
    if needed != head.note.needs:
        note = replace(note, waits=0, is_rechecked=False).with_event(ledger.now, text)
        # The object may have changed while the call ran, in which case nothing would wake the message.
        if isinstance(need, outcomes.Blocked):
            may_have_changed = ledger.heads.get(needed) is None
        else:
            may_have_changed = ledger.present.get(needed) is not None
        if may_have_changed:
            ledger.move(object_id, head, head.state, note)
            return True
    timers.wait_for(ledger, object_id, head, note, needed)
    ledger.to_supersede[object_id] = None
    return False
