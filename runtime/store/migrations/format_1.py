"""The steps that bring a store of format 1 to format 2.

A step does one bounded slice in the transaction that it is given, and returns where to go on, or None when it is done.
Frames are not rewritten: `messages/format_1.py` converts each where it is read.
A damaged record is left for its reader to name.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice, product
from typing import Any

from restante.runtime.ledger.transitions import APPLIED
from restante.runtime.messages.packing import pack, pack_plain, seal, unpack, unseal
from restante.runtime.store import ids, local_pool, node
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Lanes, Records
from restante.topology.errors import DamagedRecord

Step = Callable[[Txn, bytes | None], bytes | None]
DROPPED = ["clocks", "expiries", "expiries.totals", "ledger.admitted"]
_SLICE = 4096


def _lane_entries(txn: Txn, table: str, start: bytes | None, most: int) -> tuple[list[tuple[bytes, Any]], bytes | None]:
    """Raw keys with their messages and values, and where the next ones start."""
    cursor, entries = txn.raw.cursor(txn.dbs[table]), []
    found = list(islice(cursor, most + 1)) if cursor.set_range(start or b"") else []
    for key, record in found[:most]:
        with suppress(DamagedRecord):
            entries.append((bytes(key), unpack(unseal(record, txn.name))))
    return entries, bytes(found[most][0]) if found[most:] else None


def _rewrite(table: Lanes, change: Callable[[Any, Any], Any], txn: Txn, start: bytes | None) -> bytes | None:
    """`change` gets each entry's lane and value."""
    entries, following = _lane_entries(txn, table.name, start, _SLICE)
    for key, (messages, value) in entries:
        txn.raw.put(key, seal(pack((messages, change(unpack(key[:-8]), value)))), db=txn.dbs[table.name])
    return following


def _name_sources(lane: Any, value: Any) -> Any:
    """A frame waited for classes of its own source. Each of these lanes ends with the source and the class."""
    first, after, *rest = value
    return first, {(lane[-2], name): number for name, number in after.items()}, *rest


def _share_counter(txn: Txn, start: bytes | None) -> None:
    """Each source had a counter of its own."""
    numbers = [number for source, number in Records("clocks").items(txn) if source is not None]
    node.skip_numbers(txn, max(numbers, default=0))


def _date_ids(txn: Txn, start: bytes | None) -> bytes | None:
    """Ids were listed a second time, by their time of acceptance."""
    budget = _SLICE
    while True:
        entries, start = _lane_entries(txn, "expiries", start, 1)
        for key, (_, listed) in entries:
            _date(txn, unpack(key[:-8]), listed, math.ceil(int.from_bytes(key[-8:]) / 1e9))
            budget -= len(listed)
        if start is None or budget <= 0:
            return start


def _date(txn: Txn, source: str, listed: Any, second: int) -> None:
    for id_ in listed:
        known = ids.IDS.get(txn, (source, id_))
        if isinstance(known, bytes):
            ids.REQUESTS.put(txn, (source, id_[1]), (second, known))
        ids.IDS.put(txn, (source, id_), None)
        if known is True:
            ids.keep(txn, source, [id_], second)


def _widen_cursors(txn: Txn, start: bytes | None) -> bytes | None:
    """A cursor was a bare number, and every message had writer 0."""
    entries, following = local_pool.CURSORS.page(txn, start or b"", _SLICE)
    for stream, last in entries:
        local_pool.CURSORS.put(txn, stream, (last, last, 0))
        local_pool.WRITERS.put(txn, (*stream, 0), (last, 0))
    return following


def _drop_admitted(txn: Txn, start: bytes | None) -> bytes | None:
    """The ledger kept the last admitted number of each stream, which the pool's own tables also tell."""
    entries, following = local_pool.JOURNAL.page(txn, start or b"", 16)
    for number, record in entries:
        local_pool.JOURNAL.put(txn, number, pack_plain([each for each in unpack(record) if each[0] != "admitted"]))
    return following


def _shorten_losses(lane: Any, command: Any) -> Any:
    return command[:3] if command[0] == "lose" else command


def _update_summary(txn: Txn, start: bytes | None) -> None:
    """Pauses were bare times, which may lie in a wrong clock's future. They end here.

    Nothing said which tables' rows were applied without being recorded; such a class has no record at all. Nor did
    anything say which classes had `scope="source"`.
    """
    if summary := local_pool.META.get(txn, "summary"):
        del summary["paused_until"], summary["next_call_at"]
        recent: dict[str, dict[str, bool]] = {"heads": {}, "present": {}}
        for _, record in local_pool.JOURNAL.items(txn):
            for table, keys, values in unpack(record):
                if table in recent:
                    recent[table].update(
                        {key[0]: len(key) == 3 for key, value in zip(keys, values) if value is not None}
                    )
        heads, present = (_stored_scopes(txn, table, summary["counts"]) | recent[table] for table in recent)
        applied = [name for name, counts in summary["counts"].items() if counts[APPLIED]]
        summary["unrecorded"] = {name: True for name in applied if name not in present}
        summary["scopes"] = present | heads
        local_pool.META.put(txn, "summary", summary)


def _stored_scopes(txn: Txn, table: str, names: Iterable[str]) -> dict[str, bool]:
    """For each class that a table has objects of, whether those are named with their source."""
    found: dict[str, bool] = {}
    for name, parts in product(names, ((0,), (0, 0))):
        entries, _ = local_pool.LEDGER[table].page(txn, pack_plain((name, *parts))[: -len(parts)], 1)
        found |= {key[0]: len(key) == 3 for key, _ in entries if key[0] == name}
    return found


NODE: list[Step] = [
    _share_counter,
    _date_ids,
    *(partial(_rewrite, table, _name_sources) for table in (node.OUTBOX, node.BUS, node.QUEUES)),
]
POOL: list[Step] = [
    _widen_cursors,
    _drop_admitted,
    _update_summary,
    partial(_rewrite, local_pool.COMMANDS, _shorten_losses),
    *(partial(_rewrite, table, _name_sources) for table in (local_pool.ARRIVALS, local_pool.ADMITTED)),
]
REPORT_STORE: list[Step] = []
