"""The queues of registered keys: objects that have changed, and whose former is still to build their messages."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

from restante.runtime.messages.frames import Key
from restante.runtime.messages.packing import packer
from restante.runtime.messages.trace_marks import Mark
from restante.runtime.scheduling.pool import SHARDS, KeyLane
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import REGISTERED, RESENDS, next_numbers
from restante.runtime.store.records import Entry

_KEYS_AN_ENTRY = 256


class Registered(NamedTuple):
    """The value of an entry in REGISTERED."""

    due: float  # when keys that failed may be tried again, or 0
    keys: Sequence[Key]
    origin: Mark | None  # the trace during which they were registered


def lanes(txn: Txn) -> dict[KeyLane, int]:
    """The lanes that hold keys, each with how many."""
    return {KeyLane(*lane): count for lane, count in REGISTERED.totals(txn).items()}


def register(
    txn: Txn, lane: KeyLane, keys: Sequence[Key], now: float, pause: float = 0, origin: Mark | None = None
) -> list[KeyLane]:
    """Spreads the keys over the lane's shards by their hash. Returns the shards that got any."""
    shards: dict[int, list[Key]] = defaultdict(list)
    pack, due = packer(), now + pause if pause else 0
    for key in keys:
        shards[crc32(pack(key)) % SHARDS].append(key)
    for shard, own in shards.items():
        pages = [own[start : start + _KEYS_AN_ENTRY] for start in range(0, len(own), _KEYS_AN_ENTRY)]
        numbers = next_numbers(txn, len(pages), now)
        entries = [Entry(number, len(page), Registered(due, page, origin)) for number, page in zip(numbers, pages)]
        REGISTERED.append(txn, lane.at_shard(shard), entries)
    if lane.only and keys:
        RESENDS.put(txn, (lane.source, lane.name), True)
    return list(map(lane.at_shard, shards))
