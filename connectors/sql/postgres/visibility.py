"""Which transactions a snapshot sees. The log may have a commit that no snapshot sees yet."""

_WRAP = 2**32


class Snapshot:
    """Made from the text of `pg_current_snapshot()`, whose ids have 64 bits. Those in the log have the lower 32."""

    def __init__(self, text: str) -> None:
        self.text = text
        _, upcoming, running = text.split(":")
        self._upcoming = int(upcoming)
        self._running = {int(xid) % _WRAP for xid in running.split(",") if xid}

    def sees(self, xid: int) -> bool:
        """For a transaction that has committed."""
        return (xid - self._upcoming) % _WRAP >= _WRAP // 2 and xid not in self._running
