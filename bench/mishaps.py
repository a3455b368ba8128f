"""What the chaos run does to a cluster. Each mishap returns when the cluster has all its processes again."""

import random
import signal
import time
from contextlib import suppress

import psutil

from bench.load import busy_loops
from restante import Topology
from tests.births import ROLES, Births
from tests.servers import wait_until
from tests.support import Run, is_gone, worker_pids

PATIENCE = 180.0
SUPERVISING = 5  # the root process, the cleanup process, the supervisor, and Thespian's admin and logger


class Mishaps:
    def __init__(
        self, cluster: Run, app: Topology, births: Births, luck: random.Random, loops: int, longest: float
    ) -> None:
        self._cluster = cluster
        self._app = app
        self._births = births
        self._luck = luck
        self._loops = loops
        self._longest = longest
        self.killed_at = 0.0  # the time of the latest kill

    def kill_worker(self) -> None:
        self._wait_for_successors([self._kill(self._any_worker())])

    def kill_supervising_process(self) -> None:
        self._wait_for_successors(self._bring_down())

    def kill_launcher(self) -> None:
        self.killed_at = time.monotonic()
        self._cluster.restart()

    def kill_worker_at_birth(self) -> None:
        self._kill_at_birth("worker")

    def kill_supervising_process_at_birth(self) -> None:
        self._kill_at_birth(self._luck.choice(ROLES[:-1]))

    def kill_during_start(self) -> None:
        workers, admins = self._workers(), self._births.born()["admin"]
        self._bring_down()
        wait_until(lambda: self._births.born()["admin"] > admins, PATIENCE, every=0.001)
        time.sleep(self._luck.random() * 0.05)
        self._wait_for_successors([*workers, self._kill(self._luck.choice(self._cluster.descendants()))])

    def kill_during_stop(self) -> None:
        """Its cost ends with the stop."""
        victim = self._luck.choice(self._cluster.descendants())
        self._cluster.process.terminate()
        time.sleep(self._luck.random() * 0.02)
        self._kill(victim)
        if code := self._cluster.process.wait(PATIENCE):
            raise AssertionError(f"The stop ended with exit code {code}:\n{self._cluster.output[-2000:]}")
        stopped_at = time.monotonic()
        self._cluster.restart()
        self.killed_at += time.monotonic() - stopped_at

    def starve(self) -> None:
        with busy_loops(self._loops):
            time.sleep(self._duration() / 2)
            self._luck.choice([self.kill_worker, self.kill_worker, self.kill_supervising_process])()

    def suspend(self) -> None:
        """One process, a few or all, while a worker may die."""
        everyone = [psutil.Process(self._cluster.process.pid), *self._cluster.descendants()]
        chosen = self._luck.sample(everyone, self._luck.choice([1, 1, 3, len(everyone)]))
        victim = self._any_worker()
        _signal(chosen, signal.SIGSTOP)
        try:
            dead = [self._kill(victim)] if self._luck.random() < 0.5 else []
            time.sleep(self._duration())
        finally:
            _signal(chosen, signal.SIGCONT)
        self._wait_for_successors(dead)

    def start_slowly(self) -> None:
        role = self._luck.choice([*ROLES, "worker", "worker"])
        self._births.delay_next(role, self._duration())
        self._cause_birth(role)

    def _kill_at_birth(self, role: str) -> None:
        self._births.kill_next(role)
        self._cause_birth(role)
        self.killed_at = self._births.kill_times()[-1]

    def _cause_birth(self, role: str) -> None:
        self.kill_worker() if role == "worker" else self.kill_supervising_process()
        if self._births.is_pending(role):
            raise AssertionError(f"No {role} was born.")

    def _duration(self) -> float:
        return self._longest * self._luck.choice([1, self._luck.random(), self._luck.random() ** 3])

    def _workers(self) -> list[psutil.Process]:
        """Empty unless each has a live process."""
        with suppress(psutil.NoSuchProcess):
            if all(pids := worker_pids(self._app).values()):
                workers = list(map(psutil.Process, pids))
                return [] if any(map(is_gone, workers)) else workers
        return []

    def _any_worker(self) -> psutil.Process:
        workers = wait_until(self._workers, PATIENCE)
        return self._luck.choice(workers + workers[-3:] * 2)  # the receiver's own more often

    def _bring_down(self) -> list[psutil.Process]:
        """Kills a supervising process. Returns the workers, which will all be replaced."""
        workers = wait_until(self._workers, PATIENCE)
        self._kill(self._luck.choice([each for each in self._cluster.descendants() if each not in workers]))
        return workers

    def _kill(self, process: psutil.Process) -> psutil.Process:
        self.killed_at = time.monotonic()
        _signal([process], signal.SIGKILL)
        return process

    def _wait_for_successors(self, doomed: list[psutil.Process]) -> None:
        def is_whole() -> bool:
            if self._cluster.process.poll() is not None:
                raise AssertionError(f"The cluster gave up:\n{self._cluster.output[-2000:]}")
            if not all(map(is_gone, doomed)) or not (workers := self._workers()):
                return False
            # Workers run on for a moment after a process above them has died.
            return sum(not is_gone(each) for each in self._cluster.descendants()) == len(workers) + SUPERVISING

        wait_until(is_whole, PATIENCE)


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
