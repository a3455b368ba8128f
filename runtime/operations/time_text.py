"""Instants and durations as operators read them."""

from datetime import UTC, datetime, tzinfo


def time_text(instant: float, zone: tzinfo | None = None) -> str:
    """As in RFC 3339, and by default in this machine's zone."""
    return datetime.fromtimestamp(instant, UTC).astimezone(zone).isoformat(" ", "seconds")


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"
