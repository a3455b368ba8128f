"""Pools of workers, and the credit that keeps hints from piling up between them."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from zlib import crc32

from restante.runtime.packing import pack

FORMATION, SENDING, ROUTING, RECEIVING = "formation", "sending", "routing", "receiving"
DEFERRAL, PROCESSING, LINK = "deferral", "processing", "link"


class Worker(NamedTuple):
    stage: str
    owner: str  # the source or receiver that the pool belongs to, if any
    number: int

    def __str__(self) -> str:
        return "/".join(filter(None, [self.stage, self.owner, str(self.number)]))


SUPERVISOR = Worker("supervisor", "", 0)


class Pool(NamedTuple):
    stage: str
    owner: str
    size: int

    @property
    def workers(self) -> list[Worker]:
        return [Worker(self.stage, self.owner, number) for number in range(self.size)]

    def worker_for(self, lane: Any) -> Worker:
        """Each lane has one worker, which keeps it in order. Lanes that are numbers are dealt in turn."""
        spread = 0 if self.size == 1 else lane if isinstance(lane, int) else crc32(pack(lane))
        return Worker(self.stage, self.owner, spread % self.size)


class Credit:
    """A hint says "look in the store", and costs one credit, which the other side returns after looking.

    With no credit left, hints to that worker merge into one that is sent when credit returns. So a slow worker has at
    most WINDOW hints from each sender in Thespian's queues, however much work waits for it.
    """

    WINDOW = 16
    RETURNED_IN = 8

    def __init__(self) -> None:
        self._spent: dict[Worker, int] = {}
        self._owed: dict[Worker, int] = {}
        self._held: set[Worker] = set()

    def spend(self, targets: Iterable[Worker]) -> list[Worker]:
        """The workers, among these and those held back earlier, that may be sent a hint now."""
        self._held.update(targets)
        allowed = [target for target in self._held if self._spent.get(target, 0) < self.WINDOW]
        for target in allowed:
            self._held.remove(target)
            self._spent[target] = self._spent.get(target, 0) + 1
        return allowed

    def earn(self, sender: Worker) -> bool:
        """Notes a hint that came. True when it is time to return credit."""
        self._owed[sender] = (self._owed.get(sender, 0) + 1) % self.RETURNED_IN
        return not self._owed[sender]

    def refill(self, target: Worker) -> None:
        # In full, so that a lost hint or return does not narrow the window for good.
        self._spent.pop(target, None)
