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
from restante.actors.activity import Lateness, activity_of
from restante.actors.fork_state import START_SECONDS
from restante.actors.hardening import forget_dead_children, newest_child, reclaim_process, thespian
from restante.actors.notes import Start, Started, Stop
from restante.actors.worker import StageActor
from restante.runtime.faults.backoff import backoff
from restante.runtime.faults.logs import log
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.layout import Layout
from restante.runtime.scheduling.pool import DEFERRAL, SUPERVISOR, Worker
from restante.runtime.store.folder import Folder

_WATCH_SECONDS = 1.0
_START_LOOKS = START_SECONDS / _WATCH_SECONDS  # looks are counted, since time also passes while a machine is suspended
_RESTART_PAUSES = (0, 0.02, 0.05, 0.1, 0.25, 0.5)  # by deaths in a row, each soon after a start
_SOON = 1.0
_HOPELESS = 12  # deaths in a row that no call of users' code explains


@dataclass
class Child:
    address: Any
    process: BaseProcess
    started_at: float | None = None  # when it said so
    looks: int = 0  # that the supervisor has taken since the fork
    lateness: Lateness | None = None
    is_hung: bool = False
    is_told_to_stop: bool = False

    @property
    def is_young(self) -> bool:
        return self.started_at is None or time.monotonic() - self.started_at < _SOON

    def is_starved(self) -> bool:
        """One look at a child that is overdue."""
        activity = activity_of(self.process.pid or 0)
        self.lateness = self.lateness or Lateness(activity.cpu_seconds)
        return not self.lateness.is_hang(activity)


class Supervisor(thespian.Actor):  # type: ignore[misc]
    def __init__(self) -> None:
        reclaim_process()
        self._caught = fork_state.open_signal_pipe()
        signal.signal(signal.SIGCHLD, signals.disregard)
        self._folder = folder = Folder(fork_state.current.app.data_dir)
        self._heartbeats = {
            worker: Heartbeat(folder.heartbeat(worker)) for worker in Layout(fork_state.current.app).workers
        }
        self._own = Heartbeat(folder.heartbeat(SUPERVISOR))
        self._children: dict[Worker, Child] = {}
        self._awaited = set(self._heartbeats)  # until each has started once
        self._idle_looks = 0  # since one of those last did
        self._deaths: Counter[Worker] = Counter()
        self._watched_at = time.monotonic()
        self._is_stopping = False

    def receiveMessage(self, message: Any, sender: Any) -> Any:
        try:
            self._receive(message)
        except Exception:
            traceback.print_exc()
            fork_state.end_cluster()
        return thespian.ThespianWatch([fork_state.current.lifeline, self._caught])

    def _receive(self, message: Any) -> None:
        if isinstance(message, Start) and not self._own.is_mine:
            self._folder.wait_for_lock(SUPERVISOR)
            self._own.occupy()
            for worker in self._heartbeats:
                self._start(worker)
            self._watch()
        elif isinstance(message, Started):
            self._on_start(message)
        elif isinstance(message, thespian.WakeupMessage):
            self._start(message.payload) if message.payload else self._watch()
        elif isinstance(message, Stop):
            self._is_stopping = True
            self._stop_next()
        elif isinstance(message, thespian.WatchMessage) and message.ready == [self._caught]:
            os.read(self._caught, 65536)
            self._reap()
        elif isinstance(message, thespian.WatchMessage | thespian.ActorExitRequest):
            fork_state.end_cluster()

    def _start(self, worker: Worker) -> None:
        if not self._is_stopping:
            fork_state.current.worker = worker
            address = self.createActor(StageActor)
            self._children[worker] = Child(address, newest_child(self, address))
            self.send(address, Start())
            self._own.beat()  # on a busy machine, forking them all takes long

    def _on_start(self, note: Started) -> None:
        if (child := self._children.get(note.worker)) and child.process.pid == note.pid:
            child.started_at = time.monotonic()
        if note.worker in self._awaited:
            self._awaited.remove(note.worker)
            self._idle_looks = 0
            if not self._awaited:
                fork_state.current.answer(fork_state.STARTED)

    def _reap(self) -> None:
        """Thespian says nothing of a child that died before it had an address, so the kernel is asked."""
        if dead := [worker for worker, child in self._children.items() if not child.process.is_alive()]:
            forget_dead_children(self)
            descendants.kill(map(self._folder.worker_lock, dead))  # each successor waits until they are gone
            for worker in dead:
                self._on_death(worker, self._children.pop(worker))
            if self._is_stopping:
                self._stop_next()

    def _on_death(self, worker: Worker, child: Child) -> None:
        heartbeat = self._heartbeats[worker]
        heartbeat.vacate()
        if self._is_stopping:
            return
        if child.is_hung or not child.is_young:
            self._deaths[worker] = 0
        pause = backoff(_RESTART_PAUSES, self._deaths[worker])
        # A death in users' code is counted against a message, which is set aside in the end. That is no loop.
        self._deaths[worker] = min(2, self._deaths[worker] + 1) if heartbeat.is_in_call else self._deaths[worker] + 1
        if self._deaths[worker] >= _HOPELESS:
            fork_state.current.fail(f"The worker {worker} died {_HOPELESS} times in a row; the log above says why.")
        log.warning("The worker %s died, and is being started again.", worker)
        self.wakeupAfter(timedelta(seconds=pause or 0.001), worker)

    def _watch(self) -> None:
        now = time.monotonic()
        was_suspended = now - self._watched_at > 5 * _WATCH_SECONDS  # then everyone is late, and nobody to blame
        self._watched_at = now
        self._own.beat()
        self.wakeupAfter(timedelta(seconds=_WATCH_SECONDS))
        self._idle_looks += 1
        if self._awaited and self._idle_looks > _START_LOOKS:
            fork_state.current.fail(f"The worker {min(self._awaited)} did not start within {START_SECONDS} s.")
        for worker, child in self._children.items():
            heartbeat = self._heartbeats[worker]
            child.looks += 1
            if was_suspended:
                heartbeat.extend()
            else:
                self._end_if_hung(worker, child, heartbeat)

    def _end_if_hung(self, worker: Worker, child: Child, heartbeat: Heartbeat) -> None:
        is_in_place = heartbeat.pid == child.process.pid
        if not (heartbeat.is_overdue if is_in_place else child.looks > _START_LOOKS):
            child.lateness = None
            return
        if is_in_place and heartbeat.is_in_call:
            log.error("The worker %s ran past its timeout; ending it.", worker)
            heartbeat.mark_timed_out()
        elif child.is_starved():
            return
        else:
            log.error("The worker %s hangs; ending it.", worker)
        child.is_hung = True
        child.process.kill()

    def _stop_next(self) -> None:
        """The deferral actors go last, so that they take in the reports of the last calls."""
        others = [child for worker, child in self._children.items() if worker.stage != DEFERRAL]
        for child in others or self._children.values():
            if not child.is_told_to_stop:
                child.is_told_to_stop = True
                self.send(child.address, Stop())
        if not self._children:
            self._own.vacate()
            fork_state.current.answer(fork_state.STOPPED)
            fork_state.end_cluster()
