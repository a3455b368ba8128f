"""Starts every worker, starts again each that dies, and ends each that hangs.

Workers are forked from this process, so it holds no thread, store or connection.
"""

import os
import signal
import time
import traceback
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import Any

from restante.actors import inheritance
from restante.actors.hardening import reclaim_process, thespian
from restante.actors.notes import Assignment, Start, Started, Stop
from restante.actors.worker import StageActor
from restante.runtime.folder import Folder
from restante.runtime.logs import log
from restante.runtime.planning import Layout
from restante.runtime.rules.pool import DEFERRAL, SUPERVISOR, Worker
from restante.runtime.slot import PATIENCE, Slot

_WATCH_SECONDS = 1.0
_RESTART_PAUSES = (0, 0.02, 0.05, 0.1, 0.25, 0.5, 1)  # by deaths in a row, each soon after a start
_SOON = 1.0
_HOPELESS = 12  # deaths in a row that no call of users' code explains


class Supervisor(thespian.Actor):  # type: ignore[misc]
    def __init__(self) -> None:
        reclaim_process()
        self._layout = Layout(inheritance.current.app)
        folder = Folder(inheritance.current.app.data_dir)
        self._slots = {worker: Slot(folder.slot(worker)) for worker in self._layout.workers}
        self._own = Slot(folder.slot(SUPERVISOR))
        self._children: dict[Worker, Any] = {}
        self._started: set[Worker] = set()
        self._started_at: dict[Worker, float] = {}
        self._deaths: Counter[Worker] = Counter()
        self._told_to_stop: set[Worker] = set()
        self._watched_at = time.monotonic()
        self._is_up = self._is_stopping = False

    def receiveMessage(self, message: Any, sender: Any) -> Any:
        try:
            self._receive(message, sender)
        except Exception:
            traceback.print_exc()
            inheritance.end_cluster()
        return thespian.ThespianWatch([inheritance.current.lifeline])

    def _receive(self, message: Any, sender: Any) -> None:
        if isinstance(message, Start):
            self._own.occupy()
            for worker in self._slots:
                self._start(worker)
            self._watch()
        elif isinstance(message, Started):
            self._on_start(message.worker)
        elif isinstance(message, thespian.ChildActorExited):
            # It may come twice for one child.
            for worker in [worker for worker, child in self._children.items() if child == message.childAddress]:
                self._on_death(worker)
        elif isinstance(message, thespian.WakeupMessage):
            self._start(message.payload) if message.payload else self._watch()
        elif isinstance(message, Stop):
            self._is_stopping = True
            self._stop_next()
        elif isinstance(message, thespian.WatchMessage | thespian.ActorExitRequest):
            inheritance.end_cluster()

    def _start(self, worker: Worker) -> None:
        if not self._is_stopping:
            self._slots[worker].vacate()
            self._children[worker] = child = self.createActor(StageActor)
            self._started_at[worker] = time.monotonic()
            self.send(child, Assignment(worker))

    def _on_start(self, worker: Worker) -> None:
        self._started.add(worker)
        if not self._is_up and len(self._started) == len(self._slots):
            self._is_up = True
            inheritance.current.answer(inheritance.STARTED)

    def _on_death(self, worker: Worker) -> None:
        slot = self._slots[worker]
        del self._children[worker]
        self._started.discard(worker)
        slot.vacate()
        if self._is_stopping:
            self._stop_next()
            return
        if time.monotonic() - self._started_at[worker] > _SOON:
            self._deaths[worker] = 0
        pause = _RESTART_PAUSES[min(self._deaths[worker], len(_RESTART_PAUSES) - 1)]
        # A death in users' code is counted against a message, which is set aside in the end. That is no loop.
        self._deaths[worker] = min(2, self._deaths[worker] + 1) if slot.is_in_call else self._deaths[worker] + 1
        if self._deaths[worker] >= _HOPELESS:
            inheritance.current.fail(f"The worker {worker} died {_HOPELESS} times in a row; the log above says why.")
        log.warning("The worker %s died, and is being started again.", worker)
        self.wakeupAfter(timedelta(seconds=pause or 0.001), worker)

    def _watch(self) -> None:
        now = time.monotonic()
        was_suspended = now - self._watched_at > 5 * _WATCH_SECONDS  # then everyone is late, and nobody to blame
        self._watched_at = now
        self._own.beat()
        self.wakeupAfter(timedelta(seconds=_WATCH_SECONDS))
        for worker in list(self._children):
            slot = self._slots[worker]
            if was_suspended:
                slot.extend()
            elif slot.is_overdue:
                log.error(
                    "The worker %s %s; ending it.", worker, "ran past its timeout" if slot.is_in_call else "hangs"
                )
                slot.mark_timed_out()
                with suppress(ProcessLookupError):
                    os.kill(slot.pid, signal.SIGKILL)
            elif worker not in self._started and not slot.pid and now - self._started_at[worker] > PATIENCE / 6:
                self._on_death(worker)  # Thespian says nothing of a child that died before it had an address

    def _stop_next(self) -> None:
        """The deferral actors go last, so that they take in the reports of the last calls."""
        others = [worker for worker in self._children if worker.stage != DEFERRAL]
        for worker in set(others or self._children) - self._told_to_stop:
            self._told_to_stop.add(worker)
            self.send(self._children[worker], Stop())
        if not self._children:
            self._own.vacate()
            inheritance.current.answer(inheritance.STOPPED)
            inheritance.end_cluster()
