"""Records which rows a route has brought to a table. A filter, even one that is added later, removes only those.

While no rule asks about a class, its keys are appended to a log, which costs far less than an entry in `present` for
each. The log is folded into `present` when a rule begins to ask, and when it is long, since a key may be in it often.

Beside objects, `present` has two kinds of entry that only this module reads: `_proof` and `_written_by`.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.records import FOUND, Head
from restante.runtime.messages.frames import FILTERED, PUT
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.packing import pack_plain, unpack
from restante.runtime.messages.structs import Opaque, Record, reader, replace

_KEY_LOG = "key log"  # with a class, names a queue
_SEVERAL = ""  # in `summary.tables`: the class has been written to more than one
_KEYS_A_PAGE = 1024
_PAGE_BYTES = 4096  # that a page is counted with beside its keys, which bounds the number of small ones


class _KeyPage(Record, frozen=True):
    is_there: bool
    keys: tuple[Opaque, ...]
    sources: tuple[str, ...] = ()  # stored only if the class has scope="source"

    def object_ids(self, name: str) -> Iterator[ObjectId]:
        return map(ObjectId, zip(repeat(name), self.keys, *filter(None, [self.sources])))


_read_key_page = reader(_KeyPage)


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
    """The entry which says that the route has brought the row to the class's present table."""
    plan = ledger.plan.classes.get(object_id.name)
    if plan and ledger.summary.tables.get(object_id.name) == _SEVERAL:
        return ObjectId((*object_id, "", plan.table))
    return object_id


def _written_by(object_id: ObjectId, source: str) -> ObjectId:
    """The entry which says that this source's route wrote the row last, where several share a table's keys."""
    return ObjectId((*object_id, source))


def record(ledger: Ledger, name: str, object_ids: Sequence[ObjectId], heads: Sequence[Head]) -> None:
    """For messages that were applied."""
    plan, summary, is_logged = ledger.plan.classes.get(name), ledger.summary, _is_logged(ledger, name)
    if is_logged or name in summary.key_logs:  # or the fold would undo this with what is older
        _append(ledger, name, object_ids, is_there=True)
        _append(ledger, name, [each for each, head in zip(object_ids, heads) if head.op != PUT], is_there=False)
    if plan is None or plan.remembered or (plan.key_log_bytes and not is_logged):
        if plan is None or plan.recorded_parents:
            ledger.present.put_all({object_id: head.parents for object_id, head in zip(object_ids, heads)})
        else:
            ledger.present.put_all(dict.fromkeys(object_ids, ()))
        if summary.tables.get(name) == _SEVERAL:
            for object_id, head in zip(object_ids, heads):
                ledger.present.put(_proof(ledger, object_id), () if head.op == PUT else None)
    elif plan.is_table and not is_logged:
        summary.unrecorded[name] = True
    for source in plan.rivals if plan else ():
        for object_id, head in zip(object_ids, heads):
            is_writer = head.op == PUT and ledger.source_of(head.message_id) == source
            ledger.present.put(_written_by(object_id, source), () if is_writer else None)


def _append(ledger: Ledger, name: str, object_ids: Sequence[ObjectId], *, is_there: bool) -> None:
    logs = ledger.summary.key_logs
    for start in range(0, len(object_ids), _KEYS_A_PAGE):
        page = _packed(object_ids[start : start + _KEYS_A_PAGE], is_there=is_there)
        ledger.key_logs.push((_KEY_LOG, name), page)
        logs[name] = logs.get(name, 0) + len(page) + _PAGE_BYTES


def _packed(object_ids: Sequence[ObjectId], *, is_there: bool) -> bytes:
    _, *keys_and_sources = zip(*object_ids) if object_ids else ((), ())
    return pack_plain((is_there, *keys_and_sources))


def overdue(ledger: Ledger) -> Iterator[str]:
    """The classes whose logs have to be folded before anything else is done."""
    for name, size in ledger.summary.key_logs.items():
        if not _is_logged(ledger, name) or size > ledger.plan.classes[name].key_log_bytes:
            yield name


def fold(ledger: Ledger, name: str) -> int:
    """Moves the log's oldest page to `present`. Returns how many keys it had."""
    page = _read_key_page(unpack(packed := ledger.key_logs.pop((_KEY_LOG, name))))
    ledger.present.put_all(dict.fromkeys(page.object_ids(name), () if page.is_there else None))
    logs = ledger.summary.key_logs
    logs[name] -= len(packed) + _PAGE_BYTES
    if not logs[name]:
        del logs[name]
    return len(page.keys)


def fold_deletes(ledger: Ledger, name: str) -> Iterator[int]:
    """Folds a log up to its last delete, which drops the deleted keys. Yields its work, wherever it may pause."""
    needed = 0
    for count, (_, packed) in enumerate(ledger.key_logs.pages((_KEY_LOG, name)), 1):
        needed = needed if _read_key_page(unpack(packed)).is_there else count
        yield _KEYS_A_PAGE // 16
    while needed and name in ledger.summary.key_logs:
        needed -= 1
        yield fold(ledger, name) + 16


def unlog(ledger: Ledger, name: str, key: object, is_meant: Callable[[ObjectId], bool]) -> bool:
    """Takes an object out of its class's log. Returns whether the log's last word was that it has a row."""
    has_row, packed_key = False, pack_plain(key)
    for position, packed in ledger.key_logs.pages((_KEY_LOG, name)):
        if packed_key in packed:
            page = _read_key_page(unpack(packed))
            if len(left := [each for each in page.object_ids(name) if not is_meant(each)]) < len(page.keys):
                ledger.key_logs.replace((_KEY_LOG, name), position, shorter := _packed(left, is_there=page.is_there))
                ledger.summary.key_logs[name] -= len(packed) - len(shorter)
                has_row = page.is_there
    return has_row


def _is_proven(ledger: Ledger, object_id: ObjectId, head: Head) -> bool:
    known = ledger.present.get(_proof(ledger, object_id))
    return (known is not None and known is not FOUND) or head.note.had_row


def may_have_row(ledger: Ledger, object_id: ObjectId, head: Head) -> bool:
    """For a marker. It is asked again at the marker's turn, when the log has been folded."""
    name, summary = object_id.name, ledger.summary
    if not ((plan := ledger.plan.classes.get(name)) and plan.is_table):
        return False
    others = (source for source in plan.rivals if source != ledger.source_of(head.message_id))
    if any(ledger.present.get(_written_by(object_id, source)) == () for source in others):
        return False
    if _is_logged(ledger, name):  # a node with another release of the topology has filtered it
        summary.marked[name] = True
    is_unknown = name in summary.key_logs or name in summary.unrecorded or head.note.follows_put
    return is_unknown or _is_proven(ledger, object_id, head)


def is_in_doubt(ledger: Ledger, object_id: ObjectId, head: Head) -> bool:
    """Whether this is a marker whose row, if there is one, may be somebody else's."""
    is_unknown = object_id.name in ledger.summary.unrecorded or head.note.follows_put
    return head.op == FILTERED and is_unknown and not _is_proven(ledger, object_id, head)


def note_skipped_put(ledger: Ledger, object_id: ObjectId, message_id: int) -> None:
    """For the message after a put that is superseded. That put would have made a row from before the route's own."""
    message = ledger.queued.get(message_id) or ledger.heads.require(object_id)
    if message.op == FILTERED and (plan := ledger.plan.classes.get(object_id.name)) and plan.is_table:
        ledger.set_note(object_id, message_id, replace(message.note, follows_put=True))
