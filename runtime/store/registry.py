"""Keys that were registered and wait for their former."""

from collections import defaultdict
from collections.abc import Sequence
from zlib import crc32

from restante.runtime.frames import Key
from restante.runtime.packing import packer
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import REGISTERED, next_numbers
from restante.runtime.store.records import Entry

SHARDS = 16  # fixed, so that a key has one lane, and so one worker, even after the pool is resized
_KEYS_AN_ENTRY = 256


def register(
    txn: Txn, source: str, name: str, keys: Sequence[Key], now: float, failures: int = 0, pause: float = 0
) -> list[int]:
    """Returns the shards that got keys."""
    shards: dict[int, list[Key]] = defaultdict(list)
    pack = packer()
    for key in keys:
        shards[crc32(pack(key)) % SHARDS].append(key)
    for shard, own in shards.items():
        pages = [own[start : start + _KEYS_AN_ENTRY] for start in range(0, len(own), _KEYS_AN_ENTRY)]
        numbers = next_numbers(txn, source, len(pages), now)
        entries = [
            Entry(number, len(page), (now + pause if pause else 0, page)) for number, page in zip(numbers, pages)
        ]
        REGISTERED.append(txn, (source, name, shard, failures), entries)
    return list(shards)
