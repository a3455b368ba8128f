"""Scheduled messages, in the node's store. Every function works inside its caller's transaction.

Invariants:

1. A message is in DUE until the transaction that fires or cancels it, so it has exactly one outcome.
2. Each message in DUE has an entry in OBJECTS. Firing leaves that entry, since deleting it would rewrite a page for
   each message. So an entry with no message stands for one that has fired, unless DAMAGED has its slot.
3. A cancel deletes all entries of its object, and leaves one record in CANCELS.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice, repeat, takewhile
from typing import Literal, NamedTuple

from restante.runtime.messages.drafts import runs
from restante.runtime.messages.frames import DELETE, FULL_BYTES, MAX_MESSAGES, Frame, Key
from restante.runtime.scheduling.layout import Layout
from restante.runtime.scheduling.pool import Worker
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store.ids import IDS
from restante.runtime.store.lmdb_file import SCHEDULED, Txn
from restante.runtime.store.records import Ordered, Records, table_names
from restante.runtime.store.schedule_records import (
    SLOT,
    due_of,
    frames_of,
    is_whole,
    kind_of,
    object_prefix,
    row_of,
    stream_prefix,
)
from restante.topology.sources import OUTBOX_FEED

DUE = Ordered(SCHEDULED)  # by stream and slot: a record
OBJECTS = Ordered("scheduled.objects")  # by stream, key and slot: the node's number when the message was accepted
DAMAGED = Ordered("scheduled.damaged")  # by stream and slot: what was found in place of a record
CANCELS = Records("scheduled.cancels")  # by source, class and key: the Outcome that the last cancel left
TOTALS = Records("scheduled.totals")  # by stream: how many are in DUE
COUNTS = Records("scheduled.counts")  # by stream: Counts
STATE = Records("scheduled.state")  # single values
TABLES = table_names(DUE, OBJECTS, DAMAGED, CANCELS, TOTALS, COUNTS, STATE)


class Scheduled(NamedTuple):
    """A message that has yet to fire."""

    source: str
    name: str
    key: Key  # as frames hold it; None if the record is damaged
    due: float
    is_delete: bool
    slot: bytes  # its position in the order of firing


class Counts(NamedTuple):
    """What has become of a stream's scheduled messages, since the store was made."""

    fired: int = 0
    cancelled: int = 0
    too_late: int = 0  # cancels that found nothing left to cancel, after a message of their object had fired
    damaged: int = 0


class Outcome(NamedTuple):
    """How a scheduled message ended."""

    state: Literal["fired", "cancelled", "damaged"]
    due: float
    cancel_at: float | None = None  # when a cancel was made; for a message that fired, it came too late


class _Entry(NamedTuple):
    """An entry of OBJECTS, with its message's record if that has yet to fire."""

    slot: bytes
    number: int
    record: bytes | None


def worker_for(layout: Layout, source: str) -> Worker:
    """The worker that fires a source's messages. Where cancels pass through formation, it has to be one of those."""
    declared = layout.app.sources[source]
    if OUTBOX_FEED in declared.feed_names:
        return layout.formation(source).worker_for(declared.feed_names.index(OUTBOX_FEED))
    return layout.formation(source).worker_for(0) if declared.has_follow_ups else layout.sending.worker_for(source)


def totals(txn: Txn) -> dict[Stream, int]:
    """How many messages have yet to fire, for each source and class that has any."""
    return dict(TOTALS.items(txn))


def counts(txn: Txn) -> dict[Stream, Counts]:
    return {stream: Counts(*stored) for stream, stored in COUNTS.items(txn)}


def next_due(txn: Txn, streams: Iterable[Stream] | None = None) -> float | None:
    """The earliest due time in these streams, by default in all. It may have passed."""
    return next((due_of(slot) for slot, _, _ in _in_order(txn, streams)), None)


def page(txn: Txn, streams: Iterable[Stream] | None = None, *, after: bytes = b"", most: int = 100) -> list[Scheduled]:
    """Messages in the order of firing. `after` is the slot of the last one on the page before."""
    return [_listed(stream, slot, record) for slot, stream, record in islice(_in_order(txn, streams, after), most)]


def of_object(txn: Txn, stream: Stream, key: Key) -> list[Scheduled]:
    """An object's messages that have yet to fire, in that order. `key` is as frames hold it."""
    return [_listed(stream, slot, record) for slot, _, record in _entries(txn, stream, key) if record is not None]


def message(txn: Txn, scheduled: Scheduled) -> Frame | None:
    """A frame of that one message, without a number. None if it is damaged, or no longer scheduled."""
    record = DUE.get(txn, stream_prefix((scheduled.source, scheduled.name)) + scheduled.slot)
    return frames_of([record])[0] if record and is_whole(record) else None


def last_outcome(txn: Txn, stream: Stream, key: Key) -> Outcome | None:
    """How the last of an object's scheduled messages ended. That is kept for a week, or for `retention` if less."""
    if ended := [entry for entry in _entries(txn, stream, key) if entry.record is None]:
        return _outcome(txn, stream, ended[-1].slot)
    return Outcome(*stored) if (stored := CANCELS.get(txn, (*stream, key))) else None


def add(txn: Txn, stream: Stream, keys: Sequence[Key], records: Sequence[bytes], due: float, number: int) -> None:
    """`number` places the messages among all that the node has accepted."""
    prefix, slots = stream_prefix(stream), _new_slots(txn, due, len(keys))
    DUE.put_all(txn, zip(map(prefix.__add__, slots), records))
    entries = sorted(object_prefix(prefix, key) + slot for key, slot in zip(keys, slots))
    OBJECTS.put_all(txn, zip(entries, repeat(number.to_bytes(8))))
    _add_to_total(txn, stream, len(keys))


def cancel(txn: Txn, stream: Stream, key: Key, now: float, *, before: int | None = None) -> int:
    """Cancels an object's scheduled messages, and returns how many. `key` is as frames hold it.

    With `before`, only those that were accepted by the time that the node gave out this number.
    """
    entries = [each for each in _entries(txn, stream, key) if before is None or each.number <= before]
    if not entries:
        return 0
    prefix, waiting = stream_prefix(stream), {slot: record for slot, _, record in entries if record is not None}
    OBJECTS.delete_all(txn, (object_prefix(prefix, key) + each.slot for each in entries))
    DUE.delete_all(txn, map(prefix.__add__, waiting))
    if any(is_whole(record) and kind_of(row_of(record).kind).is_once for record in waiting.values()):
        IDS.put(txn, (stream[0], (stream[1], key)), None)  # it was never sent, so its key may be published again
    outcome = Outcome("cancelled", due_of(max(waiting))) if waiting else _outcome(txn, stream, entries[-1].slot)
    CANCELS.put(txn, (*stream, key), outcome._replace(cancel_at=now))
    _add_to_total(txn, stream, -len(waiting))
    _count(txn, stream, Counts(cancelled=len(waiting), too_late=int(outcome.state == "fired")))
    return len(waiting)


def forget_outcomes(txn: Txn, stream: Stream, key: Key) -> None:
    """Erases how an object's scheduled messages have ended."""
    prefix, ended = stream_prefix(stream), [each.slot for each in _entries(txn, stream, key) if each.record is None]
    OBJECTS.delete_all(txn, map(object_prefix(prefix, key).__add__, ended))
    DAMAGED.delete_all(txn, map(prefix.__add__, ended))
    CANCELS.put(txn, (*stream, key), None)


def bring_forward(txn: Txn, messages: Iterable[Scheduled], now: float) -> int:
    """Makes messages due now, in their order, and returns how many of them are still scheduled.

    They fire as any others do, so ring `worker_for` their source after the commit.
    """
    found = 0
    for source, name, key, due, _, slot in sorted(messages, key=lambda each: each.slot):
        prefix = stream_prefix((source, name))
        if key is None or (record := DUE.get(txn, prefix + slot)) is None:
            continue
        found += 1
        if due > now:
            own, (new,) = object_prefix(prefix, key), _new_slots(txn, now, 1)
            DUE.put_all(txn, [(prefix + new, record)])
            OBJECTS.put_all(txn, [(own + new, OBJECTS.get(txn, own + slot) or b"")])
            DUE.delete_all(txn, [prefix + slot])
            OBJECTS.delete_all(txn, [own + slot])
    return found


def take_due(txn: Txn, streams: Iterable[Stream], until: float) -> list[Frame]:
    """Removes a frame's worth of the first messages that are due by `until`. The caller appends them to the outbox.

    A damaged record is set aside, and the others go on.
    """
    last, room = SLOT.pack(until, 2**64 - 1), FULL_BYTES
    taken: list[tuple[bytes, Stream, bytes]] = []
    for each in islice(_in_order(txn, streams), MAX_MESSAGES):
        if each[0] > last or room <= 0:
            break
        taken.append(each)
        room -= len(each[2])
    records = [record for _, _, record in taken if is_whole(record)]
    damaged = [each for each in taken if not is_whole(each[2])] if len(records) < len(taken) else []
    DAMAGED.put_all(txn, [(stream_prefix(stream) + slot, record) for slot, stream, record in damaged])
    for stream, count in Counter([stream for _, stream, _ in taken]).items():
        lost = sum(own == stream for _, own, _ in damaged)
        DUE.delete_first(txn, stream_prefix(stream), count)
        _add_to_total(txn, stream, -count)
        _count(txn, stream, Counts(fired=count - lost, damaged=lost))
    return frames_of(records)


def overdue(txn: Txn, stream: Stream, keys: Iterable[Key], now: float) -> dict[Key, list[bytes]]:
    """The slots of these objects' messages that are due. A damaged one is left for `take_due` to set aside."""
    if not DUE.count(txn) or (first := next_due(txn, [stream])) is None or first > now:
        return {}
    prefix, earliest, found = stream_prefix(stream), SLOT.pack(first, 0)[:8], {}
    for key in set(keys):
        slots = (slot for slot, _ in OBJECTS.under(txn, object_prefix(prefix, key), earliest))
        due = takewhile(lambda slot: due_of(slot) <= now, slots)
        if own := [slot for slot in due if is_whole(DUE.get(txn, prefix + slot) or b"")]:
            found[key] = own
    return found


def take(txn: Txn, stream: Stream, slots: Iterable[bytes]) -> Iterator[Frame]:
    """Removes messages that `overdue` has found. The caller appends them to the outbox."""
    keys = [stream_prefix(stream) + slot for slot in sorted(slots)]
    for start in range(0, len(keys), MAX_MESSAGES):
        records = [DUE.get(txn, key) or b"" for key in keys[start : start + MAX_MESSAGES]]
        for run in runs(list(accumulate(map(len, records), initial=0)), FULL_BYTES):
            yield from frames_of(records[run.start : run.stop])
    DUE.delete_all(txn, keys)
    _add_to_total(txn, stream, -len(keys))
    _count(txn, stream, Counts(fired=len(keys)))


def _in_order(txn: Txn, streams: Iterable[Stream] | None, after: bytes = b"") -> Iterator[tuple[bytes, Stream, bytes]]:
    """The slot, the stream and the record of each message."""

    def of(stream: Stream) -> Iterator[tuple[bytes, Stream, bytes]]:
        return ((slot, stream, record) for slot, record in DUE.under(txn, stream_prefix(stream), after))

    return iter(heapq.merge(*map(of, totals(txn) if streams is None else streams)))


def _entries(txn: Txn, stream: Stream, key: Key) -> list[_Entry]:
    prefix = stream_prefix(stream)
    found = OBJECTS.under(txn, object_prefix(prefix, key))
    return [_Entry(slot, int.from_bytes(number), DUE.get(txn, prefix + slot)) for slot, number in found]


def _listed(stream: Stream, slot: bytes, record: bytes) -> Scheduled:
    if not is_whole(record):
        return Scheduled(*stream, None, due_of(slot), False, slot)
    row = row_of(record)
    return Scheduled(*stream, row.key, due_of(slot), kind_of(row.kind).op == DELETE, slot)


def _outcome(txn: Txn, stream: Stream, slot: bytes) -> Outcome:
    return Outcome("fired" if DAMAGED.get(txn, stream_prefix(stream) + slot) is None else "damaged", due_of(slot))


def _new_slots(txn: Txn, due: float, count: int) -> Sequence[bytes]:
    first = STATE.get(txn, "serial", 0)
    STATE.put(txn, "serial", first + count)
    return list(map(SLOT.pack, repeat(due), range(first, first + count)))


def _add_to_total(txn: Txn, stream: Stream, change: int) -> None:
    TOTALS.put(txn, stream, TOTALS.get(txn, stream, 0) + change or None)


def _count(txn: Txn, stream: Stream, more: Counts) -> None:
    COUNTS.put(txn, stream, [old + new for old, new in zip(Counts(*COUNTS.get(txn, stream, ())), more)])
