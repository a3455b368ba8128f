"""Keeps checked drafts until all of a file or request is known to be good, without keeping them all in memory."""

import errno
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from restante.runtime.messages.drafts import Draft, weight_of
from restante.runtime.messages.frames import FULL_BYTES
from restante.topology.errors import StoreError, StoreFull

_IN_MEMORY = 8 * FULL_BYTES
_BYTES_A_MESSAGE = 150  # that its objects take, beside its payload


class Spool:
    def __init__(self, folder: Callable[[], Path]) -> None:
        self._folder = folder
        self._first: list[list[Draft]] = []
        self._room = _IN_MEMORY
        self._file: IO[bytes] | None = None
        self._in_file = 0
        self.count = 0  # of messages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with suppress(OSError):  # it flushes what a full disk has refused already
                self._file.close()

    def add(self, drafts: list[Draft]) -> None:
        count = sum(len(draft.frame) for draft in drafts)
        self.count += count
        if self._room > 0:
            self._first.append(drafts)
            self._room -= count * _BYTES_A_MESSAGE + sum(weight_of(draft.frame) for draft in drafts)
            return
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder())  # noqa: SIM115
            pickle.dump(drafts, self._file)
            self._file.flush()
        except OSError as error:
            kind = StoreFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
            raise kind(f"The messages cannot be put aside in the data folder: {error.strerror}.") from None
        self._in_file += 1

    def __iter__(self) -> Iterator[list[Draft]]:
        yield from self._first
        if self._file:
            self._file.seek(0)
            for _ in range(self._in_file):
                yield pickle.load(self._file)
