"""Keeps the keeper's process group alive: it starts it again when one of its unsupervised processes dies."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import anyio

from restante.actors import inheritance
from restante.runtime.folder import Folder
from restante.runtime.loading import Recipe
from restante.runtime.logs import log
from restante.runtime.packing import pack
from restante.runtime.rules.pool import SUPERVISOR, Worker
from restante.runtime.slot import Slot
from restante.topology.errors import RestanteError

_WATCH_SECONDS = 0.5
_START_SECONDS = 120.0
_LOCK_SECONDS = 2.0  # the processes of a cluster that was just killed take a moment to go
_RESTART_PAUSES = (0, 0.1, 0.25, 0.5, 1, 2)  # after that many failed starts in a row it gives up


def lock_folder(folder: Folder) -> int:
    deadline = time.monotonic() + _LOCK_SECONDS
    while (lock := folder.try_lock()) is None:
        if time.monotonic() > deadline:
            raise RestanteError(f"A cluster is already running on {folder.path}; stop it, or use another data folder.")
        time.sleep(0.01)
    return lock


class Launcher:
    """Runs in a thread of the program that owns the cluster."""

    def __init__(self, folder: Folder, recipe: Recipe, node: str, workers: list[Worker]) -> None:
        self._folder = folder
        self._recipe = recipe
        self._node = node
        self._workers = workers
        self._lock = lock_folder(folder)
        for worker in workers:
            Slot(folder.slot(worker)).forget_starts()
        self._keeper: subprocess.Popen[bytes] | None = None
        self.is_up = self._is_stopping = False
        self._changing = threading.RLock()
        self.settled = threading.Event()  # it has started, or never will
        self.ended = threading.Event()
        self.failure = ""

    def start(self) -> None:
        threading.Thread(target=self._run, name="restante launcher", daemon=True).start()

    def stop(self, *, at_once: bool) -> None:
        with self._changing:
            self._is_stopping = True
            if self._keeper and self.is_up and not at_once:
                os.kill(self._keeper.pid, signal.SIGUSR2)
            elif self._keeper:
                _kill_group(self._keeper)

    def release(self) -> None:
        os.close(self._lock)

    def _run(self) -> None:
        try:
            anyio.run(self._keep_running)
        except Exception as error:
            self.failure = str(error) if isinstance(error, RestanteError) else f"The launcher failed: {error!r}"
        finally:
            self.release()
            self.ended.set()
            self.settled.set()

    async def _keep_running(self) -> None:
        failures = 0
        while not self._is_stopping:
            was_up = await self._run_once()
            if self._is_stopping:
                return
            failures = 0 if was_up else failures + 1
            if failures == len(_RESTART_PAUSES):
                raise RestanteError(f"The cluster failed to start {failures} times in a row; the log above says why.")
            log.warning("A supervising process died, so the whole cluster is being started again.")
            await anyio.sleep(_RESTART_PAUSES[failures])

    async def _run_once(self) -> bool:
        for worker in [SUPERVISOR, *self._workers]:
            Slot(self._folder.slot(worker)).vacate()
        their_lifeline, lifeline = os.pipe()
        answers, their_answers = os.pipe()
        passed = (their_lifeline, their_answers, self._lock)
        with self._changing:
            # A session of its own: Ctrl-C reaches the launcher alone, and one signal to the group ends all the rest.
            command = [sys.executable, "-P", "-m", "restante.actors.keeper", *map(str, passed)]
            keeper = self._keeper = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=passed, start_new_session=True
            )
        _tie_group(keeper, their_lifeline)
        os.close(their_lifeline)
        os.close(their_answers)
        try:
            assert keeper.stdin
            with suppress(BrokenPipeError), keeper.stdin:
                orders = self._recipe, self._node, str(self._folder.path), list(map(str, sys.path)), sys.argv
                keeper.stdin.write(pack(orders))
            await self._watch(keeper, answers)
            return self.is_up
        finally:
            with self._changing:
                _kill_group(keeper)
                self._keeper, self.is_up = None, False
            keeper.wait()
            with anyio.move_on_after(5):  # the pipe ends when the last of them is gone, so none overlaps the next run
                while await _read(answers):
                    pass
            os.close(lifeline)
            os.close(answers)

    async def _watch(self, keeper: subprocess.Popen[bytes], answers: int) -> None:
        supervisor, began = Slot(self._folder.slot(SUPERVISOR)), time.monotonic()
        overdue = 0
        while not (self._is_stopping and not self.is_up):
            with anyio.move_on_after(_WATCH_SECONDS):
                lines = (await _read(answers)).splitlines(keepends=True)
                for line in lines:
                    if line == inheritance.STARTED:
                        self.is_up = True
                        self.settled.set()
                    elif line != inheritance.STOPPED:
                        raise RestanteError(line.decode(errors="replace").strip())
                if not lines or inheritance.STOPPED in lines:
                    return
            overdue = overdue + 1 if supervisor.is_overdue else 0  # several looks, in case the machine was suspended
            if _has_exited(keeper) or _is_gone(supervisor.pid) or overdue > 6:
                return
            if not self.is_up and time.monotonic() - began > _START_SECONDS:
                raise RestanteError(f"The cluster did not start within {_START_SECONDS:.0f} s; does its import hang?")


async def _read(descriptor: int) -> bytes:
    await anyio.wait_readable(descriptor)
    return os.read(descriptor, 65536)


def _has_exited(process: subprocess.Popen[bytes]) -> bool:
    return process.poll() is not None


def _is_gone(pid: int) -> bool:
    try:
        if pid:
            os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def _tie_group(keeper: subprocess.Popen[bytes], lifeline: int) -> None:
    """Has the kernel kill the group when the lifeline ends. Thespian's own processes do not watch it, and would keep
    the folder's lock for ever if they were the last ones left."""
    if sys.platform == "linux":
        with suppress(ProcessLookupError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -keeper.pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _kill_group(keeper: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(keeper.pid, signal.SIGKILL)
