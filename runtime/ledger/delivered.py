"""Which rows a route has brought to a table. A filter, even one that is added later, removes only those.

While no rule asks about a class, its keys are appended to a log, which costs far less than an entry in `present` for
each. The log is folded into `present` when a rule begins to ask, and when it is long, since a key may be in it often.
"""

from collections.abc import Iterator, Sequence
from itertools import compress, repeat
from operator import itemgetter

from restante.runtime.ledger.ledger import FOUND, Ledger
from restante.runtime.ledger.lifecycle import MID, NOTE, OP, Head, ObjectId, Refs
from restante.runtime.messages.frames import FILTERED, PUT
from restante.runtime.messages.packing import pack_plain, unpack

_KEY_LOG = "key log"  # with a class, a queue of chores
_SEVERAL = ""  # in place of a table's name
_KEYS_A_PAGE = 1024
_PAGE_BYTES = 4096  # that a page is counted with beside its keys, which bounds the number of small ones


def _is_logged(ledger: Ledger, name: str) -> bool:
    plan = ledger.plan.classes.get(name)
    return bool(plan and plan.key_log_bytes and not plan.remembered and name not in ledger.summary.marked)


def note_tables(ledger: Ledger) -> None:
    """A class's new table may be the old one renamed, or one with other rows. So the old record is doubted."""
    summary = ledger.summary
    for name, plan in ledger.plan.classes.items():
        if plan.is_table and summary.tables.setdefault(name, plan.table) != plan.table:
            summary.tables[name] = _SEVERAL
            summary.unrecorded[name] = summary.marked[name] = True


def _proof(ledger: Ledger, object_id: ObjectId) -> ObjectId:
    """The entry of `present` which says that the route has brought the row."""
    plan = ledger.plan.classes.get(object_id[0])
    return (*object_id, "", plan.table) if plan and ledger.summary.tables.get(object_id[0]) == _SEVERAL else object_id


def record(
    ledger: Ledger, object_ids: Sequence[ObjectId], message_ids: Sequence[int], ops: Sequence[int], refs: Sequence[Refs]
) -> None:
    """For applied messages of one class."""
    name, summary = object_ids[0][0], ledger.summary
    plan, is_logged = ledger.plan.classes.get(name), _is_logged(ledger, name)
    if is_logged or name in summary.key_logs:  # or the fold would undo this with what is older
        _append(ledger, object_ids, is_there=True)
        _append(ledger, list(compress(object_ids, ops)), is_there=False)  # only PUT is 0
    if plan is None or plan.remembered or (plan.key_log_bytes and not is_logged):
        keeps_refs = plan is None or bool(plan.recorded_parents)
        ledger.present.put_all(dict(zip(object_ids, refs)) if keeps_refs else dict.fromkeys(object_ids, ()))
        if summary.tables.get(name) == _SEVERAL:
            ledger.present.put_all(
                {_proof(ledger, object_id): () if op == PUT else None for object_id, op in zip(object_ids, ops)}
            )
    elif plan.is_table and not is_logged:
        summary.unrecorded[name] = True
    for source in plan.rivals if plan else ():  # the object with a source says whose route wrote the row last
        for object_id, message_id, op in zip(object_ids, message_ids, ops):
            is_writer = op == PUT and ledger.source_of(message_id) == source
            ledger.present.put((*object_id, source), () if is_writer else None)


def _append(ledger: Ledger, object_ids: Sequence[ObjectId], *, is_there: bool) -> None:
    logs = ledger.summary.key_logs
    for start in range(0, len(object_ids), _KEYS_A_PAGE):
        some, name = object_ids[start : start + _KEYS_A_PAGE], object_ids[0][0]
        page = pack_plain((is_there, *(list(map(itemgetter(part), some)) for part in range(1, len(some[0])))))
        ledger.chores.push((_KEY_LOG, name), page)
        logs[name] = logs.get(name, 0) + len(page) + _PAGE_BYTES


def overdue(ledger: Ledger) -> Iterator[str]:
    """The classes whose logs have to be folded before anything else is done."""
    for name, size in ledger.summary.key_logs.items():
        if not _is_logged(ledger, name) or size > ledger.plan.classes[name].key_log_bytes:
            yield name


def fold(ledger: Ledger, name: str) -> int:
    """Moves the oldest page. Returns how many keys it had."""
    is_there, *parts = unpack(page := ledger.chores.pop((_KEY_LOG, name)))
    ledger.present.put_all(dict.fromkeys(zip(repeat(name), *parts), () if is_there else None))
    logs = ledger.summary.key_logs
    logs[name] -= len(page) + _PAGE_BYTES
    if not logs[name]:
        del logs[name]
    return len(parts[0])


def _is_proven(ledger: Ledger, object_id: ObjectId, head: Head) -> bool:
    known = ledger.present.get(_proof(ledger, object_id))
    return (known is not None and known is not FOUND) or "had_row" in (head[NOTE] or ())


def may_have_row(ledger: Ledger, object_id: ObjectId, head: Head) -> bool:
    """For a marker. It is asked again at the marker's turn, when the log has been folded."""
    name, summary = object_id[0], ledger.summary
    if not ((plan := ledger.plan.classes.get(name)) and plan.is_table):
        return False
    if any(
        ledger.present.get((*object_id, other)) == () for other in plan.rivals if other != ledger.source_of(head[MID])
    ):
        return False
    if _is_logged(ledger, name):  # a node with another release of the topology has filtered it
        summary.marked[name] = True
    return name in summary.key_logs or name in summary.unrecorded or _is_proven(ledger, object_id, head)


def is_in_doubt(ledger: Ledger, object_id: ObjectId, head: Head) -> bool:
    """Whether this is a marker whose row, if there is one, may be somebody else's."""
    return (
        head[OP] == FILTERED and object_id[0] in ledger.summary.unrecorded and not _is_proven(ledger, object_id, head)
    )
