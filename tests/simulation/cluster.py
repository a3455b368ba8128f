"""Stands in for the processes: who steps when, who is killed, and what the clocks say.

The rings of bells are hints, which are reordered, repeated and dropped. Before and after each durable step, and inside
each handler, the worker may be killed, or other workers and the application may run.
"""

import threading
from contextlib import contextmanager
from typing import NamedTuple

from restante.actors.driven import DrivenExchange
from restante.runtime.scheduling.pool import LINK, PROCESSING, Worker
from tests.simulation.bus import Broker, Connection
from tests.simulation.interrupts import Killed, require
from tests.simulation.topology import FAR, MAIN, NEAR

_MOST_STEPS = 8_000
_MOST_NESTED = 3
_START = 1_800_000_000.0
_TICK = 0.001


class Process(NamedTuple):
    node: str
    worker: Worker

    def __repr__(self):
        return f"{self.worker} on {self.node}"

    @property
    def applies(self):
        return (self.worker.stage, self.worker.owner) == (PROCESSING, MAIN)


class Cluster:
    def __init__(self, world):
        self._world = world
        self._config = world.config
        self._random = world.random
        self.nodes = (NEAR, FAR) if "link" in world.config else (NEAR,)
        self.exchanges = {}
        self.broker = Broker(world.random, lambda node: self.ring(node, Worker(LINK, "", 0)))
        self.is_rough = True
        self.steps = 0
        self.clock_moved = lambda: None
        self.seconds = 0.0  # that have really passed; timers go by these, and stages by their node's clock
        self._clock_errors = dict.fromkeys(self.nodes, 0.0)
        self._timers = {}
        self._rung = set()
        self._hints = []
        self._stepping = []
        self._commit_hooks = {}
        self._open_writes = 0

    def start(self, app):
        for node in self.nodes:
            self.exchanges[node] = self._exchange(app, node)
        self._set_clocks()
        self.processes = [Process(node, worker) for node in self.nodes for worker in self.exchanges[node].heartbeats]
        self._timers, self._rung, self._hints = {}, set(), list(self.processes)

    def _exchange(self, app, node):
        folder = self._world.folder / node
        if "link" not in self._config:
            return DrivenExchange(app, folder, now=self.clock(node))
        return DrivenExchange(
            app.at(node), folder, now=self.clock(node), open_bus=lambda _: Connection(self.broker, node)
        )

    def stop(self):
        """As abruptly as a kill between two steps."""
        while self.exchanges:
            self.exchanges.popitem()[1].close()

    def publisher(self, source):
        return self.exchanges[NEAR].publishers[source]

    @property
    def receiving_context(self):
        return self.exchanges[self.nodes[-1]].context

    def calm_down(self):
        self.is_rough = self.broker.is_rough = self.broker.is_down = False

    def set_clock(self, node, error):
        self._world.note("the clock of {} is now {:+} s off", node, error)
        self._clock_errors[node] = error
        self._set_clocks()

    def clock(self, node):
        return _START + self.seconds + self._clock_errors[node]

    def _set_clocks(self):
        for node, exchange in self.exchanges.items():
            exchange.now = self.clock(node)
        self.clock_moved()

    def pass_time(self, most):
        """Stops at the next timer."""
        self.skip_time(max(_TICK, min([most, *(due - self.seconds for due in self._timers.values())])))

    def skip_time(self, seconds):
        self.seconds += seconds
        self._set_clocks()
        self._hints += [process for process, due in self._timers.items() if due <= self.seconds]
        self._timers = {process: due for process, due in self._timers.items() if due > self.seconds}

    def ring(self, node, worker):
        self._rung.add(Process(node, worker))

    def take_hint(self):
        """Steps a worker that has a reason to. False if there is none."""
        random, loss_odds = self._random, 0.2 * (self.is_rough and "lost_bells" in self._config)
        self._hints += [each for each in sorted(self._rung) if random.random() >= loss_odds]
        self._rung = set()
        if not self._hints:
            return False
        process = self._hints.pop(random.randrange(len(self._hints)))
        if not self.is_rough or random.random() < 0.8:
            self._hints = [other for other in self._hints if other != process]
        self.step(process)
        return True

    def rescan(self):
        """What real workers do now and then, to make up for a lost ring."""
        self._hints += self.processes

    def run_for(self, seconds):
        end = self.seconds + seconds
        while self.take_hint() or self.seconds < end:
            if not self._hints and not self._rung:
                self.pass_time(end - self.seconds)

    def run_only(self, stages):
        """Steps the workers of some stages in turn, until none has anything to do at this time."""
        while any([self.step(process) for process in self.processes if process.worker.stage in stages]):  # noqa: C419
            pass

    def step(self, process):
        """Returns whether there may be more to do."""
        self.steps += 1
        require(self.steps < _MOST_STEPS, 5, "the exchange never comes to rest")
        exchange, turn = self.exchanges[process.node], None
        self._stepping.append(process)
        try:
            turn = exchange.step(process.worker)
        except Killed:
            self._world.note("{} is killed", process)
        self._stepping.pop()
        self._commit_hooks.pop(process, None)
        if process.applies:
            self._world.promises.look()
        if turn is None:
            self.restart(process)
            return True
        self._timers.pop(process, None)
        if turn.wake_at:
            self._timers[process] = self.seconds + turn.wake_at - exchange.now + _TICK
        self._hints += [process] * turn.again
        self._rung.update(Process(process.node, worker) for worker in turn.to_wake)
        return turn.again or bool(turn.to_wake)

    def restart(self, process):
        """As in a real cluster, the new worker and its followers all look in the store."""
        node, worker = process
        with self.undisturbed():
            self.exchanges[node].restart(worker)
        self._hints += [
            Process(node, each) for each in (worker, *self.exchanges[node].context.layout.followers(worker))
        ]

    @contextmanager
    def undisturbed(self):
        stepping, self._stepping = self._stepping, []
        yield
        self._stepping = stepping

    def instant(self):
        """A point inside a step at which anything may happen."""
        if not self._may_be_disturbed():
            return
        luck = self._random.random()
        if luck < self._config.kill_odds:
            raise Killed
        if self._open_writes:
            return
        if luck > 0.985:
            self._world.application.publish(1)
        elif luck > 0.88:
            self.step_another(self.processes)

    def dawdle(self):
        """A point inside a call at which its worker may find it slow, while the receiver goes on."""
        if "slow_calls" in self._config and self._may_be_disturbed() and self._random.random() < 0.4:
            node, worker = process = self._stepping[-1]
            self._world.note("the call at {} is slow", process)
            with self.undisturbed():
                for _ in range(2):  # the first look only notes the call
                    self.exchanges[node].stages[worker].look()
            for _ in range(self._random.randrange(8)):
                self.step_another([each for each in self.processes if each.worker.owner == MAIN])

    def _may_be_disturbed(self):
        return self._stepping and self.is_rough and threading.current_thread() is threading.main_thread()

    def step_another(self, candidates):
        is_target_locked = "database" in self._config and any(each.applies for each in self._stepping)
        idle = [each for each in candidates if each not in self._stepping and not (is_target_locked and each.applies)]
        if idle and len(self._stepping) < _MOST_NESTED:
            self.step(self._random.choice(idle))

    @contextmanager
    def interrupted(self, transaction):
        """Wraps a store's write transaction."""
        self.instant()
        self._open_writes += 1
        try:
            with transaction as txn:
                yield txn
                self.instant()
        finally:
            self._open_writes -= 1
        if self._stepping and (hook := self._commit_hooks.pop(self._stepping[-1], None)):
            hook.function(hook.items)
        self.instant()

    def at_next_commit(self, function, item):
        """Gathers items for a function that is called if the worker that is stepping lives to commit."""
        if not self._stepping:  # nothing kills a publisher
            function([item])
            return
        self._commit_hooks.setdefault(self._stepping[-1], _Hook(function, [])).items.append(item)


class _Hook(NamedTuple):
    function: object
    items: list
