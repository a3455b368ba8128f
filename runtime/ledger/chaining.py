"""Finds messages that wait only for others in a batch, and so may follow them in that same batch.

Without this, a key with many versions or a deep chain of parents would move one commit at a time. The caller appends
each object that is yielded to `object_ids`, so that what waits for that one is found too.
"""

from collections.abc import Iterator, Sequence

from restante.runtime.ledger import deletes, possible_children
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import is_met
from restante.runtime.ledger.records import Head
from restante.runtime.ledger.transitions import WAITING
from restante.runtime.messages.frames import DELETE, PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.structs import Record, replace

_MOST_DELETES = 64  # each is checked against those before it


class Chained(Record, frozen=True):
    object_id: ObjectId
    message_id: int
    is_redelivered: bool = False


def after_puts(ledger: Ledger, name: str, object_ids: list[ObjectId], heads: Sequence[Head]) -> Iterator[Chained]:
    plan = ledger.plan.classes[name]
    if plan.chains_versions:
        yield from _versions(ledger, list(object_ids), heads)
    elif plan.is_table and plan.cyclic and name in ledger.summary.awaited:
        yield from _children(ledger, object_ids)


def _versions(ledger: Ledger, object_ids: Sequence[ObjectId], heads: Sequence[Head]) -> Iterator[Chained]:
    for object_id, head in zip(object_ids, heads):
        for message_id, version in ledger.behind(head):
            note = version.note
            if version.op != PUT or note.cap or not all(is_met(ledger, each, message_id) for each in version.parents):
                break
            yield Chained(object_id, message_id, note.redelivered)


def _children(ledger: Ledger, object_ids: list[ObjectId]) -> Iterator[Chained]:
    in_batch = set(object_ids)

    def will_be_met(parent: ObjectId, message_id: int) -> bool:
        return is_met(ledger, parent, message_id) or (parent in in_batch and not ledger.pending_deletes.get(parent))

    for object_id, head in _waiting_for(ledger, object_ids, in_batch):
        if head.op == PUT and not head.stored_note and all(will_be_met(each, head.message_id) for each in head.parents):
            in_batch.add(object_id)
            yield Chained(object_id, head.message_id)


def after_deletes(ledger: Ledger, object_ids: list[ObjectId], heads: Sequence[Head]) -> Iterator[Chained]:
    """Deletes that keep the order in which their source named them."""
    in_batch = {object_id for object_id, head in zip(object_ids, heads) if not head.queue}
    for object_id, head in _waiting_for(ledger, object_ids, in_batch):
        if len(object_ids) >= _MOST_DELETES:
            return
        has_other_history = replace(head.note, possible_child=None, horizon=0)
        if head.op != DELETE or head.queue or has_other_history or deletes.must_wait(ledger, object_id, head):
            continue
        if not possible_children.awaited_at_its_turn(ledger, object_id, head, in_batch):
            in_batch.add(object_id)
            yield Chained(object_id, head.message_id)


def _waiting_for(
    ledger: Ledger, object_ids: list[ObjectId], in_batch: set[ObjectId]
) -> Iterator[tuple[ObjectId, Head]]:
    for awaited in object_ids:
        for object_id in waiters.newest if (waiters := ledger.waiters.get(awaited)) else ():
            if object_id.name == awaited.name and object_id not in in_batch and object_id not in ledger.running:
                if (head := ledger.heads.get(object_id)) and head.state is WAITING:
                    yield object_id, head
