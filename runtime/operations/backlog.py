"""Tries the stored messages against today's classes, so that a deployment that cannot read them is caught before."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from restante.runtime.faults.text import error_line
from restante.runtime.ledger.records import frame_number_of
from restante.runtime.messages.codec import Codec
from restante.runtime.messages.frames import FULL_BYTES, MAX_MESSAGES, PUT, UNDECIDED, FrameView
from restante.runtime.messages.reading import read_messages
from restante.runtime.operations.ledger_view import view
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node, schedule
from restante.runtime.store.schedule_records import frames_of, is_whole, stream_prefix
from restante.topology.errors import DamagedRecord, InvalidMessage, RestanteError

_MOST_KINDS = 20


def unreadable(context: NodeContext) -> tuple[int, Counter[str]]:
    """How many messages were tried, and how many of them each error stops."""
    tried, errors = 0, Counter[str]()
    for frame, positions in _stored(context):
        if frame.label.name in context.app.classes:
            puts = [at for at in positions if frame.ops[at] in (PUT, UNDECIDED)]
            tried += len(puts)
            read = read_messages(codec := context.codecs[frame.label.name], frame, puts, as_objects=True)
            for error in read if codec.is_current(frame.label) else _with_todays_keys(codec, frame, puts, read):
                if isinstance(error, Exception):
                    text = (
                        str(error) if isinstance(error, RestanteError) else f"{frame.label.name}: {error_line(error)}"
                    )
                    errors[text if text in errors or len(errors) < _MOST_KINDS else "Other errors."] += 1
    return tried, errors


def _with_todays_keys(codec: Codec, frame: FrameView, positions: Sequence[int], read: Sequence[Any]) -> Iterator[Any]:
    """A message whose key has changed fails when it is to be applied."""
    for at, value in zip(positions, read):
        try:
            if not isinstance(value, Exception) and codec.frame([value]).keys[0] != frame.index.keys[at]:
                raise InvalidMessage(
                    f"The key of a stored {codec.name} would change. Keep key= until those are applied or cancelled."
                )
        except Exception as error:
            yield error
        else:
            yield value


def _frames_worth(records: Iterator[bytes]) -> Iterator[list[bytes]]:
    taken, size = list[bytes](), 0
    for record in filter(is_whole, records):
        taken.append(record)
        if (size := size + len(record)) >= FULL_BYTES or len(taken) == MAX_MESSAGES:
            yield taken
            taken, size = [], 0
    if taken:
        yield taken


def _stored(context: NodeContext) -> Iterator[tuple[FrameView, Sequence[int]]]:
    """A damaged frame is left to `status`."""
    with context.node.read() as txn:
        for data in node.FRAMES.values(txn):
            with suppress(DamagedRecord):
                yield (frame := FrameView(data)), range(frame.count)
        for stream in schedule.totals(txn):
            for records in _frames_worth(record for _, record in schedule.DUE.under(txn, stream_prefix(stream))):
                for each in frames_of(records):
                    yield FrameView(replace(each, numbers=[0] * len(each)).encode()), range(len(each))
    for receiver in context.app.receivers:
        with context.pool(receiver).read() as txn:
            for lane in local_pool.ARRIVALS.totals(txn):
                for entry in local_pool.ARRIVALS.entries(txn, lane):
                    with suppress(DamagedRecord):
                        yield (frame := FrameView(local_pool.FRAMES.get(txn, entry.number))), range(frame.count)
        with view(context, receiver) as seen:
            by_frame = defaultdict(list)
            for _, head in seen.ledger.heads.items():
                if head.note.edited:
                    yield FrameView(head.note.edited), [0]
                for message_id, message in seen.ledger.messages(head):
                    if not message.note.edited:
                        by_frame[frame_number_of(message_id)].append(message_id)
            for frame_number, message_ids in by_frame.items():
                with suppress(DamagedRecord):
                    pooled = seen.pooled(frame_number)
                    yield pooled.view, list(map(pooled.position, message_ids))
