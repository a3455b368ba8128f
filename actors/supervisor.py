"""Starts every worker, starts again each that dies, and ends each that hangs.

A worker is started again only when the kernel has reported its process dead, never because time has passed.
Workers are forked from this process, so it holds no thread, store or connection.
"""

import os
import signal
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.process import BaseProcess
from typing import Any

from restante.actors import descendants, fork_state, signals
from restante.actors.activity import HangDetector, activity_of
from restante.actors.control_messages import Start, Started, Stop
from restante.actors.fork_state import START_SECONDS
from restante.actors.hardening import Actor, forget_dead_children, newest_child, reclaim_process, thespian
from restante.actors.worker import StageActor
from restante.runtime.faults.backoff import backoff
from restante.runtime.faults.logs import log
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.layout import Layout
from restante.runtime.scheduling.pool import DEFERRAL, SUPERVISOR, Worker
from restante.runtime.store.folder import Folder

_WATCH_SECONDS = 1.0
_START_CHECKS = START_SECONDS / _WATCH_SECONDS  # counted, not timed, so that a suspended machine fails no start
_RESTART_PAUSES = (0, 0.02, 0.05, 0.1, 0.25, 0.5)  # by deaths in a row, each soon after a start
_YOUNG_SECONDS = 1.0  # a death within this time of the start continues a row of deaths
_MAX_DEATHS_IN_A_ROW = 12  # deaths outside users' code, after which the cluster gives up


@dataclass
class Child:
    """The process that runs a worker at present."""

    address: Any  # Thespian's
    process: BaseProcess
    started_at: float | None = None  # when its Started message came
    checks: int = 0  # how often the supervisor has checked it since the fork
    hang_detector: HangDetector | None = None
    is_hung: bool = False
    is_told_to_stop: bool = False

    @property
    def is_young(self) -> bool:
        return self.started_at is None or time.monotonic() - self.started_at < _YOUNG_SECONDS

    def is_starved(self) -> bool:
        """Checks an overdue child once. True while it may only be waiting for a CPU core."""
        activity = activity_of(self.process.pid or 0)
        self.hang_detector = self.hang_detector or HangDetector(activity.cpu_seconds)
        return not self.hang_detector.is_hang(activity)


class Supervisor(Actor):
    def __init__(self) -> None:
        reclaim_process()
        self._signal_pipe = fork_state.open_signal_pipe()
        signal.signal(signal.SIGCHLD, signals.disregard)
        self._folder = folder = Folder(fork_state.current.app.data_dir)
        self._heartbeats = {
            worker: Heartbeat(folder.heartbeat(worker)) for worker in Layout(fork_state.current.app).workers
        }
        self._own = Heartbeat(folder.heartbeat(SUPERVISOR))
        self._children: dict[Worker, Child] = {}
        self._awaited = set(self._heartbeats)  # the workers that have never started
        self._idle_checks = 0  # since the last of those started
        self._deaths: Counter[Worker] = Counter()
        self._watched_at = time.monotonic()
        self._is_stopping = False

    def receiveMessage(self, message: Any, sender: Any) -> Any:
        try:
            self._receive(message)
        except Exception:
            traceback.print_exc()
            fork_state.end_cluster_after_death(fork_state.current.status_pipe, 1)
        return thespian.ThespianWatch([fork_state.current.lifeline, self._signal_pipe])

    def _receive(self, message: Any) -> None:
        if isinstance(message, Start) and not self._own.is_mine:
            self._folder.wait_for_lock(SUPERVISOR)
            self._own.claim()
            for worker in self._heartbeats:
                self._start(worker)
            self._watch()
        elif isinstance(message, Started):
            self._on_start(message)
        elif isinstance(message, thespian.WakeupMessage):
            if message.payload:  # a worker whose pause before a restart is over
                self._start(message.payload)
            else:
                self._watch()
        elif isinstance(message, Stop):
            self._is_stopping = True
            self._stop_next()
        elif isinstance(message, thespian.WatchMessage) and message.ready == [self._signal_pipe]:
            os.read(self._signal_pipe, 65536)
            self._reap()
        elif isinstance(message, thespian.WatchMessage | thespian.ActorExitRequest):  # such as the lifeline's end
            fork_state.end_cluster()

    def _start(self, worker: Worker) -> None:
        if not self._is_stopping:
            fork_state.current.worker = worker
            address = self.createActor(StageActor)
            self._children[worker] = Child(address, newest_child(self, address))
            self.send(address, Start())
            self._own.beat()  # on a busy machine, forking them all takes long

    def _on_start(self, started: Started) -> None:
        if (child := self._children.get(started.worker)) and child.process.pid == started.pid:
            child.started_at = time.monotonic()
        if started.worker in self._awaited:
            self._awaited.remove(started.worker)
            self._idle_checks = 0
            if not self._awaited:
                fork_state.current.tell_launcher(fork_state.STARTED)

    def _reap(self) -> None:
        """Asks the kernel which children are dead. Thespian never reports one that died before it had an address."""
        if dead := [worker for worker, child in self._children.items() if not child.process.is_alive()]:
            forget_dead_children(self)
            descendants.kill(map(self._folder.worker_lock, dead))  # each successor waits until they are gone
            for worker in dead:
                self._on_death(worker, self._children.pop(worker))
            if self._is_stopping:
                self._stop_next()

    def _on_death(self, worker: Worker, child: Child) -> None:
        heartbeat = self._heartbeats[worker]
        heartbeat.mark_ended()
        if self._is_stopping:
            return
        if child.is_hung or not child.is_young:
            self._deaths[worker] = 0
        pause = backoff(_RESTART_PAUSES, self._deaths[worker])
        # A death in users' code counts against the message, which is failed in the end. So such deaths stop by
        # themselves, and must not make the cluster give up.
        self._deaths[worker] = min(2, self._deaths[worker] + 1) if heartbeat.is_in_call else self._deaths[worker] + 1
        cause = fork_state.cause_of_death(child.process.exitcode or 0)
        if child.is_hung:
            cause = "was ended by the supervisor"
        if self._deaths[worker] >= _MAX_DEATHS_IN_A_ROW:
            fork_state.current.fail(
                f"The worker {worker} died {_MAX_DEATHS_IN_A_ROW} times in a row, and the last time it {cause}. "
                "The log above has the rest."
            )
        log.warning("The worker %s died, and is being started again. It %s.", worker, cause)
        self.wakeupAfter(timedelta(seconds=pause or 0.001), worker)

    def _watch(self) -> None:
        now = time.monotonic()
        # After a suspension of the machine every heartbeat is overdue, though no worker hangs.
        was_suspended = now - self._watched_at > 5 * _WATCH_SECONDS
        self._watched_at = now
        self._own.beat()
        self.wakeupAfter(timedelta(seconds=_WATCH_SECONDS))
        self._idle_checks += 1
        if self._awaited and self._idle_checks > _START_CHECKS:
            fork_state.current.fail(f"The worker {min(self._awaited)} did not start within {START_SECONDS} s.")
        for worker, child in self._children.items():
            heartbeat = self._heartbeats[worker]
            child.checks += 1
            if was_suspended:
                heartbeat.extend()
            else:
                self._end_if_hung(worker, child, heartbeat)

    def _end_if_hung(self, worker: Worker, child: Child, heartbeat: Heartbeat) -> None:
        owns_heartbeat = heartbeat.pid == child.process.pid  # until then the deadline is an earlier process's
        if not (heartbeat.is_overdue if owns_heartbeat else child.checks > _START_CHECKS):
            child.hang_detector = None
            return
        if owns_heartbeat and heartbeat.is_in_call:
            log.error("The worker %s ran past its timeout; ending it.", worker)
            heartbeat.mark_timed_out()
        elif child.is_starved():
            return
        else:
            log.error("The worker %s hangs; ending it.", worker)
        child.is_hung = True
        child.process.kill()

    def _stop_next(self) -> None:
        """Stops the deferral workers after all the others, so that they take in the reports of the last calls."""
        others = [child for worker, child in self._children.items() if worker.stage != DEFERRAL]
        for child in others or self._children.values():
            if not child.is_told_to_stop:
                child.is_told_to_stop = True
                self.send(child.address, Stop())
        if not self._children:
            self._own.mark_ended()
            fork_state.current.tell_launcher(fork_state.STOPPED)
            fork_state.end_cluster()
