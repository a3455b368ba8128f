"""Keeps a ledger durable without paying for a random write on every message.

Each step appends its changes to the journal as one record. A checkpoint writes what they add up to into the tables, in
key order and in slices, and then drops those records. Most heads come and go between two checkpoints and never reach a
table. Loading reads the journal back over the tables. It holds results, not events, so no rule runs twice and a
checkpoint that was cut short does no harm.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from restante.runtime.ledger.effects import Effects
from restante.runtime.ledger.ledger import Ledger
from restante.runtime.ledger.tables import Changes
from restante.runtime.messages.packing import Buffer, pack_plain, packed_items, unpack
from restante.runtime.scheduling.plan import Plan
from restante.runtime.store import local_pool
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import (
    ADMITTED,
    BATCHES,
    FOLLOW_UPS,
    FRAMES,
    JOURNAL,
    KEPT,
    LEDGER,
    MEMOS,
    META,
    REQUESTS,
    BatchKey,
)
from restante.runtime.store.records import Entry

_PAGED = ("pages", "strangers")  # their entries are large


class _StoredTable:
    def __init__(self, journal: "Journal", name: str) -> None:
        self._journal = journal
        self._records = LEDGER[name]
        self.resident = journal.RESIDENT_PAGES if name in _PAGED else journal.RESIDENT

    def get(self, key: object) -> object:
        return self._records.get(self._journal.txn, key)

    def get_all(self, keys: Sequence[object]) -> Sequence[object]:
        return self._records.get_all(self._journal.txn, keys)

    def items(self, every: int = 1) -> Iterator[tuple[object, object]]:
        return self._records.items(self._journal.txn, every)

    def __len__(self) -> int:
        return self._records.count(self._journal.txn)


class _PackedPages(_StoredTable):
    """The table of pages as the journal leaves it, for a reader. Pages are most of a journal and few are looked at, so
    each is unpacked only when it is asked for."""

    def __init__(self, journal: "Journal") -> None:
        super().__init__(journal, "pages")
        self.resident = -1
        self.newer: dict[object, Buffer] = {}

    def get(self, key: object) -> object:
        return unpack(self.newer[key]) if key in self.newer else super().get(key)

    def get_all(self, keys: Sequence[object]) -> Sequence[object]:
        return list(map(self.get, keys))

    def items(self, every: int = 1) -> Iterator[tuple[object, object]]:
        yield from ((key, page) for key, page in super().items(every) if key not in self.newer)
        yield from ((key, self.get(key)) for key in list(self.newer)[::every])


def _record(changes: Mapping[str, Changes]) -> bytes:
    return pack_plain([(name, own.keys, own.values) for name, own in changes.items()])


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

    def __init__(self, txn: Txn, plan: Plan, *, is_only_read: bool = False) -> None:
        self.txn = txn  # the ledger reads through it, so its user sets it at the start of each step
        batches = [local_pool.open_batch(txn, key) for key in local_pool.open_batches(txn)]
        packed = {"pages": _PackedPages(self)} if is_only_read else {}
        summary = local_pool.read_summary(txn)
        self.ledger = Ledger(
            plan, summary, lambda name: packed[name] if name in packed else _StoredTable(self, name), batches
        )
        self._tables = self.ledger.tables
        self._sizes: dict[int, int] = {}  # of the records, by number
        for number, record in JOURNAL.items(txn):
            self._sizes[number] = len(record)
            for table, keys, values in map(packed_items, packed_items(record)):
                if (name := unpack(table)) in packed:
                    packed[name].newer.update(zip(unpack(keys), packed_items(values)))
                else:
                    self._tables[name].replay(Changes(unpack(keys), unpack(values)))
        self._bytes = sum(self._sizes.values())
        self._slices: Iterator[int] | None = None
        self._owed = 0  # entries that the checkpoint should have done, to keep well ahead of the changes
        self._is_flush_wanted = False
        self._stored_summary = pack_plain(self.ledger.summary)

    def record_of(self, effects: Effects) -> bytes | None:
        """What `commit` needs, or None if the step changed nothing at all. It is made before the store is locked."""
        changed = sum(len(own.keys) for own in effects.changes.values())
        self._owed = max(0, self._owed * self.is_checkpointing) + 2 * changed
        if changed:
            return _record(effects.changes)
        has_batches = effects.opened_batches or effects.closed_batches
        return b"" if has_batches or pack_plain(self.ledger.summary) != self._stored_summary else None

    def commit(self, txn: Txn, effects: Effects, record: bytes) -> None:
        if record:
            self._append(txn, record)
        for batch in effects.closed_batches.values():
            BATCHES.put(txn, BatchKey(batch.id, batch.worker_index), None)
        for batch in effects.opened_batches.values():
            BATCHES.put(txn, BatchKey(batch.id, batch.worker_index), batch)
        for frame in effects.freed_frames:
            FRAMES.delete(txn, frame.frame_id)
            KEPT.put(txn, frame.frame_id, None)
            ADMITTED.remove(txn, (frame.source, frame.name), [Entry(frame.frame_id, 1, None)])
        if effects.memos:
            MEMOS.put_all(txn, effects.memos.items())
        if effects.follow_ups:
            FOLLOW_UPS.append(txn, "", [Entry(effects.follow_ups_id, len(effects.follow_ups), effects.follow_ups)])
        for page in effects.requests:
            REQUESTS.append(txn, (page.source, page.name), [Entry(page.id, len(page.keys), page.keys)])
        META.put(txn, "summary", self.ledger.summary)
        self._stored_summary = pack_plain(self.ledger.summary)

    def _append(self, txn: Txn, record: bytes) -> None:
        JOURNAL.put(txn, number := next(reversed(self._sizes), 0) + 1, record)
        self._sizes[number] = len(record)
        self._bytes += len(record)

    def fullness(self) -> float:
        """1 or more when a checkpoint is due."""
        entries = sum(table.in_memory() for table in self._tables.values())
        return len(self._sizes) and max(
            entries / self.MAX_ENTRIES,
            self.ledger.present.in_memory() / self.MAX_PRESENT,
            self._bytes / self.MAX_BYTES,
            len(self._sizes) / self.MAX_RECORDS,
        )

    def flush(self) -> None:
        """Asks for a checkpoint that leaves nothing in the journal of what has been committed by now."""
        self._is_flush_wanted = bool(self._sizes)

    @property
    def is_checkpointing(self) -> bool:
        return self._slices is not None or self._is_flush_wanted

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
        is_flush, self._is_flush_wanted = self._is_flush_wanted, False
        if not is_flush and self._carry_heads():
            del tables["heads"]
        for name, changes in [(name, table.begin_checkpoint()) for name, table in tables.items()]:
            size, records, shorts = self.SLICE // _weight(name) + 1, {}, []
            entries = zip(changes.keys, changes.values)
            while part := LEDGER[name].encoded(list(islice(entries, size))):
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
        """While messages flow, most heads are about to go. A new record is then a cheaper home than their table."""
        heads = self._tables["heads"]
        if self.fullness() < 1 or len(self._sizes) < 2 or heads.in_memory() > 3 * len(self.ledger.running):
            return False
        record = _record({"heads": heads.unstored()})
        if is_small := len(record) < self.MAX_BYTES // 4:
            self._append(self.txn, record)
        return is_small
