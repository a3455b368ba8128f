"""How long to pause before trying again."""

from collections.abc import Sequence


def backoff(pauses: Sequence[float], earlier: int) -> float:
    """The seconds to wait after a failure that had `earlier` others in a row before it. The last pause repeats."""
    return pauses[min(earlier, len(pauses) - 1)]
