"""Why a server's log cannot be read, or not without harm. Each answer can follow "because"."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restante.connectors.sql.postgres.published_tables import STRICT_VERSION, PublishedTables
from restante.connectors.sql.postgres.reader import PostgresReader
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Table

STRICTNESS = (
    "on PostgreSQL 18 and later, a migration that adds a virtual generated column to a published table would make its "
    "updates fail"
)
_SERVER = """
SELECT current_setting('wal_level'), pg_is_in_recovery(), quote_ident(current_user), quote_ident(current_database()),
    (SELECT bool_or(rolname = current_user AND (rolreplication OR rolsuper)
        OR rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')) FROM pg_roles),
    has_database_privilege(current_database(), 'CREATE'),
    (SELECT bool_and(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc WHERE proname = 'pg_logical_emit_message'),
    (SELECT count(*) FROM pg_replication_slots) < current_setting('max_replication_slots')::int,
    (SELECT count(*) FROM pg_stat_replication) < current_setting('max_wal_senders')::int,
    current_setting('synchronous_standby_names'), current_setting('application_name'),
    current_setting('server_version_num')::int"""


class Server(NamedTuple):
    wal_level: str
    is_standby: bool
    role: str
    database: str
    may_replicate: bool
    may_create: bool
    may_emit: bool
    has_free_slot: bool
    has_free_sender: bool
    synchronous_standbys: str
    application: str
    version: int
    is_pooled: bool

    @classmethod
    def of(cls, reader: SqlReader) -> "Server":
        assert isinstance(reader, PostgresReader)
        return cls._make([*reader.run(_SERVER)[0], reader.is_pooled])

    @property
    def is_strict(self) -> bool:
        return self.version >= STRICT_VERSION

    def lasting_obstacle(self) -> str:
        if self.wal_level != "logical":
            return f"the server's wal_level is {self.wal_level}, and not logical"
        if self.is_pooled:
            return "the URL leads to a connection pooler"
        if not self.may_replicate:
            return f"the role may not read the log (ALTER ROLE {self.role} REPLICATION)"
        if not self.may_emit:
            return f"the role may not flush the log (GRANT EXECUTE ON FUNCTION pg_logical_emit_message TO {self.role})"
        names = {name.strip(' "').lower() for name in re.split("[,()]", self.synchronous_standbys)} - {""}
        if names & {"*", self.application.lower()}:
            return "synchronous_standby_names would take Restante for a standby, and have commits wait for it"
        return ""

    def obstacle_to_installing(self) -> str:
        if self.is_standby:
            return "the server is a standby"
        if lasting := self.lasting_obstacle():
            return lasting
        if not self.may_create:
            return f"the role may not make a publication (GRANT CREATE ON DATABASE {self.database} TO {self.role})"
        if not self.has_free_slot:
            return "the server has no free replication slot (raise max_replication_slots)"
        return "" if self.has_free_sender else "the server has no free WAL sender (raise max_wal_senders)"


def of_tables(reader: SqlReader, tables: Sequence[Table], keys: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """By the table's name. `keys` has the columns that tell its rows apart, where those are known."""
    published, found = PublishedTables(reader, [oid for table in tables for oid in table.stores.values()]), {}
    for table in tables:
        generated = (name for name in keys.get(table.name, ()) if table.columns[name].generated)
        reasons = [
            *map(published.obstacle, table.stores.values()),
            *(
                f"the log lacks the generated column {name!r}, which tells rows of {table.name!r} apart"
                for name in generated
            ),
        ]
        if reason := next(filter(None, reasons), ""):
            found[table.name] = reason
    return found
