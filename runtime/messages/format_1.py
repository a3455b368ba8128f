"""Reads frames of format 1.

They also lie in outbox rows, receipts and brokers, where no migration reaches, so each is converted when it is read.
"""

import struct
from typing import Any
from zlib import crc32

from restante.runtime.messages.packing import Buffer, pack, seal, unpack_as, unseal
from restante.topology.errors import DamagedRecord

_PREFIX = struct.Struct("<BI")
_Envelope = tuple[tuple[str, int, str, int, Any, str, str], int, int, int, dict[int, Any]]


def from_format_1(data: Buffer) -> bytes:
    """Adds the column of writers. Writer 0 leaves each message the idempotency key that it had."""
    whole = memoryview(data)
    start = _PREFIX.size + int.from_bytes(whole[1 : _PREFIX.size], "little")
    label, count, length, check, traces = unpack_as(
        _Envelope, unseal(whole[_PREFIX.size : start], "a frame"), "A frame"
    )
    old = whole[start : start + length]
    if crc32(old) != check or not 0 <= 17 * count <= len(old):
        source, _epoch, name, *_ = label
        raise DamagedRecord(f"A frame of {count} {name} from {source!r} is damaged.")
    columns = b"".join([old[: 17 * count], bytes(4 * count), old[17 * count :]])
    envelope = seal(pack((label, count, len(columns), crc32(columns, 2), traces)))
    return b"".join([_PREFIX.pack(2, len(envelope)), envelope, columns, whole[start + length :]])
