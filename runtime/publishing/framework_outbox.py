"""The SQL outbox of a source whose database is a framework's. A call without `db=` joins that one's transaction."""

from contextlib import nullcontext

from restante.runtime.ports.outbox import open_outbox
from restante.runtime.publishing import sql_outbox
from restante.topology.databases import Framework
from restante.topology.sources import Source


class FrameworkOutbox:
    def __init__(self, framework: Framework, reader: str) -> None:
        self._framework = framework
        self._reader = reader
        self._writer = open_outbox(framework.database(), reader)

    @classmethod
    def of(cls, topology: str, source: Source) -> "FrameworkOutbox | None":
        framework = source.database.framework if source.database else None
        return cls(framework, sql_outbox.reader_name(topology, source.name)) if framework else None

    def write(self, db: object, body: bytes) -> None:
        if (database := self._framework.database()) != self._writer.database:  # a test runner has replaced it
            self._writer = open_outbox(database, self._reader)
        with self._framework.transaction() if db is None else nullcontext(db) as connection:
            self._writer.write(connection, sql_outbox.new_nonce(), body)
