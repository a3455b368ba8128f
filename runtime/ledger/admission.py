"""Takes the messages of a frame into the ledger."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

from restante.runtime.ledger import deletes, delivered, lateness, possible_children, queueing, replies, waiters
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.readiness import classify, classify_heads
from restante.runtime.ledger.records import (
    FOUND,
    NO_NOTE,
    POSITION_BITS,
    AdmittedFrame,
    Head,
    Note,
    Objects,
    QueuedVersion,
)
from restante.runtime.ledger.transitions import READY
from restante.runtime.messages.frames import DELETE, FILTERED, PUT, FrameView, ParentColumn, Version
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import Opaque, reader, replace
from restante.runtime.scheduling.plan import Plan

_read_lists = reader(list[list[tuple[str, Opaque]]])


def objects(plan: Plan, name: str, keys: Iterable[object], source: str) -> Iterator[ObjectId]:
    is_scoped = name in plan.classes and plan.classes[name].per_source
    return ObjectId.of_each(name, keys, source if is_scoped else None)


def parents(plan: Plan, columns: Sequence[ParentColumn], source: str, count: int) -> Iterable[Objects]:
    """Each message's parents, of the classes that are routed here."""
    single = [(name, keys) for name, keys in columns if name and name in plan.classes]
    rows: Iterable[Objects] = zip(*(objects(plan, name, keys, source) for name, keys in single))
    if not single:
        rows = repeat((), count)
    elif any(None in keys for _, keys in single):
        rows = [tuple([parent for parent in row if parent.key is not None]) for row in rows]
    for lists in (_read_lists(column) for name, column in columns if name is None):
        rows = [(*row, *_listed(plan, pairs, source)) for row, pairs in zip(rows, lists)]
    return rows


def _listed(plan: Plan, pairs: Iterable[tuple[str, object]], source: str) -> Iterator[ObjectId]:
    for name, key in pairs:
        if name in plan.classes:
            yield from objects(plan, name, [key], source)


def admit(ledger: Ledger, frame_id: int, frame: FrameView) -> None:
    source, name = frame.label.source, frame.label.name
    keys, columns = frame.index
    plan, summary, ops = ledger.plan.classes[name], ledger.summary, bytes(frame.ops)
    object_ids = list(objects(ledger.plan, name, keys, source))
    if frame.label.is_refusal:
        replies.take_refusals(ledger, frame_id, frame, object_ids)
        classify(ledger)
        return
    superfluous = replies.superfluous(ledger, frame, object_ids)
    all_parents = list(parents(ledger.plan, columns, source, frame.count))
    if plan.cyclic:  # an object that is its own parent does not wait for itself
        all_parents = [
            tuple([parent for parent in own if parent != object_id]) if object_id in own else own
            for object_id, own in zip(object_ids, all_parents)
        ]
    if DELETE in ops and plan.has_children and name not in summary.counted:
        deletes.start_counting(ledger, name)
    if DELETE in ops and summary.requests:
        summary.last_losses[name] = frame_id
    summary.last_frame_number += 1
    ledger.frames.put(summary.last_frame_number, AdmittedFrame(frame_id, frame.count, source, name))

    first_id = summary.last_frame_number << POSITION_BITS
    message_ids = range(first_id, first_id + frame.count)
    if ledger.observer:
        ledger.observer.admitted(first_id, object_ids, frame)
    if possible_children.may_exist(ledger, name):
        possible_children.admit(ledger, name, object_ids, message_ids, ops)

    versions: Sequence[Version | None] = ()
    if plan.scale and frame.versions:
        summary.scales[name], versions = frame.versions

    # Usually a frame has only puts, each the only message of its object. Those go in without a call for each.
    heads = {}
    if not (summary.counted or plan.holds_parents or superfluous) and ops.count(PUT) == frame.count:
        heads = dict(zip(object_ids, map(Head, message_ids, ops, all_parents, repeat(READY))))
    is_usual = len(heads) == frame.count and not any(map(ledger.heads.get, object_ids))
    if versions and (None in versions or any(map(lateness.is_late, repeat(ledger), object_ids, versions))):
        is_usual = False
    superseded = set()
    if is_usual:
        ledger.add_heads(name, heads)
        ledger.versions.put_all(dict(zip(message_ids, versions)))
    else:
        for at, (object_id, message_id, op, own) in enumerate(zip(object_ids, message_ids, ops, all_parents)):
            own = () if op == FILTERED else own
            if at in superfluous:
                ledger.supersede_late(object_id, Head(message_id, op, own, READY))
            elif not versions:
                _admit_one(ledger, object_id, message_id, op, own)
            elif not _admit_version(ledger, object_id, Head(message_id, op, own, READY), versions[at]):
                superseded.add(object_id)
    if frame.label.only and not frame.label.reply:
        resent = [each for each, op in zip(object_ids, ops) if op == PUT and each not in superseded]
        _doubt_presence(ledger, name, resent)
    if is_usual:
        classify_heads(ledger, name, object_ids, heads.values())
    classify(ledger)


def _doubt_presence(ledger: Ledger, name: str, resent: list[ObjectId]) -> None:
    """A resend means that the target may have lost what the ledger knows it to have. So children wait for it."""
    plan, known = ledger.plan.classes[name], {object_id: ledger.present.get(object_id) for object_id in resent}
    if plan.is_table and not plan.remembered:
        return
    ledger.present.put_all({object_id: None for object_id, presence in known.items() if presence is not None})
    if plan.holds_parents or plan.key_log_bytes or (plan.is_table and plan.is_filtered):
        # A later version may supersede the resend, and then needs to know what `present` said.
        for object_id, presence in known.items():
            if presence is not None and presence is not FOUND and (head := ledger.heads.get(object_id)):
                note = replace(head.note, had_row=True, possible_parents=presence + head.note.possible_parents)
                ledger.set_note(object_id, head.message_id, note)


def _admit_version(ledger: Ledger, object_id: ObjectId, message: Head, version: Version | None) -> bool:
    """Returns False if the message has come too late."""
    if version is None or not lateness.is_late(ledger, object_id, version):
        version = lateness.to_keep(ledger, object_id, message.op, version)
        _admit_one(ledger, object_id, message.message_id, message.op, message.parents)
    elif message.op == PUT and lateness.may_go_first(ledger, object_id, version, message.parents):
        _admit_first(ledger, object_id, message)
    elif message.op == PUT and (newer := lateness.idle_marker(ledger, object_id)) is not None:
        _admit_one(ledger, object_id, message.message_id, FILTERED, ())  # in order, the marker would have followed it
        delivered.note_skipped_put(ledger, object_id, message.message_id)
        ledger.versions.put(message.message_id, newer)
        return False
    else:
        if message.op == PUT and (head := ledger.heads.get(object_id)):
            delivered.note_skipped_put(ledger, object_id, head.queue.last_id if head.queue else head.message_id)
        ledger.supersede_late(object_id, message)
        return False
    ledger.versions.put(message.message_id, version)
    return True


def _admit_first(ledger: Ledger, object_id: ObjectId, first: Head) -> None:
    """The head gives up its wait, and begins it anew when its turn comes again."""
    head = ledger.heads.require(object_id)
    waiters.leave(ledger, object_id, waiters.awaitable(head))
    note = replace(head.note, due=None, waits=0, possible_child=None, watching=(), postponed=0, error="", kind="")
    ledger.put_ahead(object_id, head, note, first)
    deletes.count_referrer(ledger, first.message_id, first.parents, NO_NOTE)
    if ledger.plan.classes[object_id.name].holds_parents:
        former = [*note.former_parents, *(parent for parent in first.parents if parent not in head.parents)]
        deletes.set_former_parents(ledger, object_id, head.message_id, former, note.early_deletes)
    ledger.to_classify.append(object_id)


def _admit_one(ledger: Ledger, object_id: ObjectId, message_id: int, op: int, parents: Objects) -> None:
    name, head, note = object_id.name, ledger.heads.get(object_id), None
    if ledger.plan.classes[name].holds_parents:
        note = _former_parents(ledger, object_id, head, message_id, parents)
    if ledger.summary.counted:
        deletes.count_referrer(ledger, message_id, parents, NO_NOTE if note is None else note)
    if op == DELETE:
        deletes.add_pending(ledger, object_id, message_id)
    if head is None:
        ledger.add_heads(name, {object_id: Head(message_id, op, parents, READY, note)})
        ledger.to_classify.append(object_id)
        return
    ledger.queue_behind(object_id, head, message_id, QueuedVersion(op, parents, note))
    ledger.to_supersede[object_id] = None
    if note is not None and note.early_deletes:
        queueing.check_for_cycles(ledger, name, [object_id])


def _former_parents(
    ledger: Ledger, object_id: ObjectId, head: Head | None, message_id: int, parents: Objects
) -> Note | None:
    """Until this message is applied, the target's object still refers to the parents of the one before."""
    previous, previous_id = ledger.present.get(object_id) or (), 0
    if head and head.queue:
        previous, previous_id = ledger.queued.require(head.queue.last_id).parents, head.queue.last_id
    elif head:
        previous, previous_id = head.parents, head.message_id
    own = set(parents)
    if not (former := [parent for parent in previous if parent not in own]):
        return None
    early_deletes = deletes.between(ledger, former, previous_id, message_id)
    return Note(former_parents=tuple(dict.fromkeys(former)), early_deletes=early_deletes)
