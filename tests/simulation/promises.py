"""Promises 1 to 6, as checks on a world. Promise 2 is also checked inside each handler, and by foreign keys."""

from collections import Counter

from restante import Deletion, Delivery
from restante.runtime.operations.status import StatusReader
from restante.runtime.rules.lifecycle import STATE, WAITING
from restante.runtime.rules.pool import RECEIVING
from restante.runtime.rules.readiness import priority_of, unmet
from tests.simulation.history import CLASSES, family, object_of
from tests.simulation.targets import require


class Promises:
    def __init__(self, world):
        self.world = world
        self.reader = StatusReader(world.site.app)
        self.effects = []
        self.newest = {}
        self.passed_over = {}

    def after_step(self):
        self.status = self.reader.read()
        self._nothing_is_lost()
        self._in_order_and_once()

    def _nothing_is_lost(self):
        sent = Counter(object_of(message)[0].__name__ for message in self.world.sent)
        for receiver in self.world.receivers:
            for name in CLASSES:
                counts = self.status.receivers[receiver].classes[name]
                held = counts.total() - counts["duplicate"]
                # A frame that is stored and not yet acknowledged shows on both sides.
                twice = self.status.depths[RECEIVING, name]
                require(
                    sent[name] <= held <= sent[name] + twice, 1, f"{sent[name]} {name} sent, {receiver} has {counts}"
                )
                require(min(counts.values(), default=0) >= 0, 1, f"{receiver} has {counts}")
                require(not counts["lost"] or self.world.delivery.may_lose, 1, f"{receiver} lost a {name}")

    def _in_order_and_once(self):
        may_repeat = self.world.delivery is Delivery.AT_LEAST_ONCE
        for obj, version in self.world.target.effects(len(self.effects)):
            self.effects.append((obj, version))
            if version:
                newest = self.newest.get(obj, 0)
                require(version >= newest, 3, f"{obj} went back from version {newest} to {version}")
                require(version > newest or may_repeat, 4, f"version {version} of {obj} took effect twice")
                self.newest[obj] = version
            elif self.world.target.is_rows:
                sent = any(message == Deletion(*obj) for message in self.world.sent)
                require(sent, 2, f"{obj} was erased by a cascade")

    def urgency_is_inherited(self, ledger):
        for obj, head in ledger.heads.items():
            if head[STATE] == WAITING:
                for parent in unmet(ledger, head)[:1]:
                    require(
                        priority_of(ledger, parent) >= priority_of(ledger, obj), 6, f"{parent} is slower than {obj}"
                    )

    def turn_is_fair(self, mailbox, lanes, chosen):
        missed, urgent_missed, most = self.passed_over.get(mailbox, ({}, 0, 0))
        missed = {lane: missed.get(lane, 0) + 1 for lane in lanes if lane != chosen}
        urgent_missed = urgent_missed + 1 if lanes[chosen] < max(lanes.values()) else 0
        most = max(most, len(lanes))
        require(urgent_missed <= 1, 6, f"the most urgent of {lanes} missed two turns")
        require(max(missed.values(), default=0) <= 8 * most, 6, f"a lane starves: {missed}")
        self.passed_over[mailbox] = missed, urgent_missed, most

    def trouble_is_local(self):
        """While one family is poisoned and one receiver is down."""
        world = self.world
        if not world.delivery.may_lose:
            wanted = {obj: message for obj, message in world.history.rows.items() if family(obj[1]) == 0}
            require(world.target.rows(only=0) == wanted, 5, f"the healthy family is held up: {world.stuck()}")

    def at_the_end(self):
        world = self.world
        require(world.sent == world.history.messages, 1, "not all was sent")
        notices = Counter(world.notices)
        require(set(notices.values()) <= {1}, 4, f"follow-ups came twice: {notices}")
        require(notices.keys() <= {version for _, version in self.effects}, 4, "a follow-up came with no effect")
        if world.delivery.may_lose:
            counts = self.status.counts("main")
            require(not counts["queued"] and not counts["retrying"], 5, f"main is stuck: {counts}")
            require(len(self.effects) >= counts["applied"], 1, f"{len(self.effects)} effects for {counts}")
            return
        left = {
            state: count
            for state in ("queued", "waiting", "retrying", "failed")
            if (count := self.status.counts("main")[state])
        }
        require(not left, 1, f"{left} never settled: {world.stuck()}")
        require(world.target.rows() == world.history.rows, 1, "the target differs from the source")
        if not world.target.is_rows:
            # With no receipt, a version whose repeats raise or crash may be superseded after it had an effect.
            once = world.delivery is Delivery.EFFECTIVELY_ONCE
            stuck = world.target.raised | {version for version, calls in world.target.calls.items() if calls >= 3}
            excused = stuck if world.may_skip and not (world.target.is_transactional and once) else set()
            require(
                notices.keys() | excused | {0} >= {version for _, version in self.effects}, 4, "a follow-up is missing"
            )
        if not world.may_skip:
            sent = [(object_of(message), getattr(message, "version", 0)) for message in world.sent]
            same = set if world.delivery is Delivery.AT_LEAST_ONCE else Counter
            require(same(self.effects) == same(sent), 4, "the effects are not those of the messages")
