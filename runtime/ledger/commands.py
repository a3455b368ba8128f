"""Orders that reach a ledger from outside its actor. They wait in the local pool, so none is lost or run twice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from restante.runtime.ledger import timers, waiters
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.lifecycle import (
    DISCARDED,
    MID,
    NOTE,
    READY,
    RETRYING,
    STATE,
    WORDS,
    Head,
    ObjectId,
    Refs,
    noted,
)
from restante.runtime.ledger.readiness import RETRY as RETRY_TIMER
from restante.runtime.ledger.readiness import arm, place, relink, settle
from restante.runtime.scheduling.pauses import Pause

HALT, ACCEPT, SWEEP, PAUSE, RESUME = "halt", "accept", "sweep", "pause", "resume"
RETRY, DISCARD, EDIT, LOSE, PRUNE = "retry", "discard", "edit", "lose", "prune"
HALT_ADVICE = (
    "Restore the matching backup, or go on from here with `restante resume APP --accept` and `resend` what the target "
    "lacks; a sync finds that by itself."
)
Named = Sequence[tuple[ObjectId, int]]  # objects, each with the id of the message that the operator saw


def obey(ledger: Ledger, command: Sequence[Any]) -> None:
    verb, *arguments = command
    _VERBS[verb](ledger, *arguments)
    place(ledger)


def _halt(ledger: Ledger, reason: str, trusts_receipts: bool = False) -> None:
    summary = ledger.summary
    summary.trusts_receipts = trusts_receipts and (summary.trusts_receipts or not summary.halt)
    summary.halt = summary.halt or reason


def _accept(ledger: Ledger, pool_id: int) -> None:
    """Receipts under a new name start from nothing, whatever the target holds. But only the old ones can say whether
    an open batch was committed, so they stay while there is one, unless they were found wrong."""
    summary = ledger.summary
    if summary.halt and not (summary.trusts_receipts and ledger.batches):
        summary.pool_id, summary.serials = pool_id, {}
    summary.halt = ""


def _pause(ledger: Ledger, name: str) -> None:
    ledger.summary.paused[name] = True


def _resume(ledger: Ledger, name: str) -> None:
    paused = ledger.summary.paused
    others = [other for other in (ledger.plan.classes if "" in paused else paused) if name not in ("", other)]
    ledger.summary.paused = dict.fromkeys(others, True)
    ledger.summary.outage_pause = ledger.summary.rate_pause = Pause()
    ledger.summary.resumes += 1


def _stuck(ledger: Ledger, named: Named) -> Iterator[tuple[ObjectId, Head]]:
    """Those that have not moved on since the operator looked."""
    for object_id, message_id in named:
        head = ledger.heads.get(object_id)
        if head and head[MID] == message_id and WORDS[head[STATE]] != "queued" and object_id not in ledger.running:
            yield object_id, head


def _retry(ledger: Ledger, named: Named, delay: float = 0, interval: float = 0, span: float = 0) -> None:
    """Starts the messages' budgets anew. With an `interval` they run one after another, within `span` seconds."""
    timed: dict[tuple[float, str], list[ObjectId]] = defaultdict(list)
    for count, (object_id, head) in enumerate(_stuck(ledger, named)):
        due = ledger.now + round(delay + count * interval, 1) if interval else None
        budgets = dict.fromkeys(("attempts", "crashes", "waits", "needs", "locks"))
        note = noted(head[NOTE], (ledger.now, "retried by an operator"), due=due, watching=None, **budgets)
        if "is_in_doubt" in note:
            note = noted(note, is_in_doubt=None, had_row=True)
        waiters.leave(ledger, object_id, waiters.awaitable(head))
        ledger.move(object_id, head, READY if due is None else RETRYING, note)
        (ledger.unplaced if due is None else timed[due, object_id[0]]).append(object_id)
    for (due, name), object_ids in timed.items():
        arm(ledger, name, span, (due, RETRY_TIMER, 0, 0), object_ids)


def _discard(ledger: Ledger, named: Named) -> None:
    for object_id, _ in _stuck(ledger, named):
        settle(ledger, [object_id], DISCARDED)


def _edit(ledger: Ledger, object_id: ObjectId, message_id: int, frame: bytes, refs: Refs) -> None:
    for _, head in _stuck(ledger, [(object_id, message_id)]):
        note = noted(head[NOTE], (ledger.now, "edited by an operator"), edited=frame)
        relink(ledger, object_id, head, refs, note)
        _retry(ledger, [(object_id, message_id)])


def _lose(ledger: Ledger, name: str, count: int) -> None:
    """Accounts for a frame that an operator gave up."""
    ledger.counts(name)[DISCARDED] += count


def _prune(ledger: Ledger, object_ids: Sequence[ObjectId]) -> None:
    """Discards all messages of objects whose class is no longer routed here."""
    for object_id in object_ids:
        while (
            object_id[0] not in ledger.plan.classes and object_id not in ledger.running and ledger.heads.get(object_id)
        ):
            settle(ledger, [object_id], DISCARDED)


_VERBS: dict[str, Any] = {
    HALT: _halt,
    ACCEPT: _accept,
    SWEEP: timers.start_sweep,
    PAUSE: _pause,
    RESUME: _resume,
    RETRY: _retry,
    DISCARD: _discard,
    EDIT: _edit,
    LOSE: _lose,
    PRUNE: _prune,
}
