"""Under latest_wins, chooses the later version that supersedes a head.

Whoever waits for the head will then wait for that version. If it waited for anything that the head does not, that might
in turn wait for them, and a history that had no cycle would get one. So it may not, except among tables alone: there a
cycle is applied together, and a delete gives way to the re-creation that somebody waits for.
"""

from itertools import islice
from typing import NamedTuple

from restante.runtime.ledger import deletes, strangers
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.lifecycle import (
    BEHIND,
    CHAIN,
    FAILED,
    MID,
    NOTE,
    OP,
    ORPHANED,
    READY,
    STATE,
    WAITING,
    Head,
    Later,
    ObjectId,
)
from restante.runtime.ledger.parents import is_met, unmet
from restante.runtime.messages.frames import DELETE, FILTERED, PUT

_SEARCHED = 32  # versions before the newest, so that a long line of them is not read again and again


class Choice(NamedTuple):
    message_id: int = 0  # of the version that takes the head's place, if any may
    lacking: tuple[ObjectId, ...] = ()  # otherwise, parents whose arrival would change that


def choose(ledger: Ledger, object_id: ObjectId, head: Head) -> Choice:
    plan, chain = ledger.plan.classes[object_id[0]], head[CHAIN]
    if not chain or (not plan.is_transactional and _is_unfinished(head)):
        return Choice()
    newest: Later = ledger.later.get(chain[1])  # type: ignore[assignment]
    if (lacking := _obstacles(ledger, object_id, head, chain[1], newest)) == []:
        return Choice(chain[1])
    wanted = lacking[:1] if lacking else []
    for message_id, version in reversed(list(islice(ledger.behind(head), min(_SEARCHED, chain[2] - 1)))):
        if (lacking := _obstacles(ledger, object_id, head, message_id, version)) == []:
            return Choice(message_id)
        wanted += lacking[:1] if lacking else []
    return Choice(lacking=tuple(dict.fromkeys(wanted)))


def _is_unfinished(head: Head) -> bool:
    """A call that a crash cut short may have had its effect. Only its repeat brings the memo and the follow-ups."""
    return bool(
        head[STATE] in (READY, BEHIND) and head[NOTE] and "redelivered" in head[NOTE] and "attempts" not in head[NOTE]
    )


def _obstacles(
    ledger: Ledger, object_id: ObjectId, head: Head, message_id: int, version: Later
) -> list[ObjectId] | None:
    """The objects that keep a version from superseding the head, or None if something else does."""
    plan, (op, refs, note, _) = ledger.plan.classes[object_id[0]], version
    if op == FILTERED and plan.rivals and len({ledger.source_of(each[0]) for each in ledger.messages(head)}) > 1:
        return None  # a route's filter says nothing of what another route brings
    if op == DELETE or (op == FILTERED and plan.is_table):
        creates = head[OP] == PUT and ledger.present.get(object_id) is None  # which earlier children need
        if (creates or not plan.skips_freely) and deletes.is_held(ledger, object_id):
            return None
        stranger = head[OP] == PUT and strangers.awaited(ledger, object_id, (message_id, op, refs, BEHIND, note, None))
        return [stranger] if stranger else []
    if plan.skips_freely:
        return []
    if op != PUT and not plan.is_table:  # a handler hears nothing of what the filter leaves out
        return None
    shared = [parent for parent in unmet(ledger, head) if not deletes.between(ledger, [parent], head[MID], message_id)]
    new = (parent for parent in refs if parent not in shared and not is_met(ledger, parent, message_id))
    return [parent for parent in new if not _is_outside(ledger, object_id, head, parent)]


def _is_outside(ledger: Ledger, object_id: ObjectId, head: Head, parent: ObjectId) -> bool:
    """Whether a stuck head may give way to a version that waits for this parent, since that is in no line of waits."""
    if head[STATE] not in (WAITING, FAILED, ORPHANED) or ledger.heads.get(parent) or parent[0] in ledger.coming:
        return False
    # The parent may yet come, and refer to the object that the head would create.
    may_refer_back = ledger.plan.classes[parent[0]].cyclic and ledger.plan.classes[object_id[0]].cyclic
    return not (may_refer_back and ledger.present.get(object_id) is None)
