"""How long a worker waits for a locked row."""

_MOST_SAVED = 1.0  # seconds
_SHARE = 0.1  # of a worker's time, which waits that run out may take
_SHORTEST = 0.001


class Patience:
    """Long enough for another worker's batch to end. Each wait that runs out halves the next, and time restores it.

    So any number of locked rows cost the other messages a second at first, and then little.
    """

    def __init__(self) -> None:
        self._saved = _MOST_SAVED
        self._since = 0.0

    def seconds(self, now: float) -> float:
        """For the next wait. `now` is from a monotonic clock."""
        self._saved, self._since = min(_MOST_SAVED, self._saved + (now - self._since) * _SHARE), now
        return max(_SHORTEST, self._saved / 2)

    def ran_out(self) -> None:
        self._saved /= 2
