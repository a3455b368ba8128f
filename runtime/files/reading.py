"""Picks the reader for a file. A fault of the whole file raises Malformed, and one of a row InvalidMessage."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import IO, Any, Protocol

from restante.runtime.files.content import Batch, Opener, text_of
from restante.runtime.files.grids import delimited
from restante.runtime.files.headers import Headers
from restante.runtime.files.tables import Table
from restante.runtime.files.workbooks import sheet_of
from restante.runtime.messages.codec import Codec
from restante.runtime.messages.documents import Malformed
from restante.runtime.messages.frames import FULL_BYTES, MAX_MESSAGES
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.messages.splitting import MAX_TEXT_BYTES, JsonStream
from restante.topology.errors import InvalidMessage, brief
from restante.topology.files import FileOptions

_ZIP = b"PK\x03\x04"
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "The file is an xls workbook, or has a password; save it as xlsx or CSV, with none.",
    b"\x1f\x8b": "The file is compressed with gzip; unpack it first.",
}
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")


class FileReader(Protocol):
    def batches(self) -> Iterator[Batch]:
        """All rows from the start, a bounded number at a time. No batch is empty."""

    def messages(self, rows: Sequence[Any], /) -> list[Any]:
        """Raises InvalidMessage with the position of a row that is no message."""

    def column_of(self, error: InvalidMessage) -> str | None:
        """The header of the column that an error of `messages` is about."""

    def excerpt(self, row: Any) -> bytes:
        """The row as text that `read_excerpt` can read without its file."""


class _Utf8:
    def __init__(self, text: IO[str]) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode(errors="surrogatepass")


class _Json:
    def __init__(self, opener: Opener, codec: Codec, options: FileOptions, *, is_by_line: bool) -> None:
        self._opener = opener
        self._options = options
        self._is_by_line = is_by_line
        self._reader = JsonReader(codec, ignore_unknown=options.ignore_unknown)

    def batches(self) -> Iterator[Batch]:
        with text_of(self._opener, self._options) as text:
            numbered = _lines(text) if self._is_by_line else JsonStream(_Utf8(text)).numbered()
            yield from (Batch(lines, texts) for lines, texts in numbered if texts)

    def messages(self, rows: Sequence[Any]) -> list[Any]:
        return self._reader.messages(rows)

    def column_of(self, error: InvalidMessage) -> None:
        return None

    def excerpt(self, row: Any) -> bytes:
        return bytes(row)


def _lines(text: IO[str]) -> Iterator[tuple[list[int], list[bytes]]]:
    lines: list[int] = []
    texts: list[bytes] = []
    size = 0
    for number, line in enumerate(iter(lambda: text.readline(MAX_TEXT_BYTES + 1), ""), 1):
        if len(line) > MAX_TEXT_BYTES:
            raise Malformed("The line does not end within 128 MiB; split it.", number)
        if line := line.strip():
            lines.append(number)
            texts.append(line.encode(errors="surrogatepass"))
            if (size := size + len(line)) >= FULL_BYTES or len(texts) == MAX_MESSAGES:
                yield lines, texts
                lines, texts, size = [], [], 0
    yield lines, texts


def open_reader(
    name: str, opener: Opener, codec: Codec, options: FileOptions, *, isolates: bool = False, is_excerpt: bool = False
) -> FileReader:
    """With `isolates`, JSON Lines are cut at line ends, so that a line with an open bracket spoils no other."""
    magic, suffix, headers = opener().read(4), PurePath(name).suffix.lower(), Headers(codec, options)
    for start, text in _REFUSED.items():
        if magic.startswith(start):
            raise Malformed(text)
    if magic == _ZIP:
        grid = sheet_of(opener, options, headers)
    else:
        with text_of(opener, options) as stream:
            begin = stream.read(2**16).lstrip()
        if "\0" in begin[:4]:
            wide = options.spelled("encoding", "utf-16-be" if begin[0] == "\0" else "utf-16-le")
            raise Malformed(f"The text has zero bytes; save the file as UTF-8, or name its encoding, such as {wide}.")
        if suffix in _JSON_SUFFIXES or (suffix not in _TABLE_SUFFIXES and begin[:1] in ("", "[", "{")):
            starts = [line[0] for line in begin.split("\n", 3)[:3] if line.strip()]
            is_by_line = isolates and set(starts) == {"{"} and (len(starts) > 1 or suffix != ".json")
            return _Json(opener, codec, options, is_by_line=is_by_line)
        grid = delimited(opener, options, headers)
    if not grid.head:
        return _Json(io.BytesIO, codec, FileOptions(), is_by_line=True)  # an empty file, which has no rows
    return Table(grid, headers, codec, options, is_excerpt=is_excerpt)


def located(name: str, line: int, error: InvalidMessage, reader: FileReader | None = None) -> str:
    """The error after its file, line and column. `line` is where its row starts."""
    column = reader and reader.column_of(error)
    line += error.line - 1 if isinstance(error, Malformed) else 0
    return f"{name}, line {line}{f', column {brief(column)}' if column else ''}: {error}"


def read_excerpt(body: bytes, codec: Codec, options: FileOptions, changes: Mapping[str, str] | None = None) -> Any:
    """The message of a row that was kept as failed. `changes` has other text for some fields of a table's row."""
    name = "row.json" if body.startswith(b"{") or b"\n" not in body else "row.csv"
    reader = open_reader(name, lambda: io.BytesIO(body), codec, replace(options, encoding="utf-8"), is_excerpt=True)
    if isinstance(reader, Table) and len(rows := [row for batch in reader.batches() for row in batch.rows]) == 1:
        return reader.messages([reader.edited(rows[0], changes or {})])[0]
    if changes:
        raise InvalidMessage("Only the row of a table can be edited by field; give the whole message, with --file.")
    return JsonReader(codec, ignore_unknown=options.ignore_unknown).message(body)
