"""A file's bytes and text, which can be read several times, and by several readers at once."""

import codecs
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from restante.runtime.messages.documents import Malformed
from restante.topology.files import FileOptions

Opener = Callable[[], IO[bytes]]
"""Gives a new stream from the start of the file."""


class Batch(NamedTuple):
    """Rows that are not messages yet."""

    lines: Sequence[int]  # on which each starts
    rows: Sequence[Any]


class _Positioned(io.RawIOBase):
    """Reads a descriptor without moving its offset."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._at = offset + (0, self._at, os.fstat(self._descriptor).st_size)[whence]
        return self._at

    def readinto(self, buffer: Any, /) -> int:
        self._at += (size := os.preadv(self._descriptor, [buffer], self._at))
        return size


def opener_of(file: IO[bytes]) -> Opener:
    return lambda: io.BufferedReader(_Positioned(file.fileno()), 2**16)


def _is_utf8(options: FileOptions) -> bool:
    return codecs.lookup(options.encoding).name.startswith("utf-8")


def _decoded(opener: Opener, options: FileOptions) -> IO[str]:
    return io.TextIOWrapper(opener(), "utf-8-sig" if _is_utf8(options) else options.encoding)


@contextmanager
def text_of(opener: Opener, options: FileOptions) -> Iterator[IO[str]]:
    """Each kind of line end reads as a line feed. Raises Malformed for bytes that the encoding does not have."""
    if not _is_utf8(options) and opener().read(3) == codecs.BOM_UTF8:
        given = options.spelled("encoding", options.encoding)
        raise Malformed(f"The file's byte order mark says that it is UTF-8; leave out {given}.")
    try:
        with _decoded(opener, options) as text:
            yield text
    except UnicodeError:
        raise _wrong_encoding(opener, options) from None


def _wrong_encoding(opener: Opener, options: FileOptions) -> Malformed:
    """Reads again by lines, since a decoder does not say how far it had come."""
    line, subject = 1, "The text"
    try:
        with _decoded(opener, options) as text:
            while part := text.readline(2**16):
                line += part.endswith("\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        subject = f"The byte {error.object[error.start]:#04x}"
    except UnicodeError:  # UTF-16 with no byte order mark
        pass
    western, wide = (options.spelled("encoding", name) for name in ("cp1252", "utf-16"))
    advice = f"save the file as UTF-8, or name its encoding, such as {western} or {wide}"
    return Malformed(f"{subject} is not {options.encoding.upper()}; {advice}.", line)
