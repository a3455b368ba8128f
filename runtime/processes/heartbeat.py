"""A worker's slot: a page of shared memory that says what it is doing, and that outlives a `kill -9`.

The supervisor reads it to find a worker that hangs, the worker's successor to learn which call was in flight, and
`status` to show trouble that could not be stored, such as a full disk. No promise depends on it.
"""

import copy
import math
import mmap
import os
import struct
import time
from pathlib import Path
from typing import Any, NamedTuple

PATIENCE = 30.0  # seconds for which a process may be silent outside users' code
_SIZE = 2048
_HALF_WRITTEN = 1e-300  # a deadline is below this until its last byte is there
_CALL = struct.Struct("<dqqq")  # the deadline, then the call in flight: its batch, and its first and last message
_PROCESS = struct.Struct("<qqq")  # pid, starts so far, and whether the supervisor ended it
_CALLS_AT = (0, _CALL.size)  # of the actor's thread, and of the thread that runs async handlers
_PROCESS_AT = 2 * _CALL.size
_PROBLEM = struct.Struct("<dH1900s")  # since when, and the text
_PROBLEM_AT = _PROCESS_AT + _PROCESS.size


class Call(NamedTuple):
    batch: int
    first: int
    end: int
    timed_out: bool

    @property
    def cause(self) -> str:
        return "The call ran past its timeout" if self.timed_out else "The worker died during the call"


class Heartbeat:
    def __init__(self, path: Path | None = None) -> None:
        self._page: mmap.mmap | bytearray = bytearray(_SIZE)
        if path:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                if os.fstat(descriptor).st_size < _SIZE:
                    os.pwrite(descriptor, bytes(_SIZE), 0)  # real blocks, so that a full disk cannot fault the map
                self._page = mmap.mmap(descriptor, _SIZE)
            finally:
                os.close(descriptor)
        self.interrupted: Call | None = None
        self._at = _CALLS_AT[0]

    def beside(self) -> "Heartbeat":
        """The same slot for a second thread, which is watched only while it is in a call."""
        other = copy.copy(self)
        other._at = _CALLS_AT[1]
        return other

    def calls(self) -> list[tuple[Any, ...]]:
        """For each thread: its deadline, and the batch, first and last message of the call in flight."""
        return [_CALL.unpack_from(self._page, at) for at in _CALLS_AT]

    def occupy(self) -> None:
        """Takes the slot over, keeping the predecessor's unfinished call in `interrupted`."""
        _, batch, first, end = max(self.calls(), key=lambda call: bool(call[1]))
        _, starts, timed_out = _PROCESS.unpack_from(self._page, _PROCESS_AT)
        self.interrupted = Call(batch, first, end, bool(timed_out)) if batch else None
        self.beat()
        self.beside().beat(math.inf)
        _PROCESS.pack_into(self._page, _PROCESS_AT, os.getpid(), starts + 1, 0)
        self.complain("")

    def vacate(self) -> None:
        _, starts, timed_out = _PROCESS.unpack_from(self._page, _PROCESS_AT)
        _PROCESS.pack_into(self._page, _PROCESS_AT, 0, starts, timed_out)

    def forget_starts(self) -> None:
        _PROCESS.pack_into(self._page, _PROCESS_AT, 0, 0, _PROCESS.unpack_from(self._page, _PROCESS_AT)[2])

    def beat(self, patience: float = PATIENCE) -> None:
        _CALL.pack_into(self._page, self._at, time.monotonic() + patience, 0, 0, 0)

    def enter(self, batch: int, first: int, end: int, timeout: float) -> None:
        """Marks the start of users' code. `beat` marks its end."""
        _CALL.pack_into(self._page, self._at, time.monotonic() + timeout, batch, first, end)

    def extend(self, patience: float = PATIENCE) -> None:
        for at, (deadline, *_) in zip(_CALLS_AT, self.calls()):
            struct.pack_into("<d", self._page, at, max(deadline, time.monotonic() + patience))

    def mark_timed_out(self) -> None:
        _PROCESS.pack_into(self._page, _PROCESS_AT, self.pid, self.starts, 1)

    def complain(self, text: str, now: float = 0.0) -> None:
        since, before = self.problem
        if text != before:
            data = text.encode()[:1900]
            _PROBLEM.pack_into(self._page, _PROBLEM_AT, since if before else now, len(data), data)

    @property
    def problem(self) -> tuple[float, str]:
        since, size, data = _PROBLEM.unpack_from(self._page, _PROBLEM_AT)
        return since, data[:size].decode(errors="ignore")

    @property
    def is_overdue(self) -> bool:
        # A write first clears the record and then fills it byte by byte, so a deadline counts only if it stands still.
        now = time.monotonic()
        deadlines = [call[0] for call in self.calls()]
        return bool(self.pid) and any(
            _HALF_WRITTEN < deadline < now and deadline == again[0] for deadline, again in zip(deadlines, self.calls())
        )

    @property
    def is_mine(self) -> bool:
        return self.pid == os.getpid()

    @property
    def is_in_call(self) -> bool:
        return any(call[1] for call in self.calls())

    @property
    def pid(self) -> int:
        return int(_PROCESS.unpack_from(self._page, _PROCESS_AT)[0])

    @property
    def starts(self) -> int:
        return int(_PROCESS.unpack_from(self._page, _PROCESS_AT)[1])
