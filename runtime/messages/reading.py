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
from restante.runtime.messages.scales import is_older, version_of, version_text
from restante.topology.errors import DamagedRecord, InvalidMessage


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
        if not codec.is_current(frame.label):
            _check_versions(codec, frame, some, rows)
        return codec.objects(rows) if as_objects else rows

    # The traceback is dropped, because it would keep views of the store's memory alive after their transaction.
    parts = isolating(positions, read, Exception, lambda position, error: [error.with_traceback(None)])
    return reduce(iconcat, parts)


def _check_versions(codec: Codec, frame: FrameView, positions: Sequence[int], rows: Sequence[Sequence[Any]]) -> None:
    """Messages were put in order by the versions that they came with, and the ledger keeps those."""
    if frame.versions and (scale := frame.versions.scale) == codec.declared.scale:
        for at, row in zip(positions, rows):
            if (stored := frame.versions.versions[at]) is not None:
                own = version_of(value := row[codec.field_names.index(scale.field)])
                if is_older(own, stored) or is_older(stored, own):
                    raise InvalidMessage(
                        f"An upgrade of {codec.name} changes its version from {version_text(scale, stored)} to "
                        f"{value}. Keep that; or let the backlog drain, give the class a new name=, and resend it."
                    )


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
