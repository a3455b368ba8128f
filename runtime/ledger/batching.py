"""Takes heads from the ready lanes, and makes batches of them."""

from collections.abc import Mapping, Sequence
from itertools import islice

from restante.runtime.ledger import chaining, deletes, delivered, possible_children, queueing
from restante.runtime.ledger.batches import SEVERAL_CYCLES, ApplyBatch, CycleBatch, LookupBatch
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.queues import ReadyLane, TimerKind
from restante.runtime.ledger.records import POSITION_BITS, Head
from restante.runtime.ledger.timers import Question
from restante.runtime.ledger.transitions import GROUPED, READY
from restante.runtime.messages.frames import DELETE, FILTERED, PUT
from restante.runtime.messages.object_ids import ObjectId

_CYCLE_ROWS = 256  # in a batch of several cycles


def take_page(ledger: Ledger, lane: ReadyLane, room: int, taken: dict[ObjectId, Head]) -> int:
    """Moves up to `room` heads from the lane's first page to `taken`. Returns how many hints were out of date.

    They count as running from here on, so that admitting another frame leaves them alone.
    """
    page: Sequence[ObjectId] = ledger.ready.pop(lane)
    if len(page) > room:
        queueing.enqueue(ledger, lane, page[room:], front=True)
        page = page[:room]
    ops, running = (DELETE, FILTERED) if lane.op == DELETE else (lane.op,), ledger.running
    valid = {
        object_id: head
        for object_id, head in zip(page, map(ledger.heads.get, page))
        if head is not None and head.state is READY and head.op in ops and object_id not in running
    }
    if lane.op == DELETE:
        held = [object_id for object_id, head in valid.items() if _is_held_after_all(ledger, object_id, head)]
        ledger.to_classify += held
        for object_id in held:
            del valid[object_id]
    taken.update(valid)
    running.update(valid)
    return len(page) - len(valid)


def _is_held_after_all(ledger: Ledger, object_id: ObjectId, head: Head) -> bool:
    """For a ready delete or marker. Messages may have come that it must follow, or word that it has no row."""
    if head.op == FILTERED and not delivered.may_have_row(ledger, object_id, head):
        return True
    return ledger.plan.classes[object_id.name].has_children and bool(
        deletes.must_wait(ledger, object_id, head) or possible_children.awaited_at_its_turn(ledger, object_id, head)
    )


def apply_batch(
    ledger: Ledger, lane: ReadyLane, worker_index: int, object_ids: list[ObjectId], heads: list[Head], size: int
) -> ApplyBatch:
    """Chained messages fill it up to `size`."""
    message_ids = [head.message_id for head in heads]
    redelivered, edits = _from_notes(heads)
    if len(heads) < size:
        if lane.op == PUT:
            chained = chaining.after_puts(ledger, lane.name, object_ids, heads)
        else:
            chained = chaining.after_deletes(ledger, object_ids, heads)
        for message in islice(chained, size - len(heads)):
            object_ids.append(message.object_id)
            message_ids.append(message.message_id)
            if message.is_redelivered:
                redelivered.append(message.message_id)
    in_doubt = None
    if lane.op == DELETE:
        in_doubt = [at for at, head in enumerate(heads) if delivered.is_in_doubt(ledger, object_ids[at], head)]
    return ApplyBatch(
        id=ledger.new_id(),
        worker_index=worker_index,
        name=lane.name,
        op=lane.op,
        priority=lane.priority,
        object_ids=object_ids,
        message_ids=message_ids,
        frame_ids=_frame_ids(ledger, message_ids),
        ordered=len(message_ids) > len(heads),
        redelivered=redelivered,
        in_doubt=in_doubt,
        edits=edits,
    )


def cycle_batch(ledger: Ledger, lane: ReadyLane, worker_index: int) -> CycleBatch | None:
    """Cycles of plain puts share a batch. If that fails, their members get a note, and then each cycle goes alone."""
    taken: dict[ObjectId, Head] = {}
    cycles = 0
    while ledger.ready_cycles.length(lane) and len(taken) < _CYCLE_ROWS:
        members = ledger.ready_cycles.peek(lane)
        heads = {
            member.object_id: head
            for member in members
            if (head := ledger.heads.get(member.object_id)) and head.message_id == member.message_id
        }
        goes_alone = any(head.note or head.op != PUT for head in heads.values())
        if goes_alone and taken:
            break
        ledger.ready_cycles.pop(lane)
        grouped = [object_id for object_id, head in heads.items() if head.state is GROUPED and object_id not in taken]
        if len(grouped) < len(members):  # a newer version has superseded a member
            ledger.to_classify += grouped
            continue
        taken, cycles = taken | heads, cycles + 1
        if goes_alone:
            break
    if not taken:
        return None
    message_ids = [head.message_id for head in taken.values()]
    redelivered, edits = _from_notes(list(taken.values()))
    return CycleBatch(
        id=ledger.new_id(),
        worker_index=worker_index,
        name=lane.name,
        op=SEVERAL_CYCLES if cycles > 1 else lane.op,
        priority=lane.priority,
        object_ids=list(taken),
        message_ids=message_ids,
        frame_ids=_frame_ids(ledger, message_ids),
        redelivered=redelivered,
        ops=[head.op for head in taken.values()],
        edits=edits,
    )


def lookup_batch(ledger: Ledger, question: Question, worker_index: int) -> LookupBatch:
    queue = question.fired.queue
    return LookupBatch(
        id=ledger.new_id(),
        worker_index=worker_index,
        name=queue.name,
        op=DELETE if queue.kind is TimerKind.POLL else PUT,
        priority=ledger.plan.classes[queue.name].priority,
        object_ids=question.object_ids,
        fired=question.fired,
    )


def _from_notes(heads: Sequence[Head]) -> tuple[list[int], dict[int, bytes]]:
    """The ids of those that are redelivered, and the frames of those that are edited."""
    notes = {head.message_id: note for head in heads if (note := head.stored_note) is not None}
    redelivered = [message_id for message_id, note in notes.items() if note.redelivered]
    return redelivered, {message_id: note.edited for message_id, note in notes.items() if note.edited}


def _frame_ids(ledger: Ledger, message_ids: Sequence[int]) -> Mapping[int, int]:
    numbers = {message_id >> POSITION_BITS for message_id in message_ids}
    return {number: ledger.frames.require(number).frame_id for number in numbers}
