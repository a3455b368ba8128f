"""A publication FOR ALL TABLES would send Restante's tables to subscribers, which stop at a table that they lack."""

from collections.abc import Sequence

from restante.connectors.sql.schema import LOG
from restante.topology.databases import Database
from restante.topology.errors import UsageError


def publications_of(table: str) -> str:
    """A query for the publications that include the table, if the database has a subscriber."""
    return (
        f"SELECT pubname FROM pg_publication_tables WHERE tablename = '{table}' AND EXISTS "
        "(SELECT FROM pg_replication_slots WHERE plugin = 'pgoutput' AND database = current_database() "
        f"AND slot_name !~ '^{LOG}')"
    )


def published(database: Database, publication: str, statements: Sequence[str]) -> UsageError:
    return UsageError(
        f"The publication {publication!r} of {database} would send Restante's tables to its subscribers, and one that "
        "lacks them would stop. Run this on each subscriber, and then here in Restante's role: "
        + "".join(f"{statement}; " for statement in statements).rstrip()
    )
