"""The actor that runs one worker. It runs a step of the stage, which commits, and only then wakes those with new work.

A worker is woken through its bell: a named pipe that Thespian watches. To ring it is to write a byte. That takes a
third of the time of a Thespian message, any process can do it, and many rings count as one, so that nothing queues up
in front of a slow worker.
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
from restante.actors.control_messages import Start, Started, Stop
from restante.actors.hardening import Actor, reclaim_process, thespian
from restante.actors.wiring import build_stage, context_of
from restante.runtime import telemetry
from restante.runtime.faults.logs import log
from restante.runtime.operations import gauges
from restante.runtime.processes.heartbeat import Heartbeat
from restante.runtime.scheduling.pool import DEFERRAL, SENDING, Worker
from restante.runtime.stages.base import STORE_PAUSE, Stage, StepResult
from restante.topology.errors import StoreError

RESCAN_SECONDS = 5.0  # finds work whose bell was not rung, as when a publisher dies just after its commit
_TIME_SLICE_SECONDS = 0.002  # of steps, after which Thespian's loop gets to run
_TRANSPORT_PASSES = 4  # left to Thespian's loop, which moves only one part of one packet in each pass


class StageActor(Actor):
    def __init__(self) -> None:
        reclaim_process()
        signals.restore_defaults_in_children()
        faulthandler.enable()
        threading.Thread(target=_follow_launcher, daemon=True).start()
        self._stage: Stage | None = None
        self._timers: set[float] = set()
        self._rescan_at = 0.0
        self._passes_to_yield = 0
        self._to_ring: list[Worker] = []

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
        if self._passes_to_yield:
            self._passes_to_yield -= 1
        else:
            self._work(stage)
        return thespian.ThespianWatch([self._bell, *stage.watched()])

    def _begin(self, worker: Worker, supervisor: Any) -> None:
        # Frames and ledgers make many objects but no reference cycles, so collecting often would waste time. Users'
        # code may make cycles, so only a deferral worker, which runs none, gets the highest threshold.
        gc.set_threshold(600_000 if worker.stage == DEFERRAL else 50_000, 20, 100)
        context = context_of(fork_state.current.app)
        context.folder.wait_for_lock(worker)
        descendants.adopt(context.folder.worker_lock(worker))
        heartbeat = Heartbeat(context.folder.heartbeat(worker))
        heartbeat.claim()
        context.recorder = telemetry.recorder_for(context.app, worker)
        if context.recorder and worker == Worker(SENDING, "", 0):  # one worker reports the node's gauges
            gauges.observe(context.recorder.meter, context.app)
        self._bell = context.folder.open_bell(worker)
        self._stage = build_stage(context, worker, heartbeat)
        self.send(supervisor, Started(worker, os.getpid()))
        # The last process may have died between a commit and its rings. Others see that commit only once this
        # process has opened the stores, so they are rung after its first step.
        self._to_ring = context.layout.followers(worker)
        context.folder.ring(worker)
        self._passes_to_yield = _TRANSPORT_PASSES

    def _work(self, stage: Stage) -> None:
        """Runs steps until the stage is idle or the time slice is used up."""
        with suppress(BlockingIOError):
            os.read(self._bell, 65536)
        until = time.monotonic() + _TIME_SLICE_SECONDS
        while (result := self._step(stage)).again:
            if time.monotonic() > until:
                with suppress(BlockingIOError):  # rings its own bell, to be called again
                    os.write(self._bell, b"!")
                self._passes_to_yield = _TRANSPORT_PASSES
                return
        # `wake_at` is on the wall clock, which may jump. The next rescan bounds how late that can make the timer.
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
            stage.show_problem(str(error))
            result = StepResult(wake_at=stage.context.clock() + STORE_PAUSE)
        stage.heartbeat.beat()
        for worker in (*result.to_wake, *self._to_ring):
            stage.context.folder.ring(worker)
        self._to_ring = []
        return result

    def _wake_by(self, when: float) -> None:
        # Thespian's timers cannot be cancelled, so one is added only if it is earlier than all the others.
        if not self._timers or when < min(self._timers) - 0.001:
            self._timers.add(when)
            self.wakeupAfter(timedelta(seconds=max(0.001, when - time.monotonic())), when)


def _follow_launcher() -> None:
    """Ends the cluster when the lifeline ends. It runs in a thread, so that it works even while a handler hangs."""
    fork_state.wait_readable(fork_state.current.lifeline)
    fork_state.end_cluster()


def _exit(code: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
