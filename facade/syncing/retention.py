"""Asks a source how much of its log it keeps for a reader, which need not be running."""

from concurrent.futures import Future
from contextlib import suppress
from threading import Thread

from restante.connectors.opening import capture_of, open_reader
from restante.topology.databases import Database
from restante.topology.errors import RestanteError, Unavailable

_PATIENCE_SECONDS = 2.0


def retained_bytes(database: Database, topology: str, source: str) -> int | None:
    """None if it keeps none, or does not answer at once. A sync's stored URL has no password, so that one has to come
    from the driver's environment."""
    answer = Future[int | None]()

    def ask() -> None:
        retained = None
        with suppress(RestanteError, Unavailable), open_reader(database) as reader:
            retained = capture_of(reader, topology, source).retained_bytes()
        answer.set_result(retained)

    if not database.is_file:
        Thread(target=ask, daemon=True).start()
        with suppress(TimeoutError):
            return answer.result(_PATIENCE_SECONDS)
    return None
