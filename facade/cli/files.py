"""Reads the files that users give to commands."""

import pickle
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from restante.runtime.json_messages import JsonReader, split_values
from restante.runtime.publisher import Publisher
from restante.topology.app import Topology
from restante.topology.errors import InvalidMessage, UsageError


def read_text(file: Path) -> str:
    try:
        data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{file}, line {line}: the byte {error.object[error.start]:#04x} is not UTF-8; save the file as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def publish_file(app: Topology, source: str, name: str, file: Path) -> tuple[int, int]:
    """Returns how many messages the file had, and how many of them were duplicates."""
    text, lines = read_text(file), []

    def refusal(reason: str) -> UsageError:
        return UsageError(f"{file}, {reason} Nothing was published.")

    def items() -> Iterator[str]:
        try:
            for line, item in split_values(text):
                lines.append(line)
                yield item
        except InvalidMessage as error:  # it names its line
            raise refusal(str(error)) from None

    def message(reader: JsonReader, item: str) -> Any:
        try:
            return reader.message(item)
        except InvalidMessage as error:
            raise refusal(f"line {lines[-1]}: {error}") from None

    # Everything is checked before the store is locked, and then committed at once.
    with Publisher(app, source) as out, tempfile.TemporaryFile(dir=out.scratch_folder()) as spool:
        reader, chunks = JsonReader(out.drafter.codec(name)), 0
        try:
            for drafts in out.drafter.chunks(message(reader, item) for item in items()):
                pickle.dump(drafts, spool)
                chunks += 1
        except InvalidMessage as error:
            raise refusal(f"line {lines[error.position]}: {error}") from None
        spool.seek(0)
        return len(lines), len(out.accept(pickle.load(spool) for _ in range(chunks)))
