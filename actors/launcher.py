"""Starts the root process, and restarts its whole process group if any process but a worker dies.

Two pipes join the launcher to the group. The group reports its start, its stop or a failure on one. The other is the
lifeline: it closes when the launcher's program ends, however that happens, and the group then ends too.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import anyio

from restante.actors import descendants, fork_state
from restante.actors.control_messages import Launch
from restante.actors.fork_state import START_SECONDS
from restante.actors.forks import tie_to_lifeline
from restante.actors.signals import STOPS, graceful_shutdown
from restante.runtime.faults.backoff import backoff
from restante.runtime.faults.logs import log
from restante.runtime.messages.packing import pack
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.processes.loading import Recipe
from restante.runtime.scheduling.pool import SUPERVISOR, Worker
from restante.runtime.store.folder import Folder
from restante.topology.errors import RestanteError

_WATCH_SECONDS = 0.5
_START_CHECKS = START_SECONDS / _WATCH_SECONDS  # counted, not timed, so that a suspended machine fails no start
_OVERDUE_CHECKS = 6
_END_SECONDS = 60.0  # for killed processes to exit, which on a busy machine takes time
_LOCK_SECONDS = 2.0  # the processes of a cluster that was just killed take a moment to go
_RESTART_PAUSES = (0, 0.02, 0.05, 0.1, 0.25, 0.5)  # after that many failed starts in a row it gives up
_private: set[int] = set()  # descriptors that a fork of the program closes, or it would keep the cluster alive


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        _private.remove(descriptor)
        os.close(descriptor)


os.register_at_fork(after_in_child=lambda: _close(*_private))


def lock_folder(folder: Folder) -> int:
    """Takes the lock that allows one cluster on a data folder, and returns its descriptor."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while (lock := folder.try_lock()) is None:
        if time.monotonic() > deadline:
            raise RestanteError(f"A cluster is already running on {folder.path}; stop it, or use another data folder.")
        time.sleep(0.01)
    return lock


class Launcher:
    """Runs in a thread of the program that owns the cluster."""

    def __init__(self, folder: Folder, recipe: Recipe, node: str, workers: list[Worker], databases: list[str]) -> None:
        self._folder = folder
        self._recipe = recipe
        self._databases = databases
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
        self.settled = threading.Event()  # set when the cluster has started, or never will
        self.ended = threading.Event()
        self.failure = ""
        self._cause = ""  # of the last group's end, to follow "It"

    @property
    def is_in_this_process(self) -> bool:
        """A forked child of the program has a copy of this object, and no right to stop the cluster."""
        return self._pid == os.getpid()

    def start(self) -> None:
        graceful_shutdown.hold(self.stop)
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
        # The main thread handles these signals. The root process inherits the mask, which protects it from them
        # until it has handlers of its own.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
        try:
            anyio.run(self._keep_running)
        except Exception as error:
            self.failure = str(error) if isinstance(error, RestanteError) else f"The launcher failed: {error!r}"
        finally:
            self.release()
            graceful_shutdown.release(self.stop)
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
                raise RestanteError(
                    f"The cluster failed to start {failures} times in a row, and the last time a supervising process "
                    f"{self._cause}. The log above has the rest."
                )
            log.warning("A supervising process died, so the whole cluster is being started again. It %s.", self._cause)
            await anyio.sleep(backoff(_RESTART_PAUSES, failures))

    async def _run_once(self) -> bool:
        """Runs one process group until it ends or has to be ended. Returns whether all its workers had started."""
        for worker in [SUPERVISOR, *self._workers]:
            Heartbeat(self._folder.heartbeat(worker)).mark_ended()
        their_lifeline, lifeline = os.pipe()
        status_pipe, their_status_pipe = os.pipe()
        _private.update((their_lifeline, lifeline, status_pipe, their_status_pipe))
        passed = (their_lifeline, their_status_pipe, self._lock)
        with self._changing:
            # A session of its own: Ctrl-C reaches the launcher alone, and one signal to the group ends all the rest.
            command = [sys.executable, "-P", "-m", "restante.actors.root", *map(str, passed)]
            root = self._root = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=passed, start_new_session=True
            )
            if self._is_stopping:
                _kill_group(root)
        # Thespian's own processes do not watch the lifeline. If only they were left, they would hold the folder's lock
        # for ever.
        tie_to_lifeline(-root.pid, their_lifeline)
        _close(their_lifeline, their_status_pipe)
        try:
            assert root.stdin
            with suppress(BrokenPipeError), root.stdin:
                path = list(map(str, sys.path))
                launch = Launch(self._recipe, self._node, str(self._folder.path), path, sys.argv, self._databases)
                root.stdin.write(pack(launch))
            self._cause = await self._watch(root, status_pipe)
            return self.is_up
        finally:
            with self._changing:
                _kill_group(root)
                self._root, self.is_up = None, False
            root.wait()
            with suppress(BrokenPipeError):
                os.write(lifeline, b"!")  # wakes the cleanup process
            descendants.end(self._folder.worker_locks())  # the cleanup process may be the one that died
            with anyio.move_on_after(_END_SECONDS):  # the pipe closes when the last process is gone
                while await _read(status_pipe):
                    pass
            _close(lifeline, status_pipe)

    async def _watch(self, root: subprocess.Popen[bytes], status_pipe: int) -> str:
        """Returns why the group has stopped or must be restarted. Raises RestanteError if it has failed for good."""
        supervisor = self._supervisor
        overdue = unstarted = 0
        while True:
            with anyio.move_on_after(_WATCH_SECONDS):
                lines = (await _read(status_pipe)).splitlines(keepends=True)
                for line in lines:
                    if line == fork_state.STARTED:
                        self.is_up = True
                        self.settled.set()
                    elif line.startswith(fork_state.DIED):
                        return fork_state.cause_of_death(int(line.removeprefix(fork_state.DIED)))
                    elif line != fork_state.STOPPED:
                        raise RestanteError(line.decode(errors="replace").strip())
                if fork_state.STOPPED in lines:
                    return "was told to stop"
                if not lines:  # every process has let go of the pipe
                    return fork_state.cause_of_death(root.wait())
            # One late heartbeat proves nothing, since the whole machine may have been suspended.
            overdue = overdue + 1 if supervisor.is_overdue else 0
            has_died = supervisor.pid and not self._folder.is_held(SUPERVISOR)
            if (exit_code := root.poll()) is not None:
                return fork_state.cause_of_death(exit_code)
            if has_died or overdue > _OVERDUE_CHECKS:
                return "ended without a word" if has_died else "hung, and was ended"
            unstarted = 0 if supervisor.pid else unstarted + 1  # once it runs, it times the start itself
            if unstarted > _START_CHECKS:
                raise RestanteError(f"The cluster did not start within {START_SECONDS} s; does its import hang?")


async def _read(descriptor: int) -> bytes:
    await anyio.wait_readable(descriptor)
    return os.read(descriptor, 65536)


def _kill_group(root: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(root.pid, signal.SIGKILL)
