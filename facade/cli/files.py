"""Reads the files that users give to commands."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from restante.runtime.files.content import Opener, opener_of
from restante.runtime.files.reading import located, open_reader
from restante.runtime.messages.documents import Malformed, not_utf8
from restante.runtime.publishing.publisher import Publisher
from restante.runtime.publishing.spool import Spool
from restante.topology.app import Topology
from restante.topology.errors import InvalidMessage, UsageError
from restante.topology.files import FileOptions


@contextmanager
def _opened(file: Path) -> Iterator[IO[bytes]]:
    is_input = str(file) == "-"
    try:
        with open(sys.stdin.fileno() if is_input else file, "rb", closefd=not is_input) as stream:
            yield stream
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None


@contextmanager
def _rereadable(file: Path, scratch: Callable[[], Path]) -> Iterator[Opener]:
    """A pipe is copied to a temporary file."""
    with _opened(file) as stream:
        if stat.S_ISREG(os.fstat(stream.fileno()).st_mode) and not stream.tell():
            yield opener_of(stream)
            return
        with tempfile.TemporaryFile(dir=scratch()) as copy:
            shutil.copyfileobj(stream, copy)
            copy.flush()
            yield opener_of(copy)


def read_text(file: Path) -> str:
    try:
        with _opened(file) as stream:
            return stream.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        fault = not_utf8(error)
        raise UsageError(f"{file}, line {fault.line}: {fault}") from None


class Published(NamedTuple):
    given: int  # the messages in the file
    duplicates: int  # those of them that had been published before


def publish_file(app: Topology, source: str, name: str, file: Path, options: FileOptions | None = None) -> Published:
    """Publishes all the messages of a file, or none."""
    options = options or FileOptions(is_command=True)
    options.check(app.message_class(name))
    # Everything is read and checked before the store is locked, and then committed at once.
    with Publisher(app, source) as out, Spool(out.scratch_folder) as spool:
        codec = out.drafter.codec(name)
        try:
            with _rereadable(file, out.scratch_folder) as opener:
                reader = open_reader(file.name, opener, codec, options)
                for lines, rows in reader.batches():
                    try:
                        spool.add(out.drafter.drafts(reader.messages(rows)))
                    except InvalidMessage as error:
                        raise _refusal(located(str(file), lines[error.position], error, reader)) from None
        except Malformed as error:
            raise _refusal(located(str(file), 1, error)) from None
        return Published(spool.count, len(out.accept(spool)))


def _refusal(text: str) -> UsageError:
    return UsageError(f"{text} Nothing was published.")
