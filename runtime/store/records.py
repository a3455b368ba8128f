"""The three shapes of table in Restante's LMDB files. Keys and records are msgpack, and records have a checksum."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from restante.runtime.packing import Buffer, pack, pack_plain, packer, seal, unpack, unseal
from restante.runtime.store.lmdb_file import Txn
from restante.topology.errors import DamagedRecord

_LONGEST_KEY = 500  # LMDB allows 511 bytes
_HASHED = b"\xc1"  # the one byte that msgpack never uses
_EMPTY = seal(pack(()))


def _hashed(packed: bytes) -> bytes:
    return _HASHED + hashlib.blake2b(packed, digest_size=32).digest()


class Records:
    """A dictionary. A long key is stored by its hash, and kept whole in the record."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tables = [name]

    def get(self, txn: Txn, key: Any, default: Any = None) -> Any:
        if is_long := len(packed := pack_plain(key)) > _LONGEST_KEY:
            packed = _hashed(packed)
        if (data := txn.raw.get(packed, None, txn.dbs[self.name])) is None:
            return default
        if data == _EMPTY:  # what the ledger keeps of each row that is present, and reads for each child
            return ()
        value = unpack(unseal(data, txn.name))
        return value[1] if is_long else value

    def put(self, txn: Txn, key: Any, value: Any) -> None:
        """None deletes."""
        self.put_all(txn, [(key, value)])

    def put_all(self, txn: Txn, entries: Iterable[tuple[Any, Any]]) -> None:
        """Writes in key order, which touches each page once. Keys must be distinct."""
        write, db = packer(), txn.dbs[self.name]
        kept, dropped = [], []
        last, sealed = None, b""  # many entries of a large table have the same value
        for key, value in entries:
            packed = pack_plain(key)
            if len(packed) > _LONGEST_KEY:
                packed, value = _hashed(packed), value if value is None else (key, value)
            if value is None:
                dropped.append(packed)
                continue
            if value is not last:
                last, sealed = value, seal(write(value))
            kept.append((packed, sealed))
        for packed in sorted(dropped):
            txn.raw.delete(packed, db=db)
        if kept:
            txn.raw.cursor(db).putmulti(sorted(kept))

    def items(self, txn: Txn, every: int = 1) -> Iterator[tuple[Any, Any]]:
        for short, data in islice(txn.raw.cursor(txn.dbs[self.name]), 0, None, every):
            value = unpack(unseal(data, txn.name))
            yield value if short[:1] == _HASHED else (unpack(short), value)

    def keys(self, txn: Txn) -> list[Any]:
        """Only for tables whose keys are short."""
        return [unpack(short) for short in txn.raw.cursor(txn.dbs[self.name]).iternext(values=False)]

    def count(self, txn: Txn) -> int:
        return int(txn.raw.stat(txn.dbs[self.name])["entries"])


class Blobs:
    """Frames, which carry their own checksums, under short keys."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tables = [name]

    def get(self, txn: Txn, key: Any) -> Buffer:
        if (data := txn.raw.get(pack_plain(key), db=txn.dbs[self.name])) is None:
            raise DamagedRecord(f"A frame is missing from {txn.name}.")
        return data  # type: ignore[no-any-return]

    def values(self, txn: Txn) -> Iterable[Buffer]:
        return txn.raw.cursor(txn.dbs[self.name]).iternext(keys=False)  # type: ignore[no-any-return]

    def put(self, txn: Txn, key: Any, data: Buffer) -> None:
        txn.raw.put(pack_plain(key), data, db=txn.dbs[self.name])

    def delete(self, txn: Txn, key: Any) -> None:
        txn.raw.delete(pack_plain(key), db=txn.dbs[self.name])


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

    def _count(self, txn: Txn, lane: Any, change: int) -> None:
        self._totals.put(txn, lane, self._totals.get(txn, lane, 0) + change or None)

    def entries(self, txn: Txn, lane: Any, after: int = -1) -> Iterator[Entry]:
        prefix, cursor = pack_plain(lane), txn.raw.cursor(txn.dbs[self.name])
        if cursor.set_range(prefix + (after + 1).to_bytes(8)):
            for key, data in cursor:
                if key[:-8] != prefix:
                    return
                yield Entry(int.from_bytes(key[-8:]), *unpack(unseal(data, txn.name)))

    def clear(self, txn: Txn, lane: Any) -> None:
        while entries := self.first(txn, lane, 2**20):
            self.remove(txn, lane, entries)

    def first(self, txn: Txn, lane: Any, messages: int, entries: int = 1024) -> list[Entry]:
        """The oldest entries that hold at most this many messages, and at least one entry."""
        taken: list[Entry] = []
        for entry in self.entries(txn, lane):
            messages -= entry.messages
            if taken and (messages < 0 or len(taken) == entries):
                break
            taken.append(entry)
        return taken


def table_names(*tables: Records | Blobs | Lanes) -> list[str]:
    return [name for table in tables for name in table.tables]
