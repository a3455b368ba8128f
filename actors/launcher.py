"""Keeps the root process's process group alive: it starts it again when one of its unsupervised processes dies."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import anyio

from restante.actors import descendants, fork_state
from restante.actors.fork_state import START_SECONDS
from restante.actors.signals import STOPS, reprieve
from restante.runtime.faults.backoff import backoff
from restante.runtime.faults.logs import log
from restante.runtime.messages.packing import pack
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.processes.loading import Recipe
from restante.runtime.scheduling.pool import SUPERVISOR, Worker
from restante.runtime.store.folder import Folder
from restante.topology.errors import RestanteError

_WATCH_SECONDS = 0.5
_START_LOOKS = START_SECONDS / _WATCH_SECONDS  # looks are counted, since time also passes while a machine is suspended
_OVERDUE_LOOKS = 6
_END_SECONDS = 60.0  # for killed processes to go; each needs a turn on a core for that
_LOCK_SECONDS = 2.0  # the processes of a cluster that was just killed take a moment to go
_RESTART_PAUSES = (0, 0.02, 0.05, 0.1, 0.25, 0.5)  # after that many failed starts in a row it gives up
_private: set[int] = set()  # descriptors with which a fork of the program would keep a cluster, or its lock, alive


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        _private.remove(descriptor)
        os.close(descriptor)


os.register_at_fork(after_in_child=lambda: _close(*_private))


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
        _private.add(self._lock)
        for worker in workers:
            Heartbeat(folder.heartbeat(worker)).forget_starts()
        self._supervisor = Heartbeat(folder.heartbeat(SUPERVISOR))
        self._pid = os.getpid()
        self._root: subprocess.Popen[bytes] | None = None
        self.is_up = self._is_stopping = False
        self._changing = threading.RLock()
        self.settled = threading.Event()  # it has started, or never will
        self.ended = threading.Event()
        self.failure = ""

    @property
    def is_in_this_process(self) -> bool:
        """A forked child of the program has a copy of this object, and no right to stop the cluster."""
        return self._pid == os.getpid()

    def start(self) -> None:
        reprieve.hold(self.stop)
        threading.Thread(target=self._run, name="restante launcher", daemon=True).start()

    def stop(self, *, at_once: bool = False) -> None:
        with self._changing:
            self._is_stopping = True
            if self._root and self._supervisor.pid and not at_once:  # calls may begin before all workers are up
                self._root.send_signal(signal.SIGUSR2)
            elif self._root:
                _kill_group(self._root)

    def release(self) -> None:
        _close(self._lock)

    def _run(self) -> None:
        # They are for the main thread. The root process inherits this mask, a shield until it has its own handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
        try:
            anyio.run(self._keep_running)
        except Exception as error:
            self.failure = str(error) if isinstance(error, RestanteError) else f"The launcher failed: {error!r}"
        finally:
            self.release()
            reprieve.release(self.stop)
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
            await anyio.sleep(backoff(_RESTART_PAUSES, failures))

    async def _run_once(self) -> bool:
        for worker in [SUPERVISOR, *self._workers]:
            Heartbeat(self._folder.heartbeat(worker)).vacate()
        their_lifeline, lifeline = os.pipe()
        answers, their_answers = os.pipe()
        _private.update((their_lifeline, lifeline, answers, their_answers))
        passed = (their_lifeline, their_answers, self._lock)
        with self._changing:
            # A session of its own: Ctrl-C reaches the launcher alone, and one signal to the group ends all the rest.
            command = [sys.executable, "-P", "-m", "restante.actors.root", *map(str, passed)]
            root = self._root = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=passed, start_new_session=True
            )
            if self._is_stopping:
                _kill_group(root)
        _tie_group(root, their_lifeline)
        _close(their_lifeline, their_answers)
        try:
            assert root.stdin
            with suppress(BrokenPipeError), root.stdin:
                orders = self._recipe, self._node, str(self._folder.path), list(map(str, sys.path)), sys.argv
                root.stdin.write(pack(orders))
            await self._watch(root, answers)
            return self.is_up
        finally:
            with self._changing:
                _kill_group(root)
                self._root, self.is_up = None, False
            root.wait()
            with suppress(BrokenPipeError):
                os.write(lifeline, b"!")  # for the sweeper
            descendants.end(self._folder.worker_locks())  # the sweeper may be the one that died
            with anyio.move_on_after(_END_SECONDS):  # the pipe ends when the last of them is gone
                while await _read(answers):
                    pass
            _close(lifeline, answers)

    async def _watch(self, root: subprocess.Popen[bytes], answers: int) -> None:
        supervisor = self._supervisor
        overdue = unborn = 0
        while True:
            with anyio.move_on_after(_WATCH_SECONDS):
                lines = (await _read(answers)).splitlines(keepends=True)
                for line in lines:
                    if line == fork_state.STARTED:
                        self.is_up = True
                        self.settled.set()
                    elif line != fork_state.STOPPED:
                        raise RestanteError(line.decode(errors="replace").strip())
                if not lines or fork_state.STOPPED in lines:
                    return
            overdue = overdue + 1 if supervisor.is_overdue else 0  # several looks, in case the machine was suspended
            has_died = supervisor.pid and not self._folder.is_held(SUPERVISOR)
            if root.poll() is not None or has_died or overdue > _OVERDUE_LOOKS:
                return
            unborn = 0 if supervisor.pid else unborn + 1  # from its birth on, the supervisor times the start
            if unborn > _START_LOOKS:
                raise RestanteError(f"The cluster did not start within {START_SECONDS} s; does its import hang?")


async def _read(descriptor: int) -> bytes:
    await anyio.wait_readable(descriptor)
    return os.read(descriptor, 65536)


def _tie_group(root: subprocess.Popen[bytes], lifeline: int) -> None:
    """Has the kernel kill the group when the lifeline ends. Thespian's own processes do not watch it, and would keep
    the folder's lock for ever if they were the last ones left."""
    if sys.platform == "linux":
        with suppress(ProcessLookupError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -root.pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _kill_group(root: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(root.pid, signal.SIGKILL)
