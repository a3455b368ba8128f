"""One run. The seed decides the topology, the application's history, who steps when, and every fault."""

from contextlib import contextmanager
from random import Random

from restante.runtime.scheduling.pool import FORMATION, ROUTING, SENDING
from tests.simulation import outcome, rush, topology
from tests.simulation.accepted import Accepted
from tests.simulation.application import Application
from tests.simulation.cluster import Cluster
from tests.simulation.handlers import Handlers
from tests.simulation.history import History
from tests.simulation.operating import Operator
from tests.simulation.promises import Promises
from tests.simulation.target import PASSING_FAULT, POISON, Target

CLOCK_ERRORS = (0, 0, -3, 3, -3600, 3600, -86400, 86400)
_ROUND = 2 * topology.LONGEST_PAUSE  # seconds between two looks at `status`
_QUIET_ROUNDS = 3  # longer than a message waits before it is failed
_MOST_ROUNDS = 25  # longer than the link waits before it sends again


class World:
    new_application = Application
    new_operator = Operator

    def __init__(self, seed, config, folder):
        self.config, self.folder, self.random = config, folder, Random(seed)
        self.trace = []
        self.is_poisoned = "poison" in config
        history = History(self.random, config)
        self.old_rows = history.old_rows
        self.target = Target(config, folder, self.old_rows)
        self.accepted = Accepted(config, self.old_rows)
        self.application = self.new_application(self, history)
        self.cluster = Cluster(self)
        self.promises = self.new_oracle()
        self.handlers = Handlers(self)
        self.operator = self.new_operator(self)
        self.note("the target has {}", self.old_rows)

    def new_oracle(self):
        return Promises(self, self.old_rows)

    def declare(self):
        return topology.declare(self)

    def taps(self):
        """Patches through which the oracle hears more of the product."""
        return []

    def note(self, text, *values):
        self.trace.append((self.cluster.seconds, text, values))

    @contextmanager
    def stopped(self):
        self.operator.stop_cleaning()
        self.cluster.stop()
        yield
        self.cluster.pass_time(1)
        self.cluster.start(self.declare())

    def run(self):
        self.cluster.start(self.declare())
        self.target.set_faults(self.is_poisoned, None)
        self._rough_times()
        self.cluster.calm_down()
        self.note("the faults stop")
        if "lost_bells" in self.config:
            self.cluster.rescan()
        self._recover()
        if self.is_poisoned:
            self.is_poisoned = False
            self._recover()
        if "rush" in self.config:
            for node in self.cluster.nodes:  # a clock that was set back would meet old pauses again
                self.cluster.set_clock(node, max(CLOCK_ERRORS))
            rush.urgent_messages_overtake(self)

    def _rough_times(self):
        random, unpublished = self.random, self.application.unpublished
        events = [self._add_filter] if "late_filter" in self.config else []
        if "forgetting" in self.config:
            events = [self.operator.forget] * 2
        if "restore" in self.config:
            events = [self.operator.back_up, self.operator.restore]
        # How many bursts are still to be published when each event comes.
        marks = sorted((random.randrange(1, len(unpublished) + 1) for _ in events), reverse=True)
        publish_odds = random.choice((0.03, 0.1, 0.5))
        for mark, event in zip([*marks, 0], [*events, None]):
            while len(unpublished) > mark:
                if random.random() < publish_odds:
                    self.application.publish(min(random.choice((1, 1, 3, 20)), len(unpublished) - mark))
                else:
                    self._anything()
            for _ in range(random.randrange(80)):
                self._anything()
            if event:
                event()

    def _anything(self):
        random, cluster, config = self.random, self.cluster, self.config
        if "cleaning" in config and random.random() < 0.2:
            self.operator.clean()
        luck = random.random()
        if luck < 0.03 and "clock_steps" in config:
            cluster.set_clock(random.choice(cluster.nodes), random.choice(CLOCK_ERRORS))
        elif 0.03 <= luck < 0.03 + config.kill_odds / 8:
            self.note("every worker is killed")
            for process in cluster.processes:
                cluster.restart(process)
        elif 0.04 <= luck < 0.08 and config.tables and "errors" in config:
            self.target.set_faults(self.is_poisoned, random.choice((None, None, 0, 1, 2)))
        elif 0.08 <= luck < 0.10:
            cluster.broker.is_down = "link" in config and random.random() < 0.3
        elif 0.10 <= luck < 0.12:
            self.check_on_the_way()
        elif 0.12 <= luck < 0.15 and self.promises.is_restored:
            self.operator.lift_halts()
        elif luck > 0.92 or not cluster.take_hint():
            cluster.pass_time(random.choice((0.01, 0.01, 1)))

    def _add_filter(self):
        """What was accepted before is routed first, so that the oracle knows which messages the filter sees."""
        self.cluster.is_rough = False
        for _ in range(2):  # sending may be gathering
            self.cluster.run_only((FORMATION, SENDING, ROUTING))
            self.cluster.skip_time(0.1)
        self.cluster.is_rough = True
        self.note("the filter is added")
        with self.stopped():
            self.accepted.is_filtering = True

    def _recover(self):
        self.settle()
        self.check_at_rest()

    def settle(self):
        """The operator retries what the injected faults have failed. Returns what is left unsettled."""
        self.target.set_faults(self.is_poisoned, None)
        errors = [PASSING_FAULT, "worker died", *([] if self.is_poisoned else [POISON])]
        left = self._come_to_rest()
        while left and sum(map(self.operator.retry, errors)):
            left = self._come_to_rest()
        return left

    def check_on_the_way(self):
        outcome.nothing_is_lost(self, is_at_rest=False)

    def check_at_rest(self):
        outcome.the_target_is_right(self, outcome.all_is_settled_or_failed(self))
        outcome.nothing_is_lost(self, is_at_rest=True)
        outcome.every_change_was_formed(self)
        if "follow_ups" in self.config:
            outcome.follow_ups_came_once(self)

    def _come_to_rest(self):
        """Returns what is left unsettled."""
        left, quiet = None, 0
        self.cluster.run_for(0)
        for _ in range(_MOST_ROUNDS):
            before, left = left, self.operator.unsettled()
            is_quiet = left == before and left.keys() <= {"waiting", "failed"}
            quiet = quiet + 1 if is_quiet else 0
            if self.promises.is_restored and self.operator.lift_halts():
                quiet = 0
            elif not left or quiet == _QUIET_ROUNDS:
                break
            self.cluster.run_for(_ROUND)
        return left

    def story(self):
        return "\n".join(f"{seconds:8.3f} {text.format(*values)}" for seconds, text, values in self.trace)
