"""Decides when a missing parent is asked for, and what the answer means for its children.

An answer holds for the children that were in the local pool when the request was made. A later child may be newer than
what the source read, and asks again.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import islice

from restante.runtime.faults.backoff import backoff
from restante.runtime.ledger import filtered_parents, requests, waiters
from restante.runtime.ledger.arrivals import Fence
from restante.runtime.ledger.effects import NewRequests
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.queues import Timer, TimerKind
from restante.runtime.ledger.records import Answer, Head, Kind, Note, Request, frame_number_of
from restante.runtime.ledger.transitions import APPLIED, DISCARDED, LOST, ORPHANED, WAITING
from restante.runtime.messages.frames import DELETE, PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import replace

PATIENT_LOOKS = 4  # after so many, a parent is asked for although other messages of its class keep coming
_LOST_SECONDS = 60.0  # after which a request that is nowhere on its way is made again
_PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 300.0)  # before a source that has failed is asked again
_KEYS_A_PAGE = 1024
_FAILED_AT_ONCE = 1024  # children of one parent; the others fail at their next look
_BARS = {
    APPLIED: "has been deleted",
    DISCARDED: "was discarded",
    LOST: "was lost in a crash, and its promise forbids a second call",
}


def is_missing(ledger: Ledger, parent: ObjectId) -> bool:
    """Whether nothing that the ledger knows says where the object is."""
    return not (ledger.heads.get(parent) or ledger.filtered_parents.get(parent)) and ledger.present.get(parent) is None


def _may_be_coming(ledger: Ledger, name: str) -> bool:
    """While requests are open, what is on its way may be only their replies. Published messages then decide."""
    arrivals = ledger.arrivals
    if arrivals is None or name not in arrivals:
        return False
    return name not in ledger.summary.unanswered or bool(Fence(arrivals.accepted([name]), 0).lacking(arrivals))


def _came_before(ledger: Ledger, head: Head, request: Request) -> bool:
    return ledger.frames.require(frame_number_of(head.message_id)).frame_id <= request.horizon


def for_parents(ledger: Ledger, needs: Iterable[tuple[Head, ObjectId, bool]], unsure: Container[ObjectId] = ()) -> None:
    """`needs` has each child's head, a parent that it lacks, and whether it has waited long for that.

    The target has failed to say whether it has those that are `unsure`.
    """
    wanted: dict[str, dict[ObjectId, Request]] = defaultdict(dict)
    is_coming: dict[str, bool] = {}
    for head, parent, has_waited_long in needs:
        name = parent.name
        if parent in wanted[name] or not (ledger.is_active(name) and ledger.plan.classes[name].suppliers):
            continue
        if name not in is_coming:
            is_coming[name] = _may_be_coming(ledger, name)
        if (is_coming[name] and not has_waited_long) or parent in unsure or not is_missing(ledger, parent):
            continue
        request = ledger.requests.get(parent) or Request()
        if not (request.awaited or request.answer is Answer.FAILED or _came_before(ledger, head, request)):
            wanted[name][parent] = request
    for name, own in wanted.items():
        _ask(ledger, name, own)


def _ask(ledger: Ledger, name: str, earlier: dict[ObjectId, Request]) -> None:
    suppliers, horizon = ledger.plan.classes[name].suppliers, ledger.summary.seen_id
    opened: dict[ObjectId, Request | None] = {}
    keys: dict[str, list[object]] = defaultdict(list)
    for parent, request in earlier.items():
        sources = suppliers if (own := parent.source) is None else (own,) * (own in suppliers)
        if request.kept_until and request.kept_until <= ledger.now:
            request = replace(request, barred_by=None, digest=b"", kept_until=0.0)
        opened[parent] = replace(request, awaited=sources, answer=Answer.NONE, horizon=horizon) if sources else None
        for source in sources:
            keys[source].append(parent.key)
    requests.put_all(ledger, name, {each: None for each, new in opened.items() if not new and earlier[each].horizon})
    requests.put_timed(
        ledger, name, {each: new for each, new in opened.items() if new}, _LOST_SECONDS, TimerKind.EXPIRE
    )
    for source, own_keys in keys.items():
        for start in range(0, len(own_keys), _KEYS_A_PAGE):
            page = own_keys[start : start + _KEYS_A_PAGE]
            ledger.effects.requests.append(NewRequests(ledger.new_id(), source, name, page))


def ask_again_later(ledger: Ledger, name: str, failed: dict[ObjectId, Request]) -> None:
    by_pause: dict[float, dict[ObjectId, Request]] = defaultdict(dict)
    for parent, request in failed.items():
        by_pause[backoff(_PAUSES, request.failures)][parent] = replace(request, failures=request.failures + 1)
    for pause, own in by_pause.items():
        requests.put_timed(ledger, name, own, pause, TimerKind.ASK)


def fire(ledger: Ledger, name: str, due: Sequence[Timer]) -> None:
    """Repeats a request that has failed or got lost, while a child waits. Forgets one that has served its purpose."""
    again: dict[ObjectId, Request] = {}
    kept: dict[float, dict[ObjectId, Request]] = defaultdict(dict)  # by the pause until their next timer
    ended: dict[ObjectId, Request | None] = {}
    for timer in due:
        for parent in timer.object_ids:
            if not (request := ledger.requests.get(parent)) or request.due != timer.due:
                continue
            is_wanted = ledger.waiters.get(parent) and is_missing(ledger, parent)
            if request.awaited and name in ledger.coming:
                kept[_LOST_SECONDS][parent] = request
            elif is_wanted and (request.awaited or request.answer is Answer.FAILED):
                again[parent] = request
            elif request.kept_until > ledger.now or ledger.waiters.get(parent):
                answer = Answer.NONE if request.answer is Answer.FAILED else request.answer
                request = replace(request, awaited=(), answer=answer)
                (ended if request.kept_until == math.inf else kept[requests.DAY])[parent] = request
            else:
                ended[parent] = None
    requests.put_all(ledger, name, ended)
    for pause, own in kept.items():
        requests.put_timed(ledger, name, own, pause, TimerKind.EXPIRE)
    _ask(ledger, name, again)


def forget_answers(ledger: Ledger, child: ObjectId, head: Head) -> None:
    """For an operator's retry of a child. The source may have its parent by now, or the filter may have changed."""
    classes, parents = ledger.plan.classes, list(waiters.awaitable(head))
    requests.forget(ledger, parents)
    if child.name in classes and classes[child.name].calls(head.op).wait_budget.asks:
        filtered_parents.forget(
            ledger, [each for each in parents if each.name in classes and classes[each.name].suppliers]
        )


def _does_not_exist(ledger: Ledger, head: Head, parent: ObjectId) -> bool:
    request = ledger.requests.get(parent)
    if not request or request.awaited or request.answer is not Answer.ABSENT:
        return False
    return _came_before(ledger, head, request) and is_missing(ledger, parent)


def never_had(ledger: Ledger, head: Head) -> ObjectId | None:
    """A parent of the head that was deleted at its source before this receiver could get it."""
    for parent in unmet(ledger, head):
        own = ledger.heads.get(parent)
        if _does_not_exist(ledger, head, parent) or (own and own.op == DELETE and ledger.present.get(parent) is None):
            return parent
    return None


def is_stranded(ledger: Ledger, name: str, head: Head) -> bool:
    """Whether a failed state of a row can never apply. The source might as well have skipped it for a later one."""
    return head.state is ORPHANED and ledger.plan.classes[name].has_states and never_had(ledger, head) is not None


def fail_if_hopeless(ledger: Ledger, object_id: ObjectId, head: Head, note: Note, needed: Iterable[ObjectId]) -> bool:
    """Fails a waiting head if the source has said that an object which it needs does not exist."""
    plan = ledger.plan.classes.get(object_id.name)
    if not (plan and plan.calls(head.op).wait_budget.asks):
        return False
    if absent := next((parent for parent in needed if _does_not_exist(ledger, head, parent)), None):
        text = f"Its parent {absent.title} {account_of(ledger, absent)}. It applies by itself if that comes."
        text += " If it never will, discard this message, and the object's later ones go on." * bool(head.queue)
        ledger.fail(object_id, head, ORPHANED, replace(note, error=text, kind=Kind.MISSING_PARENT, waits=0))
    return absent is not None


def fail_children(ledger: Ledger, absent: Iterable[ObjectId]) -> None:
    for parent in absent:
        for child in list(islice(waiters.of(ledger, parent), _FAILED_AT_ONCE)):
            if (head := ledger.heads.get(child)) and head.state is WAITING and child not in ledger.running:
                is_needed = head.note.needs == parent and head.note.kind == Kind.MISSING_PARENT
                if is_needed or (head.op == PUT and parent in unmet(ledger, head)):
                    fail_if_hopeless(ledger, child, head, head.note, [parent])


def account_of(ledger: Ledger, parent: ObjectId) -> str:
    """What has come of asking for a missing object, to follow its title. It is empty if there is nothing to say."""
    if not ((request := ledger.requests.get(parent)) and (plan := ledger.plan.classes.get(parent.name))):
        return ""
    sources = " or ".join(map(repr, request.awaited or ([parent.source] if parent.source else plan.suppliers)))
    if request.answer is Answer.ABSENT and not request.awaited:
        return f"does not exist at its source {sources}"
    if request.barred_by is not None:
        return _BARS[request.barred_by]
    if request.error:
        return f"could not be fetched, and will be asked for again: {request.error.rstrip('.')}"
    return f"has been asked for at {sources}, which has not answered yet" if request.awaited else ""
