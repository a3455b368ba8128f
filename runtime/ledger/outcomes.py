"""Takes a worker's report into the ledger. Taking the same report twice changes nothing."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from restante.runtime.faults.backoff import backoff
from restante.runtime.ledger import batches, delivered, timers, waiters
from restante.runtime.ledger.batches import Batch, Report, Trouble
from restante.runtime.ledger.failures import fail
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.lifecycle import (
    APPLIED,
    FAILED,
    LEFT_OUT,
    LOST,
    MID,
    NOTE,
    OP,
    ORPHANED,
    REFS,
    RETRYING,
    STATE,
    Head,
    Note,
    ObjectId,
    noted,
    title,
)
from restante.runtime.ledger.readiness import RETRY, arm, place, relink, settle, wake
from restante.runtime.messages.frames import FILTERED, PUT
from restante.runtime.scheduling.pauses import Pause

MAX_CRASHES = 3
_LOCKED_ROWS = 512
_LOCK_PAUSES = (0.25, 1, 2, 5)
_JITTER = (0.85, 0.95, 1.05, 1.15)  # few values, because each pause has a timer queue of its own
_MAY_BE_ANOTHERS = (batches.ERROR, batches.KNOTTED, batches.BLOCKED, batches.ABSENT, batches.BUSY)


def conclude(ledger: Ledger, report: Report) -> None:
    batch, summary = ledger.batches[report.batch], ledger.summary
    if report.serial:
        summary.serials[batch.worker_index] = max(report.serial, summary.serials.get(batch.worker_index, 0))
    if outage := report.outage:
        pause = Pause(outage.until, outage.seconds)
        if outage.resumes == summary.resumes and pause.ends(ledger.now) > summary.outage_pause.ends(ledger.now):
            summary.outage_pause = pause
        summary.outage_since, summary.outage = min(summary.outage_since or ledger.now, ledger.now), outage.reason
    elif report.is_final and report.seconds and not summary.outage_pause.holds(ledger.now):
        summary.outage_since, summary.outage = 0.0, ""

    if batch.kind == batches.LOOKUP:
        if report.is_final:
            ledger.close_batch(batch)
            _keep_results(ledger, report, dict(enumerate(batch.object_ids)))
            timers.after_lookup(ledger, batch, report)
        return
    troubles = report.troubles
    if report.memos or report.follow_ups:
        _keep_results(
            ledger,
            report,
            {
                message_id: object_id
                for message_id, object_id in zip(batch.message_ids, batch.object_ids)
                if message_id not in troubles
            },
        )
    if not troubles and not batch.ordered and batch.kind == batches.APPLY:
        ledger.close_batch(batch)
        _settle_applied(ledger, batch.object_ids)
    else:
        kept = [
            at
            for at, message_id in enumerate(batch.message_ids)
            if message_id in troubles and troubles[message_id].outcome == batches.RUNNING
        ]
        if len(kept) == len(batch.message_ids):
            return
        ledger.close_batch(batch)
        if kept:
            ledger.open_batch(
                batch._replace(
                    object_ids=[batch.object_ids[at] for at in kept], message_ids=[batch.message_ids[at] for at in kept]
                )
            )
        _conclude_each(ledger, batch, report)
    place(ledger)


def _keep_results(ledger: Ledger, report: Report, applied: dict[int, ObjectId]) -> None:
    """In the step that records the messages as applied, so that neither exists without the other."""
    memos, follow_ups = report.memos or {}, report.follow_ups or {}
    for message_id, object_id in applied.items():
        if message_id in memos:
            ledger.memos[object_id], ledger.summary.has_memos = memos[message_id], True
        ledger.follow_ups += follow_ups.get(message_id, ())


def _settle_applied(ledger: Ledger, object_ids: Sequence[ObjectId]) -> None:
    """A marker for which the target had no row counts as filtered."""
    if object_ids[0][0] in ledger.summary.unrecorded and ledger.heads.get(object_ids[0])[OP] != PUT:  # type: ignore[index]
        unknown = {
            object_id: None
            for object_id in object_ids
            if delivered.is_in_doubt(ledger, object_id, ledger.heads.get(object_id))
        }  # type: ignore[arg-type]
        if unknown:
            settle(ledger, list(unknown), LEFT_OUT)
            object_ids = [object_id for object_id in object_ids if object_id not in unknown]
    if object_ids:
        settle(ledger, object_ids, APPLIED)


def _conclude_each(ledger: Ledger, batch: Batch, report: Report) -> None:
    # An object's messages settle in order, so the batch is taken in rounds with one message of each object.
    rounds: dict[tuple[int, str], list[tuple[ObjectId, int]]] = defaultdict(list)
    seen: dict[ObjectId, int] = {}
    for object_id, message_id in zip(batch.object_ids, batch.message_ids):
        seen[object_id] = seen.get(object_id, -1) + 1
        rounds[seen[object_id], object_id[0]].append((object_id, message_id))
    returned: list[ObjectId] = []
    for _, messages in sorted(rounds.items(), key=lambda item: item[0]):
        heads = ledger.heads.get
        if applied := [
            object_id
            for object_id, message_id in messages
            if message_id not in report.troubles and (heads(object_id) or (0,))[0] == message_id
        ]:
            _settle_applied(ledger, applied)
        for object_id, message_id in messages:
            trouble = report.troubles.get(message_id)
            if trouble and batch.op == batches.CYCLES and trouble.outcome in _MAY_BE_ANOTHERS:
                ledger.annotate(object_id, message_id, cap=1)
                trouble = Trouble(batches.RETURNED)
            if trouble and trouble.outcome != batches.RUNNING and _take_trouble(ledger, object_id, message_id, trouble):
                returned.append(object_id)
    ledger.outdated.update(dict.fromkeys(returned))
    # A rider is woken by the one that it followed, although its own call may have failed since.
    others = [
        object_id
        for object_id in ledger.unplaced
        if (head := ledger.heads.get(object_id)) and head[STATE] not in (RETRYING, FAILED)
    ]
    ledger.unplaced = returned
    place(ledger, front=True)  # they had their turn once already
    ledger.unplaced = others


def _take_trouble(ledger: Ledger, object_id: ObjectId, message_id: int, trouble: Trouble) -> bool:
    """Returns whether the message can be placed again at once."""
    head = ledger.heads.get(object_id)
    outcome = trouble.outcome
    if head is None or head[MID] != message_id:
        if outcome != batches.RETURNED and (
            later := ledger.later.get(message_id)
        ):  # it rode along, and its call is undone
            cap = 1 if outcome in (batches.CRASHED, batches.ERROR) else None
            ledger.later.put(message_id, (*later[:2], noted(later[2], redelivered=True, cap=cap), later[3]))
        return False
    if head[OP] == FILTERED:  # children waited while the row was about to go
        wake(ledger, [object_id])
    if outcome == batches.MAYBE:
        ledger.move(object_id, head, head[STATE], noted(head[NOTE], redelivered=True))
    elif outcome in (batches.PASSED, batches.REFUSED):
        ledger.heads.put(object_id, (message_id, PUT if outcome == batches.PASSED else FILTERED, *head[2:]))
    elif outcome == batches.ABSENT:
        ledger.present.put(trouble.detail, None)
        if trouble.detail not in head[REFS]:  # its class was not routed here when the message was admitted
            relink(ledger, object_id, head, (*head[REFS], trouble.detail), head[NOTE] or {})
    elif outcome == batches.RELINKED:
        relink(ledger, object_id, head, trouble.detail[1], noted(head[NOTE], edited=trouble.detail[0]))
    elif outcome == batches.CRASHED:
        return _crashed(ledger, object_id, head, trouble)
    elif outcome in (batches.NEEDS, batches.BLOCKED):
        return _needs(ledger, object_id, head, trouble)
    elif outcome == batches.BUSY:
        locks = (head[NOTE] or {}).get("locks", 0) + 1
        pause = backoff(_LOCK_PAUSES, locks - 1)
        event = (ledger.now, trouble.error) if locks == 1 else None
        # A table's locked rows are found in one query, while each of a handler's calls has to wait for its lock.
        cap = _LOCKED_ROWS if (plan := ledger.plan.classes.get(object_id[0])) and plan.is_table else 1
        note = noted(head[NOTE], event, locks=locks, cap=cap, redelivered=True, **_described(trouble))
        _retry_after(ledger, object_id, head, pause, note)
        return False
    elif outcome == batches.KNOTTED:
        # A newer version of any member may undo the knot.
        others = [other for other in trouble.detail or () if other != object_id]
        waiters.add(ledger, {other: [object_id] for other in others})
        also = tuple(dict.fromkeys([*(head[NOTE] or {}).get("also", ()), *others])) or None
        fail(ledger, object_id, head, ORPHANED, also=also, **_described(trouble))
        return False
    elif outcome == batches.IN_DOUBT:
        fail(ledger, object_id, head, FAILED, is_in_doubt=True, **_described(trouble))
        return False
    elif outcome == batches.DROPPED:
        settle(ledger, [object_id], LOST)
        return False
    elif outcome == batches.ERROR:
        _raised(ledger, object_id, head, trouble)
        return False
    return True


def _described(trouble: Trouble) -> dict[str, Any]:
    return {"error": trouble.error, "kind": trouble.kind, "traceback": trouble.traceback or None}


def _raised(ledger: Ledger, object_id: ObjectId, head: Head, trouble: Trouble) -> None:
    attempts = (head[NOTE] or {}).get("attempts", 0) + 1
    changes = {**_described(trouble), "attempts": attempts, "redelivered": True}
    allowed, pauses = trouble.detail or (1, ())
    if attempts >= allowed:
        fail(ledger, object_id, head, FAILED, **changes)
        return
    pause = backoff(pauses, attempts - 1) * _JITTER[(head[MID] + attempts) % len(_JITTER)]
    _retry_after(ledger, object_id, head, pause, noted(head[NOTE], (ledger.now, trouble.error), **changes))


def _retry_after(ledger: Ledger, object_id: ObjectId, head: Head, pause: float, note: Note) -> None:
    due = ledger.now + pause
    ledger.move(object_id, head, RETRYING, noted(note, due=due))
    arm(ledger, object_id[0], pause, (due, RETRY, 0, 0), [object_id])
    ledger.outdated[object_id] = None


def _crashed(ledger: Ledger, object_id: ObjectId, head: Head, trouble: Trouble) -> bool:
    """Suspects run in ever smaller batches. Only a crash in a call of its own counts against a message."""
    alone = trouble.detail == 1
    crashes = (head[NOTE] or {}).get("crashes", 0) + alone
    if crashes >= MAX_CRASHES:
        changes = {**_described(trouble), "error": f"{trouble.error}, {crashes} times."}
        fail(ledger, object_id, head, FAILED, crashes=crashes, redelivered=True, **changes)
        return False
    event = (ledger.now, trouble.error) if alone else None
    note = noted(head[NOTE], event, crashes=crashes or None, cap=max(1, trouble.detail // 8), redelivered=True)
    ledger.move(object_id, head, head[STATE], note)
    return True


def _needs(ledger: Ledger, object_id: ObjectId, head: Head, trouble: Trouble) -> bool:
    # One that has no message here cannot be part of a cycle, and nothing else helps until it has.
    needed = min(trouble.detail, key=lambda other: ledger.heads.get(other) is not None)
    trouble = trouble._replace(error=trouble.error.replace("{}", title(needed), 1))
    is_news = (head[NOTE] or {}).get("needs") != needed
    also = tuple(other for other in trouble.detail if other != needed) or None
    event = (ledger.now, trouble.error) if is_news else None
    note = noted(head[NOTE], event, needs=needed, also=also, **_described(trouble))
    if is_news:
        note = noted(note, waits=None, is_rechecked=None)
        # The object may have been applied while the call ran, in which case nothing would wake the message.
        settled = ledger.heads.get(needed) is None
        if settled if trouble.outcome == batches.BLOCKED else ledger.present.get(needed) is not None:
            ledger.move(object_id, head, head[STATE], note)
            return True
    timers.wait_for(ledger, object_id, head, note)
    ledger.outdated[object_id] = None
    return False
