"""The frame: a batch of messages of one class from one source, with headers in columns and opaque payloads.

    version (1 byte) | envelope size (4) | sealed envelope | numbers | ops | ends | checks | writers | index | payloads

The envelope and the index (keys, parents and any versions) are msgpack, and the rest are little-endian arrays. The
envelope has one checksum, the columns share one, and each payload has its own. So one payload can be read and checked
without the rest, and damage to it stays with its message.

A message's number orders it among all the messages of its node. It is the nanosecond of acceptance, or the last number
plus one if that is greater. A restored store can give a number out again, so each message also has its writer: a random
tag under which numbers only ever rise. The two together name a message, whatever the clock and the backups have done.
"""

import enum
import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, starmap
from typing import Any, NamedTuple
from zlib import crc32

from restante.runtime.messages.format_1 import from_format_1
from restante.runtime.messages.packing import Buffer, pack, pack_plain, seal, unpack_as, unseal
from restante.topology.errors import DamagedRecord
from restante.topology.versioning import Scale

FORMAT = 2
MAX_MESSAGES = 4096
FULL_BYTES = 2**20  # a frame closes at this size; one message may be larger

PUT, DELETE, FILTERED, UNDECIDED = range(4)
"""What a message asks for. FILTERED is a marker with no payload. UNDECIDED is a PUT whose filter gave no answer."""

Key = Any  # int, float, str or bytes, or a tuple of them
Version = int | str  # a value of a `version=` field: a whole number, or the text of a decimal one

_HEADER_BYTES = 21  # of each message in the columns: number (8), op (1), end (4), checksum (4) and writer (4)
_PREFIX = struct.Struct("<BI")


class Reply(enum.IntEnum):
    """What a frame says of the parents that a receiver has asked for."""

    NONE = 0  # it is no reply
    FETCHED = 1
    ABSENT = 2  # they do not exist
    FAILED = 3  # their former has raised; each payload is the error's text


class ParentColumn(NamedTuple):
    """What each message of a frame refers to through one of its class's links."""

    parent: str | None  # the parent class, or None if a message may have any number of parents
    refs: Sequence[object]  # for each message its key of that class; with no class, its (class, key) pairs


class VersionColumn(NamedTuple):
    scale: Scale
    versions: Sequence[Version | None]  # None only in a frame from before its class had this scale


class FrameIndex(NamedTuple):
    """All that the ledger needs to order a frame's messages, so that it never unpacks a payload."""

    keys: Sequence[Key]
    parents: Sequence[ParentColumn]


class NodeStream(NamedTuple):
    """The messages of one class from one source, as one store of the source's node has numbered them."""

    source: str
    epoch: int
    name: str


class Label(NamedTuple):
    """What all messages of a frame share."""

    source: str
    epoch: int  # a random number, chosen when the source's store is made
    name: str  # of the message class
    revision: int
    fields: tuple[str, ...]
    links: str  # a checksum of which fields the keys and parents were taken from
    only: str = ""  # the one receiver that a resend or a reply is for
    reply: int = Reply.NONE.value
    was_scheduled: bool = False  # or was made by a calendar

    @property
    def is_refusal(self) -> bool:
        """Whether the frame has no messages, and only says why its objects are not sent."""
        return self.reply in (Reply.ABSENT, Reply.FAILED)

    @property
    def stream(self) -> NodeStream:
        return NodeStream(self.source, self.epoch, self.name)

    @property
    def schema(self) -> tuple[int, tuple[str, ...], str]:
        """Equal for frames that were made from the same declaration of their class."""
        return self.revision, self.fields, self.links


class _Envelope(NamedTuple):
    label: Label
    messages: int
    columns_size: int
    columns_checksum: int
    traces: dict[int, Any]


class _StoredIndex(NamedTuple):
    keys: tuple[Any, ...]
    parents: tuple[tuple[str | None, tuple[Any, ...]], ...]
    versions: tuple[Scale, tuple[Any, ...]] | None = None


@dataclass
class Frame:
    """A frame in memory. Each column has one item for each message, and `parents` is a list of such columns."""

    label: Label
    ops: bytes
    keys: Sequence[Key]
    parents: Sequence[ParentColumn]
    payloads: Sequence[Buffer]
    checks: Sequence[int]  # the CRC-32 of each payload
    numbers: Sequence[int] = ()
    traces: dict[int, Any] = field(default_factory=dict)  # by position, for the few messages that are traced
    writers: Sequence[int] = ()  # none until the outbox has accepted the messages
    versions: VersionColumn | None = None

    def __len__(self) -> int:
        return len(self.ops)

    def encode(self) -> bytes:
        ends = array("I", accumulate(map(len, self.payloads)))
        index = pack_plain((self.keys, self.parents, self.versions) if self.versions else (self.keys, self.parents))
        writers = array("I", self.writers) or bytes(4 * len(self))
        columns = b"".join([array("Q", self.numbers), self.ops, ends, array("I", self.checks), writers, index])
        envelope = seal(pack(_Envelope(self.label, len(self), len(columns), crc32(columns, FORMAT), self.traces)))
        return b"".join([_PREFIX.pack(FORMAT, len(envelope)), envelope, columns, *self.payloads])

    def select(self, positions: Sequence[int]) -> "Frame":
        def pick(column: Sequence[Any]) -> list[Any]:
            return [column[position] for position in positions] if column else []

        return Frame(
            self.label,
            bytes(pick(self.ops)),
            pick(self.keys),
            [ParentColumn(column.parent, pick(column.refs)) for column in self.parents],
            pick(self.payloads),
            pick(self.checks),
            pick(self.numbers),
            {new: self.traces[old] for new, old in enumerate(positions) if old in self.traces},
            pick(self.writers),
            self.versions and VersionColumn(self.versions.scale, pick(self.versions.versions)),
        )

    def with_ops(self, ops: bytes) -> "Frame":
        """The frame as a filter left it. What is filtered out keeps its key and loses its payload."""
        return replace(
            self,
            ops=ops,
            payloads=[b"" if op == FILTERED else payload for op, payload in zip(ops, self.payloads)],
            checks=[0 if op == FILTERED else check for op, check in zip(ops, self.checks)],
        )

    @property
    def shape(self) -> tuple[Any, ...]:
        """Equal for frames that can be joined."""
        return self.label, [column.parent for column in self.parents], self.versions and self.versions.scale


def join(frames: Sequence[Frame]) -> Frame:
    """One frame with the messages of several that have the same `shape`."""

    def flat(columns: Iterable[Sequence[Any]]) -> list[Any]:
        return list(chain.from_iterable(columns))

    starts = accumulate(map(len, frames), initial=0)
    versioned = [frame.versions for frame in frames if frame.versions]
    return Frame(
        frames[0].label,
        b"".join(frame.ops for frame in frames),
        flat(frame.keys for frame in frames),
        [
            ParentColumn(column.parent, flat(frame.parents[at].refs for frame in frames))
            for at, column in enumerate(frames[0].parents)
        ],
        flat(frame.payloads for frame in frames),
        flat(frame.checks for frame in frames),
        flat(frame.numbers for frame in frames),
        {start + at: trace for start, frame in zip(starts, frames) for at, trace in frame.traces.items()},
        flat(frame.writers or [0] * len(frame) for frame in frames),
        VersionColumn(versioned[0].scale, flat(each.versions for each in versioned)) if versioned else None,
    )


class FrameView:
    """Reads parts of an encoded frame without copying the rest."""

    def __init__(self, data: Buffer) -> None:
        if data[:1] == b"\x01":
            data = from_format_1(data)
        whole = memoryview(data)
        if len(whole) < _PREFIX.size:
            raise DamagedRecord("A frame is cut short.")
        version, size = _PREFIX.unpack_from(whole)
        if version != FORMAT:
            raise DamagedRecord(f"A frame has format {version}, and this release reads {FORMAT}; upgrade Restante.")
        start = _PREFIX.size + size
        envelope = unseal(whole[_PREFIX.size : start], "a frame")
        label, count, length, self._check, self.traces = unpack_as(_Envelope, envelope, "A frame")
        self.data = data
        self.label: Label = label
        self.count: int = count
        self._columns = columns = whole[start : start + length]
        self._payloads = whole[start + length :]
        if not len(columns) == length >= _HEADER_BYTES * count >= 0:
            raise self._damaged()
        self.numbers = columns[: 8 * count].cast("Q")
        self.ops = columns[8 * count : 9 * count]
        self._ends = columns[9 * count : 13 * count].cast("I")
        self.checks = columns[13 * count : 17 * count].cast("I")
        self.writers = columns[17 * count : _HEADER_BYTES * count].cast("I")

    def _damaged(self) -> DamagedRecord:
        return DamagedRecord(f"A frame of {self.count} {self.label.name} from {self.label.source!r} is damaged.")

    def verified(self) -> "FrameView":
        if crc32(self._columns, FORMAT) != self._check:
            raise self._damaged()
        return self

    @cached_property
    def _stored_index(self) -> _StoredIndex:
        stored: _StoredIndex = unpack_as(
            _StoredIndex, self.verified()._columns[_HEADER_BYTES * self.count :], "A frame's index"
        )
        named = [*stored.parents, stored.versions] if stored.versions else stored.parents
        if any(len(column) != self.count for column in (stored.keys, *(column for _, column in named))):
            raise self._damaged()
        return stored

    @cached_property
    def index(self) -> FrameIndex:
        return FrameIndex(self._stored_index.keys, tuple(starmap(ParentColumn, self._stored_index.parents)))

    @property
    def versions(self) -> VersionColumn | None:
        return VersionColumn(*stored) if (stored := self._stored_index.versions) else None

    @property
    def packed_index(self) -> bytes:
        return bytes(self._columns[_HEADER_BYTES * self.count :])

    def payloads(self, positions: Iterable[int]) -> list[memoryview]:
        """The payloads are not verified here. The caller compares their checksums with `checks` before it uses them."""
        ends, body = self._ends, self._payloads
        return [body[ends[at - 1] if at else 0 : ends[at]] for at in positions]

    def decode(self) -> Frame:
        keys, parents = self.index
        payloads = self.payloads(range(self.count))
        ops, traces = bytes(self.ops), dict(self.traces)
        return Frame(
            self.label, ops, keys, parents, payloads, self.checks, self.numbers, traces, self.writers, self.versions
        )
