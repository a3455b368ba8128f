"""A broker in memory that loses, repeats and reorders packets, and goes down."""

from collections import defaultdict

_MISHAP_ODDS = 0.15


class Broker:
    def __init__(self, random, wake):
        self._random = random
        self._wake = wake
        self.largest = random.choice((300, 2**20))
        self.queues = defaultdict(list)
        self.is_rough = True
        self.is_down = False

    def _is_unlucky(self):
        return self.is_rough and self._random.random() < _MISHAP_ODDS

    def carry(self, sender, node, packet):
        queue = self.queues[node]
        for _ in range(1 - self._is_unlucky() + self._is_unlucky()):
            queue.insert(self._random.randint(0, len(queue)) if self._is_unlucky() else len(queue), (sender, packet))
        self._wake(node)


class Connection:
    """One node's `Bus`. What it has taken and not acknowledged comes again to its successor."""

    def __init__(self, broker, node):
        self._broker = broker
        self._node = node
        self._taken = []
        self.largest = broker.largest

    @property
    def problem(self):
        return "The broker is down." if self._broker.is_down else ""

    def send(self, node, packet, *, is_kept):
        if not self._broker.is_down:
            self._broker.carry(self._node, node, packet)

    def take(self):
        if self._broker.is_down:
            return []
        queue = self._broker.queues[self._node]
        packets, queue[:8] = queue[:8], []
        self._taken += packets
        return packets

    def acknowledge(self):
        self._taken = []

    def is_empty(self):
        return not self._broker.queues[self._node]

    def reset(self):
        self._broker.queues[self._node].clear()

    def watched(self):
        return []

    def close(self):
        self._broker.queues[self._node][:0] = self._taken
