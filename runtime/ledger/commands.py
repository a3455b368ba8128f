"""Orders that reach a ledger from outside its actor. They wait in the local pool, so none is lost or run twice."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from restante.runtime.ledger import asking, queueing, requests, timers, waiters
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.queues import Timer, TimerKind
from restante.runtime.ledger.readiness import classify, relink
from restante.runtime.ledger.records import Head, MessageRef, Objects
from restante.runtime.ledger.settling import settle
from restante.runtime.ledger.summary import ALL_CLASSES
from restante.runtime.ledger.transitions import DISCARDED, READY, RETRYING, RUNNABLE
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import Record, reader, replace
from restante.runtime.scheduling import pauses

# The stored tags. The record of operators' actions uses the same words.
HALT, ACCEPT, SWEEP, PAUSE, RESUME = "halt", "accept", "sweep", "pause", "resume"
RETRY, DISCARD, EDIT, LOSE, PRUNE = "retry", "discard", "edit", "lose", "prune"
HALT_ADVICE = (
    "Restore the matching backup, or go on from here with `restante resume APP --accept` and `resend` what the target "
    "lacks; a sync finds that by itself."
)


class Halt(Record, tag=HALT, frozen=True):
    """Stops all work, because the stores or the target have different pasts."""

    reason: str
    trusts_receipts: bool = False

    def obey(self, ledger: Ledger) -> None:
        summary = ledger.summary
        summary.trusts_receipts = self.trusts_receipts and (summary.trusts_receipts or not summary.halt)
        summary.halt = summary.halt or self.reason


class Accept(Record, tag=ACCEPT, frozen=True):
    """Lifts a halt.

    Receipts under a new pool id start from nothing, whatever the target holds. But only the old ones can say whether an
    open batch was committed, so they stay while there is one, unless they were found wrong.
    """

    pool_id: int

    def obey(self, ledger: Ledger) -> None:
        summary = ledger.summary
        if summary.halt and not (summary.trusts_receipts and ledger.batches):
            summary.pool_id, summary.serials = self.pool_id, {}
        summary.halt, summary.last_losses[ALL_CLASSES] = "", summary.seen_id


class Sweep(Record, tag=SWEEP, frozen=True):
    def obey(self, ledger: Ledger) -> None:
        timers.start_sweep(ledger)


class Pause(Record, tag=PAUSE, frozen=True):
    name: str = ALL_CLASSES

    def obey(self, ledger: Ledger) -> None:
        ledger.summary.paused[self.name] = True


class Resume(Record, tag=RESUME, frozen=True):
    name: str = ALL_CLASSES

    def obey(self, ledger: Ledger) -> None:
        summary = ledger.summary
        paused = ledger.plan.classes if ALL_CLASSES in summary.paused else summary.paused
        summary.paused = {other: True for other in paused if self.name not in (ALL_CLASSES, other)}
        summary.outage_pause = summary.rate_pause = pauses.Pause()
        summary.resumes += 1


class Retry(Record, tag=RETRY, frozen=True):
    """Starts the messages' attempts anew. With an `interval` they run one after another, from `delay` seconds on."""

    messages: Sequence[MessageRef]
    delay: float = 0
    interval: float = 0
    span: float = 0  # the seconds that all of an operator's retries take together

    def obey(self, ledger: Ledger) -> None:
        timed: dict[tuple[float, str], list[ObjectId]] = defaultdict(list)
        for count, (object_id, head) in enumerate(_stuck(ledger, self.messages)):
            due = ledger.now + round(self.delay + count * self.interval, 1) if self.interval else None
            note = replace(head.note, due=due, watching=(), attempts=0, crashes=0, waits=0, needs=None, locks=0)
            if note.is_in_doubt:
                note = replace(note, is_in_doubt=False, had_row=True)
            note = note.with_event(ledger.now, "retried by an operator")
            waiters.leave(ledger, object_id, waiters.awaitable(head))
            asking.forget_answers(ledger, object_id, head)
            ledger.move(object_id, head, READY if due is None else RETRYING, note)
            (ledger.to_classify if due is None else timed[due, object_id.name]).append(object_id)
        pause = math.nextafter(self.span, math.inf)  # no whole number, which would be the queue of locked messages
        for (due, name), object_ids in timed.items():
            queueing.start_timer(ledger, name, pause, Timer(due, TimerKind.RETRY), object_ids)


class Discard(Record, tag=DISCARD, frozen=True):
    messages: Sequence[MessageRef]

    def obey(self, ledger: Ledger) -> None:
        for object_id, _ in _stuck(ledger, self.messages):
            settle(ledger, [object_id], DISCARDED)


class Edit(Record, tag=EDIT, frozen=True):
    """Replaces a message's fields, and retries it."""

    object_id: ObjectId
    message_id: int
    frame: bytes
    parents: Objects

    def obey(self, ledger: Ledger) -> None:
        messages = [MessageRef(self.object_id, self.message_id)]
        for object_id, head in _stuck(ledger, messages):
            note = replace(head.note, edited=self.frame).with_event(ledger.now, "edited by an operator")
            relink(ledger, object_id, head, self.parents, note)
            requests.note_edited(ledger, object_id)
            Retry(messages).obey(ledger)


class Lose(Record, tag=LOSE, frozen=True):
    """Accounts for a frame that an operator gave up before it was admitted."""

    name: str
    count: int

    def obey(self, ledger: Ledger) -> None:
        ledger.discard_unadmitted(self.name, self.count)


class Prune(Record, tag=PRUNE, frozen=True):
    """Discards all messages of objects whose class is no longer routed here."""

    object_ids: Sequence[ObjectId]

    def obey(self, ledger: Ledger) -> None:
        for object_id in self.object_ids:
            if object_id.name not in ledger.plan.classes and object_id not in ledger.running:
                while ledger.heads.get(object_id):
                    settle(ledger, [object_id], DISCARDED)


Command = Halt | Accept | Sweep | Pause | Resume | Retry | Discard | Edit | Lose | Prune
read_commands = reader(list[Command])


def obey(ledger: Ledger, command: Command) -> None:
    command.obey(ledger)
    classify(ledger)


def _stuck(ledger: Ledger, messages: Sequence[MessageRef]) -> Iterator[tuple[ObjectId, Head]]:
    """Those that have not moved on since the operator looked."""
    for message in messages:
        head = ledger.heads.get(object_id := message.object_id)
        if head and head.message_id == message.message_id and head.state not in RUNNABLE:
            if object_id not in ledger.running:
                yield object_id, head
