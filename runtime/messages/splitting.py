"""Cuts a stream of JSON or msgpack into the texts of its messages, a bounded number of bytes at a time."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, Protocol

import msgspec

from restante.runtime.messages.documents import MAX_VALUES, STRING, Malformed, msgpack_item_offsets
from restante.runtime.messages.drafts import runs
from restante.runtime.messages.frames import FULL_BYTES
from restante.runtime.messages.packing import MAX_NESTING

MAX_TEXT_BYTES = 128 * 2**20  # JSON may take six bytes for each that is stored
_WINDOW = FULL_BYTES // 2  # the bytes of one batch
_MAX_BATCH_TEXTS = 16_384  # texts of one batch, however small they are
_BLANK = re.compile(rb"[ \t\r\n]*")
_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + STRING + rb")*+(?:([\[{])|([\]}])(?![ \t\r\n]*+[\[{]))?")
_SINGLE = re.compile(STRING + rb"|.[^ \t\r\n,\[\]{}]*", re.DOTALL)
_raw_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def _skip(pattern: re.Pattern[bytes], text: bytes, start: int) -> int:
    """The offset after what the pattern matches at `start`."""
    return match.end() if (match := pattern.match(text, start)) else start


def _end_of_value(text: bytes, start: int) -> int:
    """Where the value ends, as far as its brackets tell. What is broken is left for the parser to explain."""
    if text[start] not in b"[{":
        return _skip(_SINGLE, text, start)
    depth = 0
    for count, bracket in enumerate(_NEXT_BRACKET.finditer(text, start)):
        depth += 1 if bracket.lastindex == 1 else -1
        if not (bracket.lastindex and 0 < depth <= 20 * MAX_NESTING and count <= 2 * MAX_VALUES + 4):
            break
    # The pattern stops, with no group, at a closing bracket that an opening one follows. That is never valid inside a
    # value, so either the next message begins there or this one is broken. Both ways the value ends at that bracket.
    return min(len(text), bracket.end() + (bracket.lastindex is None))


class JsonStream:
    """One array of messages, or messages one after another. Raises Malformed, with the line."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self._text = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        self._at = 0
        self._line = 1  # of the byte at `_at`
        self.is_array = self._take(b"[")

    def _fill(self, size: int) -> bool:
        if more := self._stream.read(size):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, at: int) -> None:
        self._line += self._text.count(b"\n", self._at, at)
        self._at = at

    def _peek(self) -> bytes:
        """The next byte that is not blank; nothing at the end."""
        while True:
            if blank := _BLANK.match(self._text, self._at):
                self._move_to(blank.end())
            if self._at < len(self._text) or not self._fill(_WINDOW):
                return self._text[self._at : self._at + 1]

    def _take(self, mark: bytes) -> bool:
        if is_there := self._peek() == mark:
            self._at += 1
        return is_there

    def _value(self) -> bytes:
        while (end := _end_of_value(self._text, self._at)) == len(self._text):
            if (size := end - self._at) > MAX_TEXT_BYTES:
                raise Malformed("The message does not end within 128 MiB; close its brackets, or split it.", self._line)
            if not self._fill(max(size, _WINDOW)):
                break
        value = self._text[self._at : end]
        self._move_to(end)
        return value

    def _starts(self) -> Iterator[None]:
        """Yields at the start of each message. The caller must consume that with `_value` before it goes on."""
        if not self.is_array:
            while self._peek():
                yield
            return
        while (mark := self._peek()) and mark != b"]":
            yield
            if not self._take(b",") and self._peek() not in (b"]", b""):
                raise Malformed("A comma or the closing ] of the array is missing; add it.", self._line)
        if not self._take(b"]") or self._peek():
            raise Malformed("The text must end with the closing ] of its one array.", self._line)

    def numbered(self) -> Iterator[tuple[list[int], list[bytes]]]:
        """Batches of texts, with the line on which each starts. The texts before an error are yielded first."""
        lines: list[int] = []
        texts: list[bytes] = []
        size = 0
        try:
            for _ in self._starts():
                line, text = self._line, self._value()
                lines.append(line)
                texts.append(text)
                if (size := size + len(text)) >= _WINDOW or len(texts) >= _MAX_BATCH_TEXTS:
                    yield lines, texts
                    lines, texts, size = [], [], 0
        except Malformed:
            yield lines, texts
            raise
        yield lines, texts


def json_batches(body: bytes) -> Iterator[Sequence[Any]]:
    """One message, or the items of an array."""
    start = _skip(_BLANK, body, len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0)
    if not body.startswith(b"[", start):
        yield [body[start:]]
        return
    # The quick way cuts at the last "}," of each window. If the part before it parses, that was the end of an item.
    # If it does not, JsonStream takes the rest, bracket by bracket.
    view, start = memoryview(body), start + 1
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        while len(body) - start > _WINDOW and (end := body.rfind(b"},", start, start + _WINDOW)) > 0:
            yield _raw_items(b"".join([b"[", view[start : end + 1], b"]"]))
            start = end + 2
        if len(body) - start <= _WINDOW:
            yield _raw_items(b"[" + view[start:])
            return
    rest = JsonStream(io.BytesIO(b"[" + view[start:]))
    try:
        yield from (texts for _, texts in rest.numbered())
    except Malformed as error:
        error.line += body.count(b"\n", 0, start)
        raise


def line_batches(body: bytes) -> Iterator[Sequence[Any]]:
    """A message on each line that is not blank."""
    stream = io.BytesIO(body.removeprefix(codecs.BOM_UTF8))
    while window := stream.read(_WINDOW):
        yield list(filter(bytes.strip, (window + stream.readline()).splitlines()))


def msgpack_batches(body: bytes) -> Iterator[Sequence[Any]]:
    """One message, or the items of an array."""
    if not re.match(rb"[\x90-\x9f\xdc\xdd]", body):  # the bytes with which an array begins
        yield [body]
        return
    for offsets in msgpack_item_offsets(body, _MAX_BATCH_TEXTS):
        texts = [body[start:end] for start, end in pairwise(offsets)]
        yield from (texts[part.start : part.stop] for part in runs(offsets, _WINDOW))
