"""Instants as operators read them."""

from datetime import UTC, datetime, tzinfo


def time_text(instant: float, zone: tzinfo | None = None) -> str:
    """As in RFC 3339, and by default in this machine's zone."""
    return datetime.fromtimestamp(instant, UTC).astimezone(zone).isoformat(" ", "seconds")
