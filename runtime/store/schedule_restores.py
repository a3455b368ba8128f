"""Notices a store that was put back from a copy, whose scheduled messages may have fired since the copy was made.

A message gets its number, and so its idempotency key, when it fires. No receiver could tell a second firing from a new
message, so those that were overdue when the copy was first started wait for an operator.
"""

from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from restante.runtime.scheduling.streams import Stream
from restante.runtime.store import swapping
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.runtime.store.node import META, RESTORED, last_number
from restante.runtime.store.schedule import DUE, STATE
from restante.runtime.store.schedule_records import SLOT, due_of, stream_prefix


class _Doubt(NamedTuple):
    until: float  # when the copy was noticed
    serial: int  # of the first message that was scheduled after that
    accepts: int  # how often an operator had accepted a restore by then


def notice(node: LmdbFile, now: float) -> None:
    """At a cluster's start."""
    with node.read() as txn:
        known = STATE.get(txn, "file")
    if known != (identity := swapping.origin(node.path)):
        with node.write() as txn:
            STATE.put(txn, "file", identity)
            if known:
                META.put(txn, RESTORED, max(last_number(txn), int(now * 1e9)))
            if known and DUE.count(txn):
                STATE.put(txn, "doubt", _Doubt(now, STATE.get(txn, "serial", 0), META.get(txn, "accepts", 0)))


def mark_as_copy(node: LmdbFile) -> None:
    """Even a backup from before the first start has messages that may have fired since."""
    with node.write() as txn:
        STATE.put(txn, "file", swapping.FileId(0, b""))


def is_copy(txn: Txn, path: Path) -> bool:
    """Whether the store is one that no cluster has started on yet."""
    return STATE.get(txn, "file") not in (None, swapping.origin(path))


def _open_doubt(txn: Txn) -> _Doubt | None:
    doubt = _Doubt(*stored) if (stored := STATE.get(txn, "doubt")) else None
    return doubt if doubt and doubt.accepts == META.get(txn, "accepts", 0) else None


def beyond_doubt(txn: Txn, slots: Iterable[bytes]) -> list[bytes]:
    """Those of the messages that cannot have fired before."""
    if not (doubt := _open_doubt(txn)):
        return list(slots)
    return [slot for slot in slots if due_of(slot) > doubt.until or SLOT.unpack(slot)[1] >= doubt.serial]


def may_have_fired(txn: Txn, streams: Iterable[Stream]) -> bool:
    """Whether any of these streams has such a message, and no operator has accepted that."""
    if not (doubt := _open_doubt(txn)):
        return False
    for stream in streams:
        slots = (SLOT.unpack(slot) for slot, _ in DUE.under(txn, stream_prefix(stream)))
        if any(serial < doubt.serial for _, serial in takewhile(lambda slot: slot[0] <= doubt.until, slots)):
            return True
    return False
