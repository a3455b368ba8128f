"""Cuts a stream of messages into chunks, each of which is encoded at once."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from operator import ne
from typing import Any

from restante.runtime.messages.frames import FULL_BYTES, MAX_MESSAGES
from restante.runtime.messages.packing import pack_roughly
from restante.topology.errors import InvalidMessage

_FIRST_CHUNK = 64  # small, so that the later stages start soon
_STEP = 16  # messages between two looks at a chunk's size
_FRAMES_A_CHUNK = 4  # at most, where classes are mixed, so that each class still gets large frames
_UNKNOWN = bytes(FULL_BYTES // _STEP)


def _rough(value: Any) -> bytes:
    try:
        return pack_roughly(value)
    except Exception:  # the codec decides later whether it is valid, so assume that it is large
        return _UNKNOWN


class Chunker:
    """Cuts one stream into lists that fill about one frame for each class in them.

    The size is only an estimate, from a quick encoding. For an iterator that encoding is made of each message as it
    comes, and again when its chunk is full. So a generator that goes on to change what it has yielded is found out.
    """

    def __init__(self, step: int = _STEP) -> None:
        self._step = step
        self._chunk: list[Any] = []
        self._as_yielded: list[bytes] = []
        self._kinds: set[type] = set()
        self._size, self._most = 0, _FIRST_CHUNK

    def cut(self, messages: Iterable[Any]) -> Iterator[list[Any]]:
        if isinstance(messages, list | tuple):
            for start in range(0, len(messages), self._step):
                self._chunk += (step := messages[start : start + self._step])
                if self._is_full_with(len(_rough(step))):
                    yield self.rest()
        else:
            yield from filter(None, map(self.add, messages))
        if self._chunk:
            yield self.rest()

    def add(self, message: Any) -> list[Any] | None:
        """Returns the chunk that this message completes, if any."""
        self._chunk.append(message)
        self._as_yielded.append(_rough(message))
        if len(self._chunk) % self._step or not self._is_full_with(sum(map(len, self._as_yielded[-self._step :]))):
            return None
        return self.rest()

    def rest(self) -> list[Any]:
        chunk, as_yielded = self._chunk, self._as_yielded
        self._chunk, self._as_yielded, self._kinds = [], [], set()
        self._size, self._most = 0, min(8 * self._most, MAX_MESSAGES)
        if as_yielded and not _rough(chunk).endswith(b"".join(as_yielded)):
            if True in (changes := list(map(ne, map(_rough, chunk), as_yielded))):
                raise InvalidMessage(
                    f"A {type(chunk[changes.index(True)]).__name__} was changed after it had been yielded; "
                    "yield a new object each time, with lists and dicts of its own.",
                    changes.index(True),
                )
        return chunk

    def is_small(self, messages: Sequence[Any]) -> bool:
        """Whether these are few and fit one frame."""
        sizes = accumulate(map(len, map(_rough, messages)))
        return len(messages) <= _FIRST_CHUNK and all(size < FULL_BYTES for size in sizes)

    def _is_full_with(self, size: int) -> bool:
        self._kinds.add(type(self._chunk[-1]))
        self._size += size
        frames = min(_FRAMES_A_CHUNK, len(self._kinds))
        return self._size >= frames * FULL_BYTES or len(self._chunk) >= frames * self._most
