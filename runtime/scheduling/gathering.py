"""Under a quick stream of single messages, sending lets a class rest after each turn, so that they leave together.

Chasing every message through five stages would leave its publisher no time at the store. What is quick depends on the
disk: a stream is messages that come as fast as a publisher can commit them.
"""

from collections import deque
from collections.abc import Hashable, Iterable

_SEEN = 8  # frames, and turns
_COMMITS_A_FRAME = 3  # about what a publisher waits for when the stages chase it
_SHORTEST_REST, _LONGEST_REST = 0.02, 0.1


class Gathering:
    def __init__(self) -> None:
        self._accepted: deque[float] = deque([0.0] * _SEEN, _SEEN)
        self._commits: deque[float] = deque([0.0] * _SEEN, _SEEN)
        self._rests: dict[Hashable, float] = {}

    def note_turn(self, lane: Hashable, accepted: Iterable[float], began: float, now: float) -> None:
        """`accepted` has a time for each frame that was sent, by a commit that lasted from `began`."""
        self._accepted.extend(accepted)
        self._commits.append(now - began)
        rest = min(max(_SHORTEST_REST, _SEEN * _COMMITS_A_FRAME * min(self._commits) / 2), _LONGEST_REST)
        if max(self._accepted) - min(self._accepted) < 2 * rest:
            self._rests[lane] = now + rest

    def rests_until(self, lane: Hashable, now: float) -> float | None:
        until = self._rests.get(lane, 0.0)
        return until if now < until <= now + _LONGEST_REST else None  # the clock may have been set back
