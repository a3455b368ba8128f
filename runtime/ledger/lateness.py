"""For a class with `version=`, decides which messages have come too late.

Invariants:
- An object's unsettled messages stand in the order of their versions, and none is older than its last settled one. So
  order per object is all that waits, retries and restarts have to keep.
- `ledger.versions` has the version of each unsettled message. When the message settles, its version moves to
  `ledger.last_versions`, which outlasts a delete. That of a discarded message is dropped, and so holds back no other.
- A table's row may be newer than anything that the ledger has seen. The worker finds that, and reports `Outdated`.
- A message that was stored before its class had `version=` may have none, and takes that of the message before it. So
  does a marker at a handler: it changes nothing there, and in order the handler would have had the older message.
"""

from collections.abc import Sequence

from restante.runtime.ledger import deletes, queueing
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import unmet
from restante.runtime.ledger.queues import TimerKind
from restante.runtime.ledger.records import Head, Kind, LastVersion, Objects
from restante.runtime.ledger.transitions import DISCARDED, FAILED, FILTERED_OUT, ORPHANED, READY, WAITING, State
from restante.runtime.messages.frames import DELETE, FILTERED, PUT, Version
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.scales import is_older

_SECOND_LOOK = 1.0  # seconds


def newest(ledger: Ledger, object_id: ObjectId) -> Version | None:
    """The version that the object's next message must have at least."""
    if head := ledger.heads.get(object_id):
        return ledger.versions.get(head.queue.last_id if head.queue else head.message_id)
    last = ledger.last_versions.get(object_id)
    return last.version if last else None


def is_late(ledger: Ledger, object_id: ObjectId, version: Version | None) -> bool:
    return version is not None and (least := newest(ledger, object_id)) is not None and is_older(version, least)


def _counts(ledger: Ledger, name: str, op: int) -> bool:
    return op != FILTERED or bool((plan := ledger.plan.classes.get(name)) and plan.is_table)


def to_keep(ledger: Ledger, object_id: ObjectId, op: int, version: Version | None) -> Version | None:
    """The version under which a message that is not late joins its object's others."""
    return version if version is not None and _counts(ledger, object_id.name, op) else newest(ledger, object_id)


def may_go_first(ledger: Ledger, object_id: ObjectId, version: Version, parents: Objects) -> bool:
    """For a late put. Whether it has to create its object, because the newer head may be waiting for the children.

    A delete waits for the children that came before it, and an update may refer to one of them. Without this put they
    would wait for each other. The head must not have had a call, so that nothing goes back to an older version.
    """
    plan, head = ledger.plan.classes[object_id.name], ledger.heads.get(object_id)
    if not head or not plan.has_children or object_id in ledger.running or ledger.present.get(object_id) is not None:
        return False
    note, own, last = head.note, ledger.versions.get(head.message_id), ledger.last_versions.get(object_id)
    if head.state not in (READY, WAITING, ORPHANED) or note.redelivered or note.needs or note.edited or note.had_row:
        return False
    if own is None or not is_older(version, own) or (last and not is_older(last.version, version)):
        return False
    if any(ledger.pending_deletes.get(parent) or is_gone(ledger, parent) for parent in parents):
        return False
    if head.op == DELETE:
        return deletes.must_wait(ledger, object_id, head)
    return plan.cyclic and not plan.skips_freely and bool(unmet(ledger, head))


def idle_marker(ledger: Ledger, object_id: ObjectId) -> Version | None:
    """The version of the object's last message, if that was a marker that had no row to remove."""
    last = None if ledger.heads.get(object_id) else ledger.last_versions.get(object_id)
    return last.version if last and last.op == FILTERED and last.state is FILTERED_OUT else None


def is_gone(ledger: Ledger, object_id: ObjectId) -> bool:
    """Whether the object's newest message removes it, and no put of it is left to be applied."""
    if object_id.name not in ledger.summary.scales:
        return False
    if head := ledger.heads.get(object_id):
        plan = ledger.plan.classes.get(object_id.name)
        if plan and plan.findable and head.state is not ORPHANED and ledger.present.get(object_id) is None:
            return False  # a lookup may yet find it in the target
        ops = (message.op for _, message in ledger.messages(head))
        return _counts(ledger, object_id.name, head.op) and all(op in (DELETE, FILTERED) for op in ops)
    return (last := ledger.last_versions.get(object_id)) is not None and last.op in (DELETE, FILTERED)


def is_outdated_delete(ledger: Ledger, head: Head) -> bool:
    """The target may refuse a delete for the children of a later version, which have come before it."""
    return head.op == DELETE and head.state is FAILED and any(each.op == PUT for _, each in ledger.behind(head))


def retry_deletes(ledger: Ledger, former_parents: Objects) -> None:
    """For the parents that a child has left, perhaps too late for the attempts of their deletes. Each gets one more.

    A delete that had a single attempt was rejected, or is not to be repeated.
    """
    for parent in former_parents:
        plan, head = ledger.plan.classes.get(parent.name), ledger.heads.get(parent)
        if plan and plan.scale and head and head.op == DELETE and head.state is FAILED and head.note.attempts > 1:
            ledger.move(parent, head, READY, head.note.with_event(ledger.now, "retried, since a child has left"))
            ledger.to_classify.append(parent)


def is_stranded(ledger: Ledger, head: Head) -> bool:
    return head.state is ORPHANED and any(is_gone(ledger, parent) for parent in unmet(ledger, head))


def must_give_way(ledger: Ledger, object_id: ObjectId, head: Head) -> bool:
    """Whether a head may be waiting for an event that came too late, so that only its own later versions can help."""
    if head.state is ORPHANED:
        return is_stranded(ledger, head) or head.note.kind in (Kind.CYCLE, Kind.BLOCKED)
    if head.op == DELETE and head.note.needs and (child := ledger.heads.get(head.note.needs)):
        return child.state is ORPHANED and child.note.kind == Kind.CYCLE  # the move that frees the delete cannot apply
    gone = [parent for parent in unmet(ledger, head) if is_gone(ledger, parent)]
    if gone and all(parent.name in ledger.coming for parent in gone):  # what is coming may make them again
        queueing.start_timer_after(ledger, object_id.name, _SECOND_LOOK, TimerKind.SUPERSEDE, [object_id])
        return False
    return bool(gone)


def ask_for_rows(ledger: Ledger, name: str, object_ids: Sequence[ObjectId], pause: float) -> None:
    """For heads that have begun to wait. `newer_rows` takes the answer."""
    if (plan := ledger.plan.classes.get(name)) and plan.scale and plan.is_table:
        queueing.start_timer_after(ledger, name, pause, TimerKind.COMPARE, object_ids)


def record(ledger: Ledger, object_ids: Sequence[ObjectId], heads: Sequence[Head], state: State) -> None:
    """For heads that have settled."""
    ended, lasts = [], {}
    for object_id, head in zip(object_ids, heads):
        if (version := ledger.versions.get(head.message_id)) is not None:
            ended.append(head.message_id)
            if state is not DISCARDED and _counts(ledger, object_id.name, head.op):
                lasts[object_id] = LastVersion(version, head.op, state)
    ledger.versions.remove_all(ended)
    ledger.last_versions.put_all(lasts)
