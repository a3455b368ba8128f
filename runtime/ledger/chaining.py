"""Messages that wait only for others in a batch, and so may follow them in it. Without them a hot key or a deep chain
would crawl, a commit at a time."""

from collections.abc import Iterator, Sequence

from restante.runtime.ledger import deletes, strangers
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.lifecycle import CHAIN, MID, NOTE, OP, STATE, WAITING, Head, ObjectId
from restante.runtime.ledger.parents import is_met
from restante.runtime.messages.frames import DELETE, PUT

Rider = tuple[ObjectId, int, bool]  # an object, its message's id, and whether that is redelivered
_MOST_DELETES = 64  # each is checked against those before it


def of_puts(ledger: Ledger, name: str, object_ids: list[ObjectId], heads: Sequence[Head]) -> Iterator[Rider]:
    """`objs` has to grow as riders join."""
    plan = ledger.plan.classes[name]
    if plan.riders:
        for object_id, head in list(zip(object_ids, heads)):
            for message_id, (op, refs, note, _) in ledger.behind(head):
                if op != PUT or (note and "cap" in note) or not all(is_met(ledger, ref, message_id) for ref in refs):
                    break
                yield object_id, message_id, bool(note and note.get("redelivered"))
    elif plan.is_table and plan.cyclic and name in ledger.summary.awaited:
        aboard = set(object_ids)
        for object_id, (message_id, op, refs, _, note, _) in _waiting_for(ledger, object_ids, aboard):
            if op == PUT and not note:
                if all(
                    is_met(ledger, ref, message_id) or (ref in aboard and not ledger.doomed.get(ref)) for ref in refs
                ):
                    aboard.add(object_id)
                    yield object_id, message_id, False


def of_deletes(ledger: Ledger, object_ids: list[ObjectId], heads: Sequence[Head]) -> Iterator[Rider]:
    """Deletes that keep the order in which their source named them. `objs` has to grow as riders join."""
    aboard = {object_id for object_id, head in zip(object_ids, heads) if not head[CHAIN]}
    for object_id, head in _waiting_for(ledger, object_ids, aboard):
        if len(object_ids) >= _MOST_DELETES:
            return
        if head[OP] == DELETE and not head[CHAIN] and (head[NOTE] or {}).keys() <= {"stranger", "horizon"}:
            if not (
                deletes.must_wait(ledger, object_id, head)
                or strangers.awaited_at_its_turn(ledger, object_id, head, aboard)
            ):
                aboard.add(object_id)
                yield object_id, head[MID], False


def _waiting_for(ledger: Ledger, object_ids: list[ObjectId], aboard: set[ObjectId]) -> Iterator[tuple[ObjectId, Head]]:
    for awaited in object_ids:
        for object_id in (ledger.waiters.get(awaited) or ())[2:]:
            head = ledger.heads.get(object_id)
            if object_id[0] == awaited[0] and object_id not in aboard and object_id not in ledger.running:
                if head and head[STATE] == WAITING:
                    yield object_id, head
