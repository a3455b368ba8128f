"""Reads the files that users give to commands."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from restante.runtime.messages.documents import Malformed, not_utf8
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.splitting import JsonStream
from restante.runtime.publishing.publisher import Publisher
from restante.runtime.publishing.spool import Spool
from restante.topology.app import Topology
from restante.topology.errors import InvalidMessage, UsageError


class _Lines:
    """The bytes of a file, with each kind of line end as a line feed."""

    def __init__(self, text: io.TextIOBase) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode("latin-1")


@contextmanager
def _opened(file: Path) -> Iterator[_Lines]:
    is_input = str(file) == "-"
    try:
        # Latin-1 passes each byte on as it is, so that the parser can say where one is not UTF-8.
        with open(sys.stdin.fileno() if is_input else file, encoding="latin-1", closefd=not is_input) as text:
            yield _Lines(text)
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None


def read_text(file: Path) -> str:
    try:
        with _opened(file) as stream:
            return stream.read(-1).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        fault = not_utf8(error)
        raise UsageError(f"{file}, line {fault.line}: {fault}") from None


class Published(NamedTuple):
    given: int  # the messages in the file
    duplicates: int  # those of them that had been published before


def publish_file(app: Topology, source: str, name: str, file: Path) -> Published:
    """Publishes all the messages of a JSON or JSON Lines file, or none."""

    def refusal(line: int, error: InvalidMessage) -> UsageError:
        return UsageError(f"{file}, line {line}: {error} Nothing was published.")

    # Everything is read and checked before the store is locked, and then committed at once.
    with Publisher(app, source) as out, Spool(out.scratch_folder) as spool:
        reader = JsonReader(out.drafter.codec(name))
        try:
            with _opened(file) as stream:
                for lines, texts in JsonStream(stream).numbered():
                    try:
                        spool.add(out.drafter.drafts(reader.messages(texts)))
                    except InvalidMessage as error:
                        further = error.line - 1 if isinstance(error, Malformed) else 0
                        raise refusal(lines[error.position] + further, error) from None
        except Malformed as error:
            raise refusal(error.line, error) from None
        return Published(spool.count, len(out.accept(spool)))
