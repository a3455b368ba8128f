"""The actor around every stage: it runs a step, which commits, and only then sends the step's hints."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from typing import Any

from restante.actors import inheritance
from restante.actors.hardening import reclaim_process, thespian
from restante.actors.notes import Assignment, Directory, Hint, Refill, Started, Stop
from restante.actors.wiring import build_stage, site_of
from restante.runtime import telemetry
from restante.runtime.logs import log
from restante.runtime.rules.pool import DEFERRAL, Credit, Worker
from restante.runtime.slot import Slot
from restante.runtime.stages.base import STORE_PAUSE, Stage, Turn
from restante.topology.errors import StoreError

RESCAN_SECONDS = 5.0  # finds work whose hint was lost, as when a publisher dies between its commit and its bell
_LONG_STEP = 0.002
_TRANSPORT_TURNS = 4  # Thespian moves one part of one packet in each turn of its loop


class StageActor(thespian.Actor):  # type: ignore[misc]
    def __init__(self) -> None:
        reclaim_process()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a worker's only children are those of users' code
        faulthandler.enable()
        threading.Thread(target=_follow_launcher, daemon=True).start()
        self._stage: Stage | None = None
        self._addresses: dict[Worker, Any] = {}
        self._credit = Credit()
        self._timers: set[float] = set()
        self._rescan_at = 0.0
        self._has_work = True
        self._turns_to_yield = 0
        self._always_ready, unused = os.pipe()
        os.close(unused)

    def receiveMessage(self, message: Any, sender: Any) -> Any:
        try:
            return self._receive(message, sender)
        except BaseException:
            # Thespian would run the step again on whatever state it left. A new process starts from the store.
            log.error("%s ended on an error:\n%s", self._stage and self._stage.worker, traceback.format_exc().rstrip())
            _exit(1)

    def _receive(self, message: Any, sender: Any) -> Any:
        if isinstance(message, Assignment):
            self._begin(message.worker, sender)
        if (stage := self._stage) is None:
            return None
        if isinstance(message, Stop | thespian.ActorExitRequest):
            with suppress(StoreError):
                stage.finish()
            stage.close()
            if stage.site.recorder:
                stage.site.recorder.flush()
            _exit(0)
        self._note(stage, message, sender)
        if self._turns_to_yield:
            self._turns_to_yield -= 1
        elif self._has_work:
            self._step(stage)
        # Going back to Thespian between steps lets hints in and out. The pipe that is always ready brings us back.
        return thespian.ThespianWatch([self._bell, *stage.watched(), *[self._always_ready] * self._has_work])

    def _begin(self, worker: Worker, supervisor: Any) -> None:
        # Frames and ledgers make many tuples and no cycles. Users' code may, and a deferral actor runs none.
        gc.set_threshold(600_000 if worker.stage == DEFERRAL else 50_000, 20, 100)
        site = site_of(inheritance.current.app)
        slot = Slot(site.folder.slot(worker))
        slot.occupy()
        site.recorder = telemetry.recorder_for(site.app, worker)
        self._bell = site.folder.open_bell(worker)
        self._stage = build_stage(site, worker, slot)
        self.send(supervisor, Started(worker))

    def _note(self, stage: Stage, message: Any, sender: Any) -> None:
        if isinstance(message, thespian.WatchMessage):
            if self._bell in message.ready:
                with suppress(BlockingIOError):
                    os.read(self._bell, 65536)
            self._has_work |= message.ready != [self._always_ready]
        elif isinstance(message, Hint):
            self._has_work = True
            if self._credit.earn(message.sender):
                self.send(sender, Refill(stage.worker))
        elif isinstance(message, Refill):
            self._credit.refill(message.sender)
            self._hint(stage, ())
        elif isinstance(message, Directory):
            # Hints to and from a worker's last process may have died with it.
            self._addresses.update(message.addresses)
            for worker in message.addresses:
                self._credit.refill(worker)
            self._hint(stage, message.addresses)
            self._has_work = True
        elif isinstance(message, thespian.WakeupMessage):
            self._timers.discard(message.payload)
            self._has_work = True

    def _step(self, stage: Stage) -> None:
        began = time.monotonic()
        stage.slot.beat()
        try:
            if began >= self._rescan_at:
                self._rescan(stage, began)
            turn = stage.step()
        except StoreError as error:
            stage.complain(str(error))
            turn = Turn(wake_at=time.time() + STORE_PAUSE)
        stage.slot.beat()
        self._hint(stage, turn.tell)
        now = time.monotonic()
        self._has_work = turn.again
        self._turns_to_yield = _TRANSPORT_TURNS if turn.again and now - began > _LONG_STEP else 0
        for worker in turn.tell if self._turns_to_yield else ():
            # Thespian sends a hint only when the last one is acknowledged, which may be after our next long step.
            stage.site.folder.ring(worker)
        if not turn.again:
            self._wake_by(min(self._rescan_at, now + turn.wake_at - time.time() if turn.wake_at else self._rescan_at))

    def _rescan(self, stage: Stage, now: float) -> None:
        self._rescan_at = now + RESCAN_SECONDS
        for worker in self._addresses:
            self._credit.refill(worker)
        for file in stage.site.files.values():
            file.clear_dead_readers()

    def _wake_by(self, when: float) -> None:
        # Thespian's timers cannot be cancelled, so one is added only if it is earlier than all the others.
        if not self._timers or when < min(self._timers) - 0.001:
            self._timers.add(when)
            self.wakeupAfter(timedelta(seconds=max(0.001, when - time.monotonic())), when)

    def _hint(self, stage: Stage, workers: Any) -> None:
        for worker in self._credit.spend(each for each in workers if each in self._addresses):
            self.send(self._addresses[worker], Hint(stage.worker))


def _follow_launcher() -> None:
    """In a thread, so that it works even while a handler hangs."""
    os.read(inheritance.current.lifeline, 1)
    inheritance.end_cluster()


def _exit(code: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
