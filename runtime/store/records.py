"""The shapes of table in Restante's LMDB files. Keys and records are msgpack, and records have a checksum."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, islice, repeat
from operator import attrgetter, itemgetter, not_
from typing import Any, NamedTuple, TypeVar

from restante.runtime.messages.packing import Buffer, pack, pack_plain, seal, unpack, unseal
from restante.runtime.store.lmdb_file import Txn
from restante.topology.errors import DamagedRecord

T = TypeVar("T")
_ENTRIES_A_STEP = 1024
_LONGEST_KEY = 500  # LMDB allows 511 bytes
_HASHED = b"\xc1"  # the one byte that msgpack never uses
_EMPTY = seal(pack(()))  # what the ledger keeps of each row that is present, and reads for each child


def shortened(packed: bytes, longest: int = _LONGEST_KEY) -> bytes:
    return packed if len(packed) <= longest else _HASHED + hashlib.blake2b(packed, digest_size=32).digest()


def _shorts(keys: Iterable[Any]) -> list[bytes]:
    packed = list(map(pack_plain, keys))
    return list(map(shortened, packed)) if max(map(len, packed), default=0) > _LONGEST_KEY else packed


def _record(short: bytes, key: Any, value: Any, pack: Callable[[Any], bytes]) -> bytes:
    return seal(pack((key, value) if short[0] == _HASHED[0] else value))


def _value(short: bytes, record: Buffer, txn: Txn) -> Any:
    value = unpack(unseal(record, txn.name))
    return value[1] if short[0] == _HASHED[0] else value


def _entry(pair: tuple[Buffer, Buffer], txn: Txn) -> tuple[Any, Any]:
    short, record = pair
    value = unpack(unseal(record, txn.name))
    return value if short[:1] == _HASHED else (unpack(short), value)


class Records:
    """A dictionary. A long key is stored by its hash, and kept whole in the record."""

    def __init__(self, name: str, *, is_plain: bool = False) -> None:
        """Plain records hold no dates, decimals or UUIDs, and are packed faster."""
        self.name = name
        self.tables = [name]
        self._pack = pack_plain if is_plain else pack

    def get(self, txn: Txn, key: Any, default: Any = None) -> Any:
        data = txn.raw.get(short := shortened(pack_plain(key)), None, txn.dbs[self.name])
        return default if data is None else _value(short, data, txn)

    def get_all(self, txn: Txn, keys: Sequence[Any]) -> list[Any]:
        """None stands for each that is absent."""
        shorts = _shorts(keys)
        found = map(txn.raw.get, shorts, repeat(None), repeat(txn.dbs[self.name]))
        return [() if data == _EMPTY else data and _value(short, data, txn) for short, data in zip(shorts, found)]

    def put(self, txn: Txn, key: Any, value: Any) -> None:
        """None deletes."""
        if value is None:
            txn.raw.delete(shortened(pack_plain(key)), db=txn.dbs[self.name])
        else:
            txn.raw.put(
                short := shortened(pack_plain(key)), _record(short, key, value, self._pack), db=txn.dbs[self.name]
            )

    def put_all(self, txn: Txn, entries: Iterable[tuple[Any, Any]]) -> None:
        records = self.encoded(list(entries))
        self.write(txn, sorted(records), records)

    def encoded(self, entries: Sequence[tuple[Any, Any]]) -> dict[bytes, bytes | None]:
        """Keys and values as they are stored."""
        return {
            short: None
            if value is None
            else _EMPTY
            if value == () and short[0] != _HASHED[0]
            else _record(short, key, value, self._pack)
            for short, (key, value) in zip(_shorts(map(itemgetter(0), entries)), entries)
        }

    def write(self, txn: Txn, shorts: Sequence[bytes], records: Mapping[bytes, bytes | None]) -> None:
        """Some of what `encoded` gave. In key order this touches each page once."""
        db, values = txn.dbs[self.name], list(map(records.__getitem__, shorts))
        for short in compress(shorts, map(not_, values)):
            txn.raw.delete(short, db=db)
        txn.raw.cursor(db).putmulti(compress(zip(shorts, values), values))

    def items(self, txn: Txn, every: int = 1) -> Iterator[tuple[Any, Any]]:
        cursor = txn.raw.cursor(txn.dbs[self.name])
        if every == 1:
            return (_entry(pair, txn) for pair in cursor)
        # Passing over keys alone takes half the time.
        return (_entry(cursor.item(), txn) for _ in islice(cursor.iternext(values=False), 0, None, every))

    def page(self, txn: Txn, start: bytes, most: int) -> tuple[list[tuple[Any, Any]], bytes | None]:
        """Entries from a position on, and the position of the next page if there is one. The first is at b""."""
        cursor = txn.raw.cursor(txn.dbs[self.name])
        found = list(islice(cursor, most + 1)) if cursor.set_range(start) else []
        return [_entry(pair, txn) for pair in found[:most]], bytes(found[most][0]) if found[most:] else None

    def containing(self, txn: Txn, needle: bytes) -> Iterator[tuple[Any, Any]]:
        """The entries whose stored key or record has these bytes. The others are not unpacked."""
        pairs = txn.raw.cursor(txn.dbs[self.name])
        return (_entry(pair, txn) for pair in pairs if needle in pair[0] or needle in pair[1])

    def keys(self, txn: Txn) -> list[Any]:
        """It reads only the records of long keys."""
        cursor = txn.raw.cursor(txn.dbs[self.name])
        return [
            _entry(cursor.item(), txn)[0] if short[:1] == _HASHED else unpack(short)
            for short in cursor.iternext(values=False)
        ]

    def count(self, txn: Txn) -> int:
        return int(txn.raw.stat(txn.dbs[self.name])["entries"])


class Blobs:
    """Frames, which carry their own checksums, under short keys."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tables = [name]

    def get(self, txn: Txn, key: Any) -> Buffer:
        data: Buffer | None = txn.raw.get(pack_plain(key), db=txn.dbs[self.name])
        if data is None:
            raise DamagedRecord(f"A frame is missing from {txn.name}.")
        return data

    def values(self, txn: Txn) -> Iterable[Buffer]:
        yield from txn.raw.cursor(txn.dbs[self.name]).iternext(keys=False)

    def put(self, txn: Txn, key: Any, data: Buffer) -> None:
        txn.raw.put(pack_plain(key), data, db=txn.dbs[self.name])

    def delete(self, txn: Txn, key: Any) -> None:
        txn.raw.delete(pack_plain(key), db=txn.dbs[self.name])


class Ordered:
    """Bytes under keys that are bytes, in the order of those. The caller seals what needs a checksum."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tables = [name]

    def get(self, txn: Txn, key: bytes) -> bytes | None:
        data: bytes | None = txn.raw.get(key, None, txn.dbs[self.name])
        return data

    def put_all(self, txn: Txn, entries: Iterable[tuple[bytes, bytes]]) -> None:
        txn.raw.cursor(txn.dbs[self.name]).putmulti(entries)

    def delete_all(self, txn: Txn, keys: Iterable[bytes]) -> None:
        for key in keys:
            txn.raw.delete(key, db=txn.dbs[self.name])

    def delete_first(self, txn: Txn, prefix: bytes, count: int) -> None:
        cursor = txn.raw.cursor(txn.dbs[self.name])
        cursor.set_range(prefix)
        for _ in range(count):
            cursor.delete()

    def under(self, txn: Txn, prefix: bytes, after: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """For each key that starts with `prefix`, its rest and its value, from the first rest above `after`."""
        cursor, start = txn.raw.cursor(txn.dbs[self.name]), len(prefix)
        if cursor.set_range(prefix + after + b"\0"):
            for key, data in cursor:
                if key[:start] != prefix:
                    return
                yield key[start:], data

    def count(self, txn: Txn) -> int:
        return int(txn.raw.stat(txn.dbs[self.name])["entries"])


class Entry(NamedTuple):
    number: int
    messages: int
    value: Any


class Lanes:
    """First-in, first-out queues with a running count of messages, so that a backlog is sized without a scan."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._totals = Records(f"{name}.totals")
        self.tables = [name, self._totals.name]

    def totals(self, txn: Txn) -> dict[Any, int]:
        """The lanes that are not empty."""
        return dict(self._totals.items(txn))

    def append(self, txn: Txn, lane: Any, entries: Sequence[Entry]) -> None:
        prefix, db = pack_plain(lane), txn.dbs[self.name]
        for entry in entries:
            txn.raw.put(prefix + entry.number.to_bytes(8), seal(pack(entry[1:])), db=db)
        self._count(txn, lane, sum(entry.messages for entry in entries))

    def remove(self, txn: Txn, lane: Any, entries: Sequence[Entry]) -> None:
        prefix, db = pack_plain(lane), txn.dbs[self.name]
        gone = [entry.messages for entry in entries if txn.raw.delete(prefix + entry.number.to_bytes(8), db=db)]
        self._count(txn, lane, -sum(gone))

    def revise(self, txn: Txn, lane: Any, revised: Callable[[Entry], Entry]) -> None:
        """Replaces each entry that the function changes, and removes one that it leaves without messages."""
        changed = [(entry, new) for entry in self.entries(txn, lane) if (new := revised(entry)) is not entry]
        if changed:
            self.remove(txn, lane, [old for old, _ in changed])
            self.append(txn, lane, [new for _, new in changed if new.messages])

    def _count(self, txn: Txn, lane: Any, change: int) -> None:
        self._totals.put(txn, lane, self._totals.get(txn, lane, 0) + change or None)

    def entries(self, txn: Txn, lane: Any, after: int = -1) -> Iterator[Entry]:
        prefix, cursor = pack_plain(lane), txn.raw.cursor(txn.dbs[self.name])
        if cursor.set_range(prefix + (after + 1).to_bytes(8)):
            for key, data in cursor:
                if key[:-8] != prefix:
                    return
                yield Entry(int.from_bytes(key[-8:]), *unpack(unseal(data, txn.name)))

    def before(self, txn: Txn, lane: Any, number: int) -> int | None:
        """The number of the last entry below this one."""
        prefix, cursor = pack_plain(lane), txn.raw.cursor(txn.dbs[self.name])
        is_found = cursor.prev() if cursor.set_range(prefix + number.to_bytes(8)) else cursor.last()
        return int.from_bytes(cursor.key()[-8:]) if is_found and cursor.key()[:-8] == prefix else None

    def head(self, txn: Txn, lane: Any) -> Entry:
        """The oldest entry of a lane that has a total."""
        for entry in self.entries(txn, lane):
            return entry
        raise LookupError(f"{self.name} counts messages of {lane!r}, and holds none")

    def clear(self, txn: Txn, lane: Any) -> None:
        while entries := self.first(txn, lane, 2**20):
            self.remove(txn, lane, entries)

    def first(self, txn: Txn, lane: Any, messages: int, entries: int = _ENTRIES_A_STEP) -> list[Entry]:
        """The oldest entries that hold at most this many messages, and at least one entry."""
        return leading(self.entries(txn, lane), attrgetter("messages"), messages, entries)


def leading(items: Iterable[T], count: Callable[[T], int], messages: int, most: int = _ENTRIES_A_STEP) -> list[T]:
    """The first items that hold at most this many messages, and at least one item."""
    taken: list[T] = []
    for item in items:
        messages -= count(item)
        if taken and (messages < 0 or len(taken) == most):
            break
        taken.append(item)
    return taken


def table_names(*tables: Records | Blobs | Ordered | Lanes) -> list[str]:
    return [name for table in tables for name in table.tables]
