"""Reads messages out of frames, so that one that cannot be read does not take its neighbours with it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import iconcat
from typing import Any
from zlib import crc32

from restante.runtime.faults.halving import isolating
from restante.runtime.messages.codec import Codec
from restante.runtime.messages.frames import FrameView, Version, VersionColumn
from restante.runtime.messages.packing import unpack_rows
from restante.runtime.messages.scales import version_of
from restante.topology.errors import DamagedRecord


def read_messages(codec: Codec | None, frame: FrameView, positions: Sequence[int], *, as_objects: bool) -> list[Any]:
    """Objects, or rows of field values. A message that cannot be read is replaced by its exception.

    With no codec the rows are as they were stored, whatever the class has become since.
    """
    if not positions:
        return []

    def read(some: Sequence[int]) -> list[Any]:
        payloads = frame.payloads(some)
        if list(map(crc32, payloads)) != list(map(frame.checks.__getitem__, some)) or not all(payloads):
            raise DamagedRecord(f"The stored {frame.label.name} is damaged. Publish it again, and discard this one.")
        if codec is None:
            return unpack_rows(payloads, len(some))
        rows = codec.rows(frame.label, payloads, is_plain=not as_objects)
        return codec.objects(rows) if as_objects else rows

    # The traceback is dropped, because it would keep views of the store's memory alive after their transaction.
    parts = isolating(positions, read, Exception, lambda position, error: [error.with_traceback(None)])
    return reduce(iconcat, parts)


def with_versions(codec: Codec, frame: FrameView) -> FrameView:
    """A frame that was made before its class had this `version=` gets the versions that its payloads hold.

    A put that has none fails when it is to be applied.
    """
    scale = codec.declared.scale
    if scale is None or (frame.versions and frame.versions.scale == scale):
        return frame
    versions: list[Version | None] = [None] * frame.count
    puts = [at for at, payload in enumerate(frame.payloads(range(frame.count))) if payload]
    for at, row in zip(puts, read_messages(codec, frame, puts, as_objects=False)):
        if not isinstance(row, Exception):
            with suppress(ValueError):
                versions[at] = version_of(row[codec.field_names.index(scale.field)])
    return FrameView(replace(frame.decode(), versions=VersionColumn(scale, versions)).encode())
