"""The keys and records of scheduled messages. Each message has a record of its own, which needs no other to be read."""

import struct
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple
from zlib import crc32

from restante.runtime.messages.frames import DELETE, Frame, Key, Label, ParentColumn, VersionColumn
from restante.runtime.messages.packing import pack, pack_plain, seal, unpack, unpack_as
from restante.runtime.scheduling.streams import Stream
from restante.runtime.store.records import shortened
from restante.topology.versioning import Scale

SLOT = struct.Struct(">dQ")
"""A message's due time and a serial number. As bytes, slots sort in the order of firing."""

_LONGEST_PART = 200  # bytes of a stream or a key; LMDB allows 511 for both and a slot


class Kind(NamedTuple):
    """What the messages of one frame share."""

    label: Label
    op: int
    parents: tuple[str | None, ...]
    scale: Scale | None
    is_once: bool  # the message's key has been remembered as an id


class Row(NamedTuple):
    """A record. Many are read at once as plain tuples, which is faster."""

    kind: bytes  # a packed Kind
    key: Key
    payload: bytes
    check: int
    version: Any
    trace: Any
    refs: Sequence[object]  # one for each of the kind's parents


def stream_prefix(stream: Stream) -> bytes:
    return shortened(pack_plain(stream), _LONGEST_PART)


def object_prefix(prefix: bytes, key: Key) -> bytes:
    return prefix + shortened(pack_plain(key), _LONGEST_PART)


def due_of(slot: bytes) -> float:
    return float(SLOT.unpack(slot)[0])


def records_of(frame: Frame, *, is_once: bool) -> Iterator[bytes]:
    parents, versions = tuple(column.parent for column in frame.parents), frame.versions
    rows = zip(
        repeat(pack(Kind(frame.label, frame.ops[0], parents, versions.scale if versions else None, is_once))),
        frame.keys,
        frame.payloads,
        frame.checks,
        versions.versions if versions else repeat(None),
        map(frame.traces.get, range(len(frame))),
        zip(*(column.refs for column in frame.parents)) if parents else repeat(()),
    )
    return map(seal, map(pack_plain, rows))


def is_whole(record: bytes) -> bool:
    return len(record) > 4 and crc32(record[4:]) == int.from_bytes(record[:4])


def row_of(record: bytes) -> Row:
    return Row(*unpack(record[4:]))


def kind_of(packed: bytes) -> Kind:
    kind: Kind = unpack_as(Kind, packed, "A scheduled message")
    return kind


def frames_of(records: Sequence[bytes]) -> list[Frame]:
    """For whole records that together fit a frame. They are joined class by class, and none moves past a delete."""
    rows = unpack(b"".join([b"\xdd" + len(records).to_bytes(4), *[record[4:] for record in records]]))
    packed_kind = itemgetter(0)
    kinds = {packed: kind_of(packed) for packed in set(map(packed_kind, rows))}
    if len(kinds) == 1:
        return [_frame(kind, rows) for kind in kinds.values()]
    names = {packed: kind.label.name for packed, kind in kinds.items()}
    deleted = {packed: kind.op == DELETE and kind.label.name for packed, kind in kinds.items()}
    frames = []
    for _, run in groupby(rows, lambda row: deleted[packed_kind(row)]):
        by_class: dict[str, list[Any]] = {name: [] for name in names.values()}
        for row in run:
            by_class[names[packed_kind(row)]].append(row)
        in_order = chain.from_iterable(by_class[name] for name in sorted(by_class))
        frames += [_frame(kinds[packed], list(own)) for packed, own in groupby(in_order, packed_kind)]
    return frames


def _frame(kind: Kind, rows: Sequence[Any]) -> Frame:
    _, keys, payloads, checks, versions, traces, refs = zip(*rows)
    return Frame(
        kind.label._replace(was_scheduled=True),
        bytes([kind.op]) * len(rows),
        keys,
        [ParentColumn(parent, own) for parent, own in zip(kind.parents, zip(*refs))],
        payloads,
        checks,
        traces={at: trace for at, trace in enumerate(traces) if trace},
        versions=VersionColumn(kind.scale, versions) if kind.scale else None,
    )
