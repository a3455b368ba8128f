"""Takes in the sources' replies to requests, and keeps a fetched parent from coming twice.

A reply travels in its source's stream, so it comes after every message that the source had accepted before. A message
that is published after the fetch may still say the same as the reply. That is an echo, and a handler is spared it.
"""

import hashlib
import math
from collections.abc import Sequence

from restante.runtime.ledger import asking, lateness, requests
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import AdmittedFrame, Answer, Request
from restante.runtime.ledger.summary import ALL_CLASSES
from restante.runtime.ledger.transitions import FAILED
from restante.runtime.messages.frames import DELETE, FILTERED, PUT, UNDECIDED, FrameView, Reply
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.scales import is_older
from restante.runtime.messages.structs import replace


def _digest(frame: FrameView, at: int) -> bytes:
    return hashlib.blake2b(frame.payloads([at])[0], digest_size=16).digest()


def _awaiting(ledger: Ledger, object_id: ObjectId, source: str, answer: Answer) -> Request | None:
    """The request with this answer, or None if it waits for none from this source."""
    if not (request := ledger.requests.get(object_id)) or source not in request.awaited:
        return None
    awaited = tuple([other for other in request.awaited if other != source])
    return replace(request, awaited=awaited, answer=max(answer, request.answer))


def _store(ledger: Ledger, name: str, answered: dict[ObjectId, Request]) -> None:
    requests.put_all(ledger, name, answered)
    failed = {each: own for each, own in answered.items() if own.answer is Answer.FAILED and not own.awaited}
    asking.ask_again_later(ledger, name, failed)


def take_refusals(ledger: Ledger, frame_id: int, frame: FrameView, object_ids: Sequence[ObjectId]) -> None:
    """For a frame that says why its objects are not sent. It has no messages, and so is freed at once."""
    source, name, is_absent = frame.label.source, frame.label.name, frame.label.reply == Reply.ABSENT
    answered = {}
    for object_id, text in zip(object_ids, frame.payloads(range(frame.count))):
        if request := _awaiting(ledger, object_id, source, Answer.ABSENT if is_absent else Answer.FAILED):
            answered[object_id] = request if is_absent else replace(request, error=str(text, "utf-8", "replace"))
    _store(ledger, name, answered)
    asking.fail_children(ledger, [each for each, request in answered.items() if request.answer is Answer.ABSENT])
    ledger.effects.freed_frames.append(AdmittedFrame(frame_id, 0, source, name))


def superfluous(ledger: Ledger, frame: FrameView, object_ids: Sequence[ObjectId]) -> set[int]:
    """Brings the requests up to date with a frame's messages. Returns the positions of those that must not apply."""
    if frame.label.reply:
        return _take_fetched(ledger, frame, object_ids)
    if frame.label.name not in ledger.summary.requests:
        return set()
    ended: dict[ObjectId, Request | None] = {}
    echoes, is_once = set(), ledger.plan.classes[frame.label.name].is_once
    for at, (object_id, request) in enumerate(zip(object_ids, map(ledger.requests.get, object_ids))):
        if request and ended.get(object_id, request):
            if _is_echo(ledger, frame, at, object_id, request):
                echoes.add(at)
            version = frame.versions.versions[at] if frame.versions else None
            if request.barred_by is not None and (at in echoes or lateness.is_late(ledger, object_id, version)):
                continue  # a message that is superseded changes nothing, so the bar stays
            is_put_to_come = is_once and request.digest and frame.ops[at] == DELETE
            ended[object_id] = Request(digest=request.digest, kept_until=math.inf) if is_put_to_come else None
    requests.put_all(ledger, frame.label.name, ended)
    return echoes


def _take_fetched(ledger: Ledger, frame: FrameView, object_ids: Sequence[ObjectId]) -> set[int]:
    source, name = frame.label.source, frame.label.name
    plan, unwanted = ledger.plan.classes[name], set()
    answered: dict[ObjectId, Request] = {}
    for at, (object_id, op) in enumerate(zip(object_ids, frame.ops)):
        request = _awaiting(ledger, object_id, source, Answer.LEFT_OUT if op == FILTERED else Answer.FETCHED)
        if not request or object_id in answered:
            unwanted.add(at)
            continue
        is_lacking = ledger.heads.get(object_id) is None and ledger.present.get(object_id) is None
        if request.barred_by is not None or not (is_lacking or _is_better(ledger, frame, at, object_id)):
            unwanted.add(at)
        elif op != FILTERED and not plan.is_table:
            kept_until = math.inf if plan.is_once else ledger.now + requests.DAY
            request = replace(request, digest=_digest(frame, at), kept_until=kept_until)
        answered[object_id] = replace(request, error="") if request.error else request
    _store(ledger, name, answered)
    return unwanted


def _is_better(ledger: Ledger, frame: FrameView, at: int, object_id: ObjectId) -> bool:
    """Where several sources answer, only versions can tell that a later answer should follow an earlier one."""
    if not frame.versions or ledger.requests.require(object_id).answer is not Answer.FETCHED:
        return False
    own, first = frame.versions.versions[at], lateness.newest(ledger, object_id)
    return own is not None and first is not None and is_older(first, own)


def _is_echo(ledger: Ledger, frame: FrameView, at: int, object_id: ObjectId, request: Request) -> bool:
    """Never if the target may have lost the object since: to a restore, or with one of its parents."""
    plan, head = ledger.plan.classes[object_id.name], ledger.heads.get(object_id)
    if not request.digest or frame.label.only or frame.ops[at] not in (PUT, UNDECIDED):
        return False
    if plan.is_once:
        return True
    if frame.label.was_scheduled or request.kept_until <= ledger.now:  # it says something by its time
        return False
    causes = (ALL_CLASSES, *plan.ancestors, *[object_id.name] * plan.cyclic)
    if any(ledger.summary.last_losses.get(name, 0) > request.horizon for name in causes):
        return False
    if head and head.state is FAILED and plan.latest_wins:  # publishing it again is a way to retry it
        return False
    return request.digest == _digest(frame, at)
