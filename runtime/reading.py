"""Reads messages out of frames, so that one that cannot be read does not take its neighbours with it."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

from restante.runtime.codec import Codec
from restante.runtime.frames import FrameView
from restante.runtime.packing import unpack_rows
from restante.topology.errors import DamagedRecord


def read_messages(codec: Codec | None, frame: FrameView, positions: Sequence[int], *, as_objects: bool) -> list[Any]:
    """Objects, or rows of field values. In place of one that cannot be read stands the exception.

    With no codec the rows are as they were stored, whatever the class has become since.
    """
    if not positions:
        return []
    try:
        payloads = frame.payloads(positions)
        if list(map(crc32, payloads)) != list(map(frame.checks.__getitem__, positions)) or not all(payloads):
            raise DamagedRecord(f"The stored {frame.label.name} is damaged. Publish it again, and discard this one.")
        if codec is None:
            return unpack_rows(payloads, len(positions))
        rows = codec.rows(frame.label, payloads, is_plain=not as_objects)
        return codec.objects(rows) if as_objects else rows
    except Exception as error:
        if len(positions) == 1:
            return [error.with_traceback(None)]  # a traceback would keep views of the store alive
        halves = positions[: len(positions) // 2], positions[len(positions) // 2 :]
        return [message for half in halves for message in read_messages(codec, frame, half, as_objects=as_objects)]
