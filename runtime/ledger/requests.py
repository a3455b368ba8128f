"""The ledger's record of the parents that it has asked their sources for. `asking` asks, and `replies` takes answers.

Invariants:
- An object has one request, however many children wait for it.
- Any published message of the object ends its request. So a reply that is older than such a message is never applied.
  A bar outlasts one that is superseded, and the `digest` of an object with `once=` outlasts a delete.
- A request has one valid timer, the one with its `due`, unless it is kept for ever.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.queues import PAGE, Timer, TimerKind, TimerQueue
from restante.runtime.ledger.records import Head, Request
from restante.runtime.ledger.transitions import APPLIED, DISCARDED, LOST, State
from restante.runtime.messages.frames import DELETE, PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace

DAY = 86400.0


def put_all(ledger: Ledger, name: str, requests: Mapping[ObjectId, Request | None]) -> None:
    """For objects of one class. None removes a request."""
    summary = ledger.summary
    old, new = list(filter(None, map(ledger.requests.get, requests))), list(filter(None, requests.values()))
    unanswered = sum(bool(each.awaited) for each in new) - sum(bool(each.awaited) for each in old)
    for counts, change in ((summary.requests, len(new) - len(old)), (summary.unanswered, unanswered)):
        if count := counts.pop(name, 0) + change:
            counts[name] = count
    ledger.requests.put_all(requests)


def put_timed(ledger: Ledger, name: str, requests: Mapping[ObjectId, Request], pause: float, kind: TimerKind) -> None:
    """Stores requests with a new timer, which makes their earlier one void."""
    due, object_ids = ledger.now + pause, list(requests)
    put_all(ledger, name, {object_id: replace(request, due=due) for object_id, request in requests.items()})
    for start in range(0, len(object_ids), PAGE):
        page = tuple(object_ids[start : start + PAGE])
        ledger.timers.push(TimerQueue(name, pause, kind), Timer(due, kind, object_ids=page))


def note_settled(ledger: Ledger, object_ids: Sequence[ObjectId], heads: Sequence[Head], state: State) -> None:
    """Bars a fetch from undoing a delete, an operator's discard, or the loss of a message that must not run twice.

    A program may publish a delete before its former stops finding the object. A table's delete is read from the table.
    """
    name = next(iter(object_ids)).name
    plan, lasts = ledger.plan.classes[name], (pair for pair in zip(object_ids, heads) if not pair[1].queue)
    if state in (DISCARDED, LOST):
        absent = (each for each, head in lasts if head.op == PUT and ledger.present.get(each) is None)
        _bar_for_ever(ledger, name, absent, state)
    elif state is APPLIED and plan.has_former and (plan.has_children or name in ledger.summary.awaited):
        deleted = [each for each, head in lasts if head.op == DELETE]
        if plan.is_once:
            _bar_for_ever(ledger, name, deleted, state)
        elif deleted:
            bar = Request(barred_by=APPLIED, kept_until=ledger.now + DAY)
            put_timed(ledger, name, dict.fromkeys(deleted, bar), DAY, TimerKind.EXPIRE)


def _bar_for_ever(ledger: Ledger, name: str, object_ids: Iterable[ObjectId], state: State) -> None:
    bar, has_happened = Request(barred_by=state, kept_until=math.inf), _is_final(ledger, name, state)
    earlier = {each: ledger.requests.get(each) if has_happened else None for each in object_ids}
    put_all(ledger, name, {each: replace(bar, digest=own.digest) if own else bar for each, own in earlier.items()})


def _is_final(ledger: Ledger, name: str, state: State | None) -> bool:
    """Whether a call that happens once may have been made, for an object whose last message ended so."""
    return state in (APPLIED, LOST) and name in ledger.plan.classes and ledger.plan.classes[name].is_once


def note_edited(ledger: Ledger, object_id: ObjectId) -> None:
    """The handler will not get the state that was fetched, so a message with that state repeats nothing."""
    request, plan = ledger.requests.get(object_id), ledger.plan.classes.get(object_id.name)
    if request and request.digest and not (plan and plan.is_once):
        ledger.requests.put(object_id, replace(request, digest=b""))


def forget(ledger: Ledger, parents: Iterable[ObjectId]) -> None:
    """Those that are missing will be asked for afresh."""
    forgotten: dict[str, dict[ObjectId, None]] = defaultdict(dict)
    for parent in parents if ledger.summary.requests else ():
        if (request := ledger.requests.get(parent)) and not request.awaited and request.barred_by is not LOST:
            is_lacking = ledger.heads.get(parent) is None and ledger.present.get(parent) is None
            if is_lacking and not _is_final(ledger, parent.name, request.barred_by):
                forgotten[parent.name][parent] = None
    for name, own in forgotten.items():
        put_all(ledger, name, own)
