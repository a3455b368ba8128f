"""Pauses that a clock which is set back cannot prolong."""

from typing import NamedTuple

LONGEST_ASKED = 3600.0  # seconds; a longer retry_after is more likely a timestamp, or milliseconds, than a wish
_SLACK = 1.0  # another process may have read the clock a moment later


class Pause(NamedTuple):
    until: float = 0.0
    seconds: float = 0.0

    @classmethod
    def of(cls, seconds: float, now: float) -> "Pause":
        return cls(now + seconds, seconds)

    @classmethod
    def asked(cls, error: BaseException, otherwise: float, now: float) -> "Pause":
        """For as long as an `Unavailable` asks."""
        seconds = getattr(error, "retry_after", None)
        return cls.of(min(seconds, LONGEST_ASKED) if isinstance(seconds, float) and seconds else otherwise, now)

    def holds(self, now: float) -> bool:
        """A pause that seems to begin in the future is over: the clock has been set back since."""
        return self.until - self.seconds - _SLACK <= now < self.until

    def ends(self, now: float) -> float:
        """When it ends, or 0 if it has."""
        return self.until if self.holds(now) else 0.0
