"""The actor around every stage: it runs a step, which commits, and only then rings those who have new work.

A bell is a pipe that Thespian watches. It wakes an actor in a third of the time of a message, any process can ring it,
and rings merge, so that nothing queues up before a slow worker.
"""

import faulthandler
import gc
import math
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from typing import Any

from restante.actors import descendants, fork_state, signals
from restante.actors.hardening import reclaim_process, thespian
from restante.actors.notes import Start, Started, Stop
from restante.actors.wiring import build_stage, context_of
from restante.runtime import telemetry
from restante.runtime.faults.logs import log
from restante.runtime.operations import gauges
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.pool import DEFERRAL, SENDING, Worker
from restante.runtime.stages.base import STORE_PAUSE, Stage, StepResult
from restante.topology.errors import StoreError

RESCAN_SECONDS = 5.0  # finds work whose bell was not rung, as when a publisher dies just after its commit
_SPELL_SECONDS = 0.002  # of steps, before Thespian has its turn
_TRANSPORT_TURNS = 4  # it moves one part of one packet in each turn of its loop


class StageActor(thespian.Actor):  # type: ignore[misc]
    def __init__(self) -> None:
        reclaim_process()
        signals.restore_defaults_in_children()
        faulthandler.enable()
        threading.Thread(target=_follow_launcher, daemon=True).start()
        self._stage: Stage | None = None
        self._timers: set[float] = set()
        self._rescan_at = 0.0
        self._turns_to_yield = 0
        self._untold: list[Worker] = []

    def receiveMessage(self, message: Any, sender: Any) -> Any:
        try:
            return self._receive(message, sender)
        except BaseException:
            # Thespian would run the step again on whatever state it left. A new process starts from the store.
            log.error("%s ended on an error:\n%s", fork_state.current.worker, traceback.format_exc().rstrip())
            _exit(1)

    def _receive(self, message: Any, sender: Any) -> Any:
        if isinstance(message, Start) and self._stage is None:
            self._begin(fork_state.current.worker, sender)
        if (stage := self._stage) is None:
            return None
        if isinstance(message, Stop | thespian.ActorExitRequest):
            with suppress(StoreError):
                stage.finish()
            stage.close()
            if stage.context.recorder:
                stage.context.recorder.flush()
            _exit(0)
        if isinstance(message, thespian.WakeupMessage):
            self._timers.discard(message.payload)
        if self._turns_to_yield:
            self._turns_to_yield -= 1
        else:
            self._work(stage)
        return thespian.ThespianWatch([self._bell, *stage.watched()])

    def _begin(self, worker: Worker, supervisor: Any) -> None:
        # Frames and ledgers make many tuples and no cycles. Users' code may, and a deferral actor runs none.
        gc.set_threshold(600_000 if worker.stage == DEFERRAL else 50_000, 20, 100)
        context = context_of(fork_state.current.app)
        context.folder.wait_for_lock(worker)
        descendants.adopt(context.folder.worker_lock(worker))
        heartbeat = Heartbeat(context.folder.heartbeat(worker))
        heartbeat.occupy()
        context.recorder = telemetry.recorder_for(context.app, worker)
        if context.recorder and worker == Worker(SENDING, "", 0):  # every node has one
            gauges.observe(context.recorder.meter, context.app)
        self._bell = context.folder.open_bell(worker)
        self._stage = build_stage(context, worker, heartbeat)
        self.send(supervisor, Started(worker, os.getpid()))
        # Its last process may have died just after a commit, which others see only once a step has opened the stores.
        self._untold = context.layout.followers(worker)
        context.folder.ring(worker)
        self._turns_to_yield = _TRANSPORT_TURNS

    def _work(self, stage: Stage) -> None:
        with suppress(BlockingIOError):
            os.read(self._bell, 65536)
        until = time.monotonic() + _SPELL_SECONDS
        while (result := self._step(stage)).again:
            if time.monotonic() > until:
                with suppress(BlockingIOError):  # the bell brings us back
                    os.write(self._bell, b"!")
                self._turns_to_yield = _TRANSPORT_TURNS
                return
        # The rescan bounds what a step of the wall clock can do to this timer.
        self._wake_by(min(self._rescan_at, time.monotonic() + (result.wake_at or math.inf) - stage.context.clock()))

    def _step(self, stage: Stage) -> StepResult:
        stage.heartbeat.beat()
        try:
            if (now := time.monotonic()) >= self._rescan_at:
                self._rescan_at = now + RESCAN_SECONDS
                for file in stage.context.files.values():
                    file.clear_dead_readers()
            result = stage.step()
        except StoreError as error:
            stage.complain(str(error))
            result = StepResult(wake_at=stage.context.clock() + STORE_PAUSE)
        stage.heartbeat.beat()
        for worker in (*result.tell, *self._untold):
            stage.context.folder.ring(worker)
        self._untold = []
        return result

    def _wake_by(self, when: float) -> None:
        # Thespian's timers cannot be cancelled, so one is added only if it is earlier than all the others.
        if not self._timers or when < min(self._timers) - 0.001:
            self._timers.add(when)
            self.wakeupAfter(timedelta(seconds=max(0.001, when - time.monotonic())), when)


def _follow_launcher() -> None:
    """In a thread, so that it works even while a handler hangs."""
    fork_state.wait_readable(fork_state.current.lifeline)
    fork_state.end_cluster()


def _exit(code: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
