"""The priority mailbox of every actor.

Work lives in the store, in lanes that are first in, first out: one for each class. The mailbox decides which lane has
the next turn. The highest rank wins, and equals take turns. Every eighth turn goes to the lane that has waited longest
instead. So the most urgent lane waits for at most one turn, and with n busy lanes none waits for more than 8n.
"""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

FAIR_TURN = 8
Rank = tuple[int, int]  # the priority, then a tie-break that puts parents first
L = TypeVar("L", bound=Hashable)


class Mailbox(Generic[L]):
    def __init__(self) -> None:
        self._turn = 0
        self._was_fair = self._is_fair_owed = False
        self._served: dict[L, int] = {}

    def choose(self, lanes: Mapping[L, Rank]) -> L:
        """The lane whose turn it is, among those that have work."""
        self._turn += 1
        served = self._served
        self._was_fair, self._is_fair_owed = self._is_fair_owed or not self._turn % FAIR_TURN, False
        if not self._was_fair:
            lane = max(lanes, key=lambda lane: (lanes[lane], -served.get(lane, 0)))
        else:
            lane = min(lanes, key=lambda lane: served.get(lane, 0))
        served[lane] = self._turn
        return lane

    def pass_on(self) -> None:
        """The last turn took no worker. If it was the longest waiter's, the next is too."""
        self._is_fair_owed = self._was_fair
