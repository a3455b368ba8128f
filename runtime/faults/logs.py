"""Restante's log, which stays readable when a million messages fail in the same way."""

import logging
import time
from typing import TextIO

from restante.runtime.faults.text import safe

log = logging.getLogger("restante")


class Throttle(logging.Filter):
    """Lets `burst` lines with the same format string through in each period, and says how many it held back."""

    def __init__(self, burst: int = 5, period: float = 10.0) -> None:
        super().__init__()
        self._burst = burst
        self._period = period
        self._periods: dict[object, tuple[float, int]] = {}  # by format string: the period's start, and its lines

    def filter(self, record: logging.LogRecord) -> bool:
        kind, now = record.msg, time.monotonic()
        start, seen = self._periods.get(kind, (now, 0))
        if now - start > self._period:
            if seen > self._burst:
                record.msg = f"({seen - self._burst:,} more like this were not logged) {kind}"
            start, seen = now, 0
        self._periods[kind] = start, seen + 1
        return seen < self._burst


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record))


class _LastResort(logging.StreamHandler[TextIO]):
    """Prints the records that no handler of the topology's takes."""

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            for other in logger.handlers:
                if other is not self and not isinstance(other, logging.NullHandler) and record.levelno >= other.level:
                    return
            logger = logger.parent
        super().emit(record)


def log_to_terminal() -> None:
    """For the cluster's processes. A topology that configures logging itself keeps its configuration."""
    log.disabled = False  # dictConfig disables older loggers by default, and a framework may have called it
    handler = _LastResort()
    handler.setFormatter(_SafeFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%H:%M:%S"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    if handler in logging.root.handlers and not logging.getLogger("httpx").level:
        logging.getLogger("httpx").setLevel(logging.WARNING)  # or it logs each request, with its query


log.addFilter(Throttle())
