"""Keeps a ledger durable without paying for a random write on every message.

Each step appends its changes to the journal as one record. A checkpoint writes what they add up to into the tables, in
key order and in slices, and then drops those records. Most heads come and go between two checkpoints and never reach a
table. Loading reads the journal back over the tables. It holds results, not events, so no rule runs twice and a
checkpoint that was cut short does no harm.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.tables import Table
from restante.runtime.messages.packing import pack, pack_plain, unpack
from restante.runtime.scheduling.plan import Plan
from restante.runtime.store import local_pool
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import ADMITTED, BATCHES, FOLLOW_UPS, FRAMES, JOURNAL, KEPT, LEDGER, MEMOS, META
from restante.runtime.store.records import Entry, Records, encoded

_PAGED = ("pages", "strangers")  # their entries are large


class _StoredTable:
    def __init__(self, journal: "Journal", records: Records) -> None:
        self._journal = journal
        self._records = records

    def get(self, key: Any) -> Any:
        return self._records.get(self._journal.txn, key)

    def get_all(self, keys: Sequence[Any]) -> list[Any]:
        return self._records.get_all(self._journal.txn, keys)

    def items(self, every: int = 1) -> Iterator[tuple[Any, Any]]:
        return self._records.items(self._journal.txn, every)

    def __len__(self) -> int:
        return self._records.count(self._journal.txn)


def _weight(table: str) -> int:
    return 64 if table in _PAGED else 1


class Journal:
    # These bound the deferral actor's memory, and the time that it takes to start.
    MAX_ENTRIES = 100_000
    MAX_PRESENT = 45_000  # of those. They will have to be written anyway, so little is won by keeping them
    MAX_BYTES = 20 * 2**20
    MAX_RECORDS = 5_000
    RESIDENT = 20_000
    RESIDENT_PAGES = 100
    SLICE = 8_000  # entries that a checkpoint writes at a time, so that an urgent message does not wait for it all

    def __init__(self, txn: Txn, plan: Plan) -> None:
        self.txn = txn  # the ledger reads through it, so its user sets it at the start of each step
        self._tables: dict[str, Table[Any, Any]] = {
            name: Table(_StoredTable(self, records), self.RESIDENT_PAGES if name in _PAGED else self.RESIDENT)
            for name, records in LEDGER.items()
        }
        self.ledger = Ledger(plan, local_pool.read_summary(txn), self._tables.__getitem__)
        self._sizes: dict[int, int] = {}  # of the records, by number
        for number, record in JOURNAL.items(txn):
            self._sizes[number] = len(record)
            for name, keys, values in unpack(record):
                self._tables[name].entries.update(zip(keys, values))
        self._bytes = sum(self._sizes.values())
        self._slices: Iterator[int] | None = None
        self._owed = 0  # entries that the checkpoint should have done, to keep well ahead of the changes
        for key in BATCHES.keys(txn):
            self.ledger.open_batch(local_pool.read_batch(txn, key))
        self._worker_indexes = {batch.id: batch.worker_index for batch in self.ledger.batches.values()}
        self.ledger.changed_batches.clear()
        self._stored_summary = pack(vars(self.ledger.summary))

    def changes(self) -> bytes | None:
        """The record of the step, or None if it changed nothing at all."""
        taken = [(name, *changed) for name, table in self._tables.items() if (changed := table.take_changes())[0]]
        self._owed = max(0, self._owed * self.is_checkpointing) + 2 * sum(len(keys) for _, keys, _ in taken)
        if taken:
            return pack_plain(taken)
        return b"" if self.ledger.changed_batches or pack(vars(self.ledger.summary)) != self._stored_summary else None

    def commit(self, txn: Txn, record: bytes) -> None:
        ledger = self.ledger
        if record:
            self._append(txn, record)
        for batch_id in ledger.changed_batches:
            if batch := ledger.batches.get(batch_id):
                self._worker_indexes[batch_id] = batch.worker_index
                BATCHES.put(txn, (batch_id, batch.worker_index), batch)
            else:
                BATCHES.put(txn, (batch_id, self._worker_indexes.pop(batch_id)), None)
        for place, *stream in ledger.freed_frames:
            FRAMES.delete(txn, place)
            KEPT.put(txn, place, None)
            ADMITTED.remove(txn, stream, [Entry(place, 1, None)])
        if ledger.memos:
            MEMOS.put_all(txn, ledger.memos.items())
        if ledger.follow_ups:
            FOLLOW_UPS.append(txn, "", [Entry(ledger.new_id(), len(ledger.follow_ups), ledger.follow_ups)])
        META.put(txn, "summary", vars(ledger.summary))
        self._stored_summary = pack(vars(ledger.summary))
        ledger.changed_batches.clear()
        ledger.freed_frames.clear()
        ledger.memos, ledger.follow_ups = {}, []

    def _append(self, txn: Txn, record: bytes) -> None:
        JOURNAL.put(txn, number := next(reversed(self._sizes), 0) + 1, record)
        self._sizes[number] = len(record)
        self._bytes += len(record)

    def fullness(self) -> float:
        """1 or more when a checkpoint is due."""
        entries = sum(len(table.entries) for table in self._tables.values())
        return len(self._sizes) and max(
            entries / self.MAX_ENTRIES,
            len(self.ledger.present.entries) / self.MAX_PRESENT,
            self._bytes / self.MAX_BYTES,
            len(self._sizes) / self.MAX_RECORDS,
        )

    @property
    def is_checkpointing(self) -> bool:
        return self._slices is not None

    @property
    def is_behind(self) -> bool:
        """Whether the checkpoint needs another slice before the next step."""
        return self.is_checkpointing and self._owed > 0

    def checkpoint(self, txn: Txn) -> None:
        """Does the next slice of one."""
        self.txn, self._slices, room = txn, self._slices or self._whole_checkpoint(), self.SLICE
        self._owed -= room
        for work in self._slices:
            if (room := room - work) <= 0:
                return
        self._slices = None

    def _whole_checkpoint(self) -> Iterator[int]:
        """Yields wherever it may pause, with how much it has done since."""
        covered, tables = list(self._sizes), dict(self._tables)
        if self._carry_heads():
            del tables["heads"]
        for name, changes in [(name, table.begin_checkpoint()) for name, table in tables.items()]:
            size, records, shorts = self.SLICE // _weight(name) + 1, {}, []
            while part := encoded(list(islice(changes, size))):
                records.update(part)
                shorts += sorted(part)
                yield len(part) * _weight(name) // 2
            shorts.sort()  # only merges the parts
            for start in range(0, len(shorts), size):
                LEDGER[name].write(self.txn, some := shorts[start : start + size], records)
                yield len(some) * _weight(name)
        JOURNAL.put_all(self.txn, dict.fromkeys(covered).items())
        self._bytes -= sum(map(self._sizes.pop, covered))
        for table in tables.values():
            table.end_checkpoint()

    def _carry_heads(self) -> bool:
        """While messages flow, most heads are about to go. A new record is then a cheaper place than their table."""
        heads = self.ledger.heads
        if self.fullness() < 1 or len(self._sizes) < 2 or len(heads.entries) > 3 * len(self.ledger.running):
            return False
        unstored = dict(heads.unstored())
        record = pack_plain([("heads", list(unstored), list(unstored.values()))])
        if is_small := len(record) < self.MAX_BYTES // 4:
            self._append(self.txn, record)
        return is_small
