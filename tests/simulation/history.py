"""What a source does in one run: random changes that keep its own references valid."""

from dataclasses import dataclass

from restante import Deletion


@dataclass
class Customer:
    id: int
    version: int
    parent: int | None  # another customer


@dataclass
class Order:
    id: int
    version: int
    parent: int | None


@dataclass
class Line:
    id: int
    version: int
    parent: int | None


@dataclass
class Notice:
    """The follow-up of a version."""

    version: int


PARENT = {Customer: Customer, Order: Customer, Line: Order}
CLASSES = {cls.__name__: cls for cls in PARENT}


def family(key):
    """References stay inside a family, so trouble in one must leave the other alone."""
    return key % 2


class History:
    def __init__(self, random, length, *, deletes):
        self.random = random
        self.messages = []
        self.rows = {}  # by class and key: the message that stands
        while len(self.messages) < length:
            cls, key = random.choice(list(PARENT)), random.randrange(random.choice((4, 12)))
            if deletes and (cls, key) in self.rows and random.random() < 0.35:
                self._delete(cls, key)
            else:
                self._put(cls, key)
        if not deletes and random.random() < 0.7:
            self._send_children_early()

    def _put(self, cls, key):
        parents = [
            other
            for kind, other in self.rows
            if kind is PARENT[cls] and family(other) == family(key) and (cls is not Customer or other <= key)
        ]
        parent = self.random.choice(parents) if parents and self.random.random() < 0.85 else None
        self.rows[cls, key] = message = cls(key, len(self.messages) + 1, parent)
        self.messages.append(message)

    def _delete(self, cls, key):
        for (kind, child), message in list(self.rows.items()):
            if PARENT[kind] is cls and message.parent == key and (kind, child) in self.rows.keys() - {(cls, key)}:
                self._delete(kind, child)
        del self.rows[cls, key]
        self.messages.append(Deletion(cls, key))

    def _send_children_early(self):
        """Shuffles, keeping the order of each object's versions."""
        queues = {}
        for message in self.messages:
            queues.setdefault((type(message), message.id), []).append(message)
        turns = [(type(message), message.id) for message in self.messages]
        self.random.shuffle(turns)
        self.messages = [queues[turn].pop(0) for turn in turns]


def object_of(message):
    return (message.cls, message.key) if isinstance(message, Deletion) else (type(message), message.id)
