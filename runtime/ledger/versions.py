"""Under latest_wins, chooses the later version that supersedes a head.

Whoever waits for the head will then wait for that version. If the version waited for anything that the head does not,
that might in turn wait for them, and a history that had no cycle would get one. So such a version may not supersede the
head. The exception is a class that meets only tables: there a cycle is applied together, and a delete gives way to the
re-creation that somebody waits for.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from restante.runtime.ledger import asking, deletes, lateness, possible_children
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.parents import is_met, unmet
from restante.runtime.ledger.records import Head, Objects, QueuedVersion
from restante.runtime.ledger.transitions import BEHIND, FAILED, ORPHANED, READY, WAITING
from restante.runtime.messages.frames import DELETE, FILTERED, PUT
from restante.runtime.messages.object_ids import ObjectId

_SEARCHED = 32  # versions before the newest, so that a long queue of them is not read again and again


class Choice(NamedTuple):
    message_id: int = 0  # of the version that supersedes the head, if any may
    lacking: Objects = ()  # otherwise, parents whose arrival would change that


def choose(ledger: Ledger, object_id: ObjectId, head: Head) -> Choice:
    """The newest version that may."""
    plan, queue = ledger.plan.classes[object_id.name], head.queue
    if not queue or (not plan.is_transactional and _is_unfinished(head)):
        return Choice()
    lacking: list[ObjectId] = []
    newest = [(queue.last_id, ledger.queued.require(queue.last_id))]
    for message_id, version in chain(newest, _backwards(ledger, head, min(_SEARCHED, queue.length - 1))):
        if (obstacles := _obstacles(ledger, object_id, head, message_id, version)) == []:
            return Choice(message_id)
        lacking += islice(obstacles or (), 1)
    return Choice(lacking=tuple(dict.fromkeys(lacking)))


def _backwards(ledger: Ledger, head: Head, count: int) -> Iterator[tuple[int, QueuedVersion]]:
    """The first versions behind a head, last first. They are read only if the newest will not do."""
    yield from reversed(list(islice(ledger.behind(head), count)))


def _is_unfinished(head: Head) -> bool:
    """A call that a crash cut short may have had its effect. Only its repeat brings the memo and the follow-ups."""
    return head.state in (READY, BEHIND) and head.note.redelivered and not head.note.attempts


def _obstacles(
    ledger: Ledger, object_id: ObjectId, head: Head, message_id: int, version: QueuedVersion
) -> list[ObjectId] | None:
    """The objects that keep a version from superseding the head, or None if something else does."""
    plan, op = ledger.plan.classes[object_id.name], version.op
    if op == FILTERED and plan.rivals and len({ledger.source_of(each) for each, _ in ledger.messages(head)}) > 1:
        return None  # a route's filter says nothing of what another route brings
    if op == DELETE or (op == FILTERED and plan.is_table):
        creates = head.op == PUT and ledger.present.get(object_id) is None  # which earlier children need
        is_stranded = lateness.is_stranded(ledger, head) if plan.scale else False
        is_stranded |= head.state is ORPHANED and asking.never_had(ledger, head) is not None
        is_of_use = (creates or not plan.skips_freely) and not is_stranded
        if is_of_use and deletes.is_any_held(ledger, object_id):
            return None
        as_head = Head(message_id, op, version.parents, BEHIND, version.stored_note)
        child = possible_children.awaited(ledger, object_id, as_head) if head.op == PUT else None
        return [child] if child else []
    if plan.skips_freely:
        return []
    if op != PUT and not plan.is_table:  # a handler hears nothing of what the filter leaves out
        return None
    shared = [each for each in unmet(ledger, head) if not deletes.between(ledger, [each], head.message_id, message_id)]
    new = (parent for parent in version.parents if parent not in shared and not is_met(ledger, parent, message_id))
    return [parent for parent in new if not _cannot_wait_back(ledger, object_id, head, parent)]


def _cannot_wait_back(ledger: Ledger, object_id: ObjectId, head: Head, parent: ObjectId) -> bool:
    """Whether a stuck head may give way to a version that waits for this parent, since that can close no cycle."""
    if head.state not in (WAITING, FAILED, ORPHANED) or ledger.heads.get(parent) or parent.name in ledger.coming:
        return False
    # The parent may yet come, and refer to the object that the head would create.
    may_refer_back = ledger.plan.classes[parent.name].cyclic and ledger.plan.classes[object_id.name].cyclic
    return not (may_refer_back and ledger.present.get(object_id) is None)
