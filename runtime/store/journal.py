"""Keeps a ledger durable without paying for a random write on every message.

Each step appends its changes to the journal as one record. A checkpoint writes what they add up to into the tables, in
key order, and empties the journal. Most heads come and go between two checkpoints and never reach a table. Loading
reads the journal back over the tables; it holds results, not events, so no rule runs twice.
"""

from collections.abc import Iterator
from typing import Any

from restante.runtime.packing import pack, pack_plain, unpack
from restante.runtime.rules.ledger import Ledger
from restante.runtime.rules.plan import Plan
from restante.runtime.rules.tables import Table
from restante.runtime.store import local_pool
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import ADMITTED, BATCHES, FOLLOW_UPS, FRAMES, JOURNAL, LEDGER, MEMOS, META
from restante.runtime.store.records import Entry, Records


class _StoredTable:
    def __init__(self, journal: "Journal", records: Records) -> None:
        self._journal = journal
        self._records = records

    def get(self, key: Any) -> Any:
        return self._records.get(self._journal.txn, key)

    def items(self, every: int = 1) -> Iterator[tuple[Any, Any]]:
        return self._records.items(self._journal.txn, every)

    def __len__(self) -> int:
        return self._records.count(self._journal.txn)


class Journal:
    # These bound the deferral actor's memory, and the time that it takes to start.
    MAX_ENTRIES = 250_000
    MAX_BYTES = 32 * 2**20
    MAX_RECORDS = 5_000
    RESIDENT = 20_000
    RESIDENT_PAGES = 100

    def __init__(self, txn: Txn, plan: Plan) -> None:
        self.txn = txn  # the ledger reads through it, so its user sets it at the start of each step
        self._tables: dict[str, Table[Any, Any]] = {
            name: Table(_StoredTable(self, records), self.RESIDENT_PAGES if name == "pages" else self.RESIDENT)
            for name, records in LEDGER.items()
        }
        self.ledger = Ledger(plan, local_pool.read_summary(txn), self._tables.__getitem__)
        self._records = self._bytes = 0
        for _, record in JOURNAL.items(txn):
            self._records += 1
            self._bytes += len(record)
            for name, keys, values in unpack(record):
                self._tables[name].entries.update(zip(keys, values))
        for key in BATCHES.keys(txn):
            self.ledger.open_batch(local_pool.read_batch(txn, key))
        self._slots = {batch.id: batch.slot for batch in self.ledger.batches.values()}
        self.ledger.changed_batches.clear()
        self._stored_summary = pack(vars(self.ledger.summary))

    def changes(self) -> bytes | None:
        """The record of the step, or None if it changed nothing at all."""
        taken = [(name, *changed) for name, table in self._tables.items() if (changed := table.take_changes())[0]]
        if taken:
            return pack_plain(taken)
        return b"" if self.ledger.changed_batches or pack(vars(self.ledger.summary)) != self._stored_summary else None

    def commit(self, txn: Txn, record: bytes) -> None:
        ledger = self.ledger
        if record:
            JOURNAL.put(txn, self._records, record)
            self._records += 1
            self._bytes += len(record)
        for batch_id in ledger.changed_batches:
            if batch := ledger.batches.get(batch_id):
                self._slots[batch_id] = batch.slot
                BATCHES.put(txn, (batch_id, batch.slot), batch)
            else:
                BATCHES.put(txn, (batch_id, self._slots.pop(batch_id)), None)
        for place, *stream in ledger.freed_frames:
            FRAMES.delete(txn, place)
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

    def fullness(self) -> float:
        """1 or more when a checkpoint is due."""
        entries = sum(len(table.entries) for table in self._tables.values())
        return self._records and max(
            entries / self.MAX_ENTRIES, self._bytes / self.MAX_BYTES, self._records / self.MAX_RECORDS
        )

    def checkpoint(self, txn: Txn) -> None:
        self.txn = txn
        for name, table in self._tables.items():
            LEDGER[name].put_all(txn, table.unstored())
            table.reset()
        txn.raw.drop(txn.dbs[JOURNAL.name], delete=False)
        self._records = self._bytes = 0
