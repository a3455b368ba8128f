"""Decides when sending lingers, so that messages which are published one at a time leave in batches.

If each such message went through all the stages alone, their commits would leave the publisher little time at the
store. So when frames come about as fast as the disk can commit them, their lane rests briefly after each step. Slower
traffic is never delayed.
"""

from collections import deque
from collections.abc import Hashable, Iterable

_SAMPLES = 8  # how many recent frames, and recent commits, the decision looks at
_COMMITS_A_FRAME = 3  # about how many commits a publisher waits for when each frame travels alone
_SHORTEST_REST, _LONGEST_REST = 0.02, 0.1


class Gathering:
    def __init__(self) -> None:
        self._accepted: deque[float] = deque([0.0] * _SAMPLES, _SAMPLES)
        self._commits: deque[float] = deque([0.0] * _SAMPLES, _SAMPLES)
        self._rests: dict[Hashable, float] = {}

    def note_step(self, lane: Hashable, accepted: Iterable[float], began: float, now: float) -> None:
        """Notes one step of sending: when each of its frames had been accepted, and when its commit began."""
        self._accepted.extend(accepted)
        self._commits.append(now - began)
        rest = min(max(_SHORTEST_REST, _SAMPLES * _COMMITS_A_FRAME * min(self._commits) / 2), _LONGEST_REST)
        if max(self._accepted) - min(self._accepted) < 2 * rest:
            self._rests[lane] = now + rest

    def rests_until(self, lane: Hashable, now: float) -> float | None:
        until = self._rests.get(lane, 0.0)
        return until if now < until <= now + _LONGEST_REST else None  # the clock may have been set back
