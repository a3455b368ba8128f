"""A worker's heartbeat: a page of shared memory that says what the worker is doing, and that outlives a `kill -9`.

The supervisor reads it to find a worker that hangs. The worker's next process reads it to learn which call was in
flight at the crash. `status` reads it to show a problem that could not be stored, such as a full disk. No delivery
promise depends on it.

The page has a `ThreadState` for each of the worker's two threads, then a `_ProcessState`, then a `Problem`. Nothing
locks it, so a reader may see a record half written.
"""

import copy
import math
import mmap
import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

PATIENCE = 30.0  # seconds for which a process may be silent outside users' code
_SIZE = 2048
_HALF_WRITTEN = 1e-300  # a deadline is below this until its last byte is there
_MAX_PROBLEM_BYTES = 1900
_DEADLINE = struct.Struct("<d")  # the first field of a thread's state
_THREAD = struct.Struct("<dqqq")
_PROCESS = struct.Struct("<qqq")
_PROBLEM = struct.Struct(f"<dH{_MAX_PROBLEM_BYTES}s")  # since when, the length of the text, and the text
_THREADS_AT = _MAIN_THREAD_AT, _ASYNC_THREAD_AT = 0, _THREAD.size
_PROCESS_AT = 2 * _THREAD.size
_PROBLEM_AT = _PROCESS_AT + _PROCESS.size


class ThreadState(NamedTuple):
    """By when a thread must beat again, and the call of users' code that it is in."""

    deadline: float  # on the monotonic clock
    batch: int  # 0 outside a call
    first: int  # this and `end` say which of the batch's messages the call is for, as the stage numbers them
    end: int


class _ProcessState(NamedTuple):
    pid: int  # 0 while no process runs the worker
    starts: int
    timed_out: int  # 1 if the supervisor killed the process because a call ran past its timeout


class Problem(NamedTuple):
    """What keeps a worker from working. The text is empty if nothing does."""

    since: float
    text: str


class Call(NamedTuple):
    """The call of users' code that was in flight when a worker's process died."""

    batch: int
    first: int
    end: int
    timed_out: bool

    @property
    def cause(self) -> str:
        return "The call ran past its timeout" if self.timed_out else "The worker died during the call"


class Heartbeat:
    """With no path the page is private memory, for a stage that no other process watches."""

    def __init__(self, path: Path | None = None) -> None:
        self._page: mmap.mmap | bytearray = bytearray(_SIZE)
        if path:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                if os.fstat(descriptor).st_size < _SIZE:
                    # On a full disk, a write to a map of a sparse file would kill the process with SIGBUS.
                    os.pwrite(descriptor, bytes(_SIZE), 0)
                self._page = mmap.mmap(descriptor, _SIZE)
            finally:
                os.close(descriptor)
        self.interrupted: Call | None = None
        self._at = _MAIN_THREAD_AT

    def for_async_thread(self) -> "Heartbeat":
        """The same heartbeat for the thread that runs async handlers, which is watched only while it is in a call."""
        other = copy.copy(self)
        other._at = _ASYNC_THREAD_AT
        return other

    def threads(self) -> list[ThreadState]:
        """The state of the main thread, and of the thread that runs async handlers."""
        return [ThreadState._make(_THREAD.unpack_from(self._page, at)) for at in _THREADS_AT]

    def claim(self) -> None:
        """Makes the heartbeat this process's. A call that the last process did not finish is kept in `interrupted`."""
        call = next((thread for thread in self.threads() if thread.batch), None)
        last = self._process()
        self.interrupted = Call(call.batch, call.first, call.end, bool(last.timed_out)) if call else None
        self.beat()
        self.for_async_thread().beat(math.inf)
        self._write_process(_ProcessState(os.getpid(), last.starts + 1, timed_out=0))
        self.set_problem("")

    def mark_ended(self) -> None:
        """Records that no process runs the worker. The call in flight stays, for the next process to find."""
        self._write_process(self._process()._replace(pid=0))

    def forget_starts(self) -> None:
        self._write_process(self._process()._replace(pid=0, starts=0))

    def mark_timed_out(self) -> None:
        self._write_process(self._process()._replace(timed_out=1))

    def beat(self, patience: float = PATIENCE) -> None:
        """Says that this thread is alive and in no call, and will beat again within `patience` seconds."""
        _THREAD.pack_into(self._page, self._at, time.monotonic() + patience, 0, 0, 0)

    def enter(self, batch: int, first: int, end: int, timeout: float) -> None:
        """Marks the start of a call of users' code. `beat` marks its end."""
        _THREAD.pack_into(self._page, self._at, time.monotonic() + timeout, batch, first, end)

    def extend(self, patience: float = PATIENCE) -> None:
        """Gives both threads at least `patience` seconds from now, and leaves their calls as they are."""
        for at in _THREADS_AT:
            (deadline,) = _DEADLINE.unpack_from(self._page, at)
            _DEADLINE.pack_into(self._page, at, max(deadline, time.monotonic() + patience))

    def set_problem(self, text: str, now: float = 0.0) -> None:
        """Sets the problem, or clears it with an empty text. One that replaces another keeps the other's `since`."""
        since, before = self.problem
        if text != before:
            data = text.encode()[:_MAX_PROBLEM_BYTES]
            _PROBLEM.pack_into(self._page, _PROBLEM_AT, since if before else now, len(data), data)

    @property
    def problem(self) -> Problem:
        since, size, data = _PROBLEM.unpack_from(self._page, _PROBLEM_AT)
        return Problem(since, data[:size].decode(errors="ignore"))

    @property
    def is_overdue(self) -> bool:
        # A write first clears the record and then fills it byte by byte. So a deadline that has passed counts only
        # if a second read finds the same.
        now = time.monotonic()
        threads = self.threads()
        return bool(self.pid) and any(
            _HALF_WRITTEN < thread.deadline < now and thread.deadline == again.deadline
            for thread, again in zip(threads, self.threads())
        )

    @property
    def is_mine(self) -> bool:
        return self.pid == os.getpid()

    @property
    def is_in_call(self) -> bool:
        return any(thread.batch for thread in self.threads())

    @property
    def pid(self) -> int:
        return self._process().pid

    @property
    def starts(self) -> int:
        return self._process().starts

    def _process(self) -> _ProcessState:
        return _ProcessState._make(_PROCESS.unpack_from(self._page, _PROCESS_AT))

    def _write_process(self, state: _ProcessState) -> None:
        _PROCESS.pack_into(self._page, _PROCESS_AT, *state)
