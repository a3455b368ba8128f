"""Forgets the outcomes of scheduled messages when they have been kept long enough."""

from itertools import islice
from typing import NamedTuple

from restante.runtime.store import schedule
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.schedule import CANCELS, DAMAGED, DUE, OBJECTS, Outcome
from restante.runtime.store.schedule_records import SLOT, due_of, stream_prefix

_OUTCOME_SECONDS = 7 * 86400.0
_ENTRIES_A_SWEEP = 8192


class Sweep(NamedTuple):
    """Where the next page of each table starts, or None if the sweep has come to its end."""

    objects: bytes | None = b""
    cancels: bytes | None = b""


def outcome_seconds(retention: float | None) -> float:
    return _OUTCOME_SECONDS if retention is None else min(retention, _OUTCOME_SECONDS)


def has_outcomes(txn: Txn) -> bool:
    return bool(CANCELS.count(txn)) or OBJECTS.count(txn) > DUE.count(txn)


def sweep(txn: Txn, position: Sweep, before: float) -> Sweep | None:
    """Forgets a page of the outcomes from before a time. Returns where to go on, if anywhere."""
    if position.objects is not None:
        return position._replace(objects=_sweep_objects(txn, position.objects, before))
    entries, following = CANCELS.page(txn, position.cancels or b"", _ENTRIES_A_SWEEP)
    CANCELS.put_all(txn, [(key, None) for key, stored in entries if (Outcome(*stored).cancel_at or 0) <= before])
    return None if following is None else position._replace(cancels=following)


def _sweep_objects(txn: Txn, after: bytes, before: float) -> bytes | None:
    entries = list(islice(OBJECTS.under(txn, b"", after), _ENTRIES_A_SWEEP))
    old = [key for key, number in entries if max(due_of(key[-SLOT.size :]), int.from_bytes(number) / 1e9) <= before]
    for prefix in map(stream_prefix, schedule.counts(txn)):
        own = {key: prefix + key[-SLOT.size :] for key in old if key.startswith(prefix)}
        ended = [key for key, slot in own.items() if DUE.get(txn, slot) is None]
        OBJECTS.delete_all(txn, ended)
        DAMAGED.delete_all(txn, map(own.__getitem__, ended))
    return entries[-1][0] if len(entries) == _ENTRIES_A_SWEEP else None
