"""Which of a PostgreSQL database's schemas and objects are read, and how to tell that any has changed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from restante.connectors.sql.postgres.quoting import literal
from restante.connectors.sql.schema import (
    LOG,
)
from restante.topology.databases import quote

Run = Callable[[str, Sequence[Any]], list[Any]]
USERS_SCHEMAS = "SELECT oid FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'"


class Scope(NamedTuple):
    """The schemas that are read."""

    main: str  # whose tables go by their bare names
    is_all: bool = False

    @property
    def schemas(self) -> str:
        """SQL for their oids."""
        return USERS_SCHEMAS if self.is_all else f"SELECT oid FROM pg_namespace WHERE nspname = {literal(self.main)}"

    def name(self, schema: str, bare_name: str) -> str:
        """A name with a dot is quoted, or two tables could get the same one."""
        if schema == self.main and not (self.is_all and "." in bare_name):
            return bare_name
        return ".".join(quote(part) if "." in part else part for part in (schema, bare_name))


def not_of_extension(catalogue: str, oid: str) -> str:
    return f"NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('{catalogue}'::regclass, {oid}, 'e'))"


def fingerprint(scope: Scope) -> str:
    """SQL for what changes with anything that `reflect` or capture looks at."""
    return f"""
    WITH own AS MATERIALIZED (SELECT ARRAY(
        SELECT oid FROM pg_class WHERE relkind IN ('r', 'p', 'c')
        AND (relnamespace IN ({scope.schemas}) OR relispartition OR relkind = 'c')) AS oids)
    SELECT count(*), sum(version::text::bigint), pg_stat_get_bgwriter_stat_reset_time()::text FROM own, LATERAL (
        SELECT xmin FROM pg_attribute WHERE attrelid = ANY (oids) AND attnum > 0
        UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid = ANY (oids)
        UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class = ANY (oids)
        UNION ALL SELECT xmin FROM pg_class WHERE oid = ANY (oids)
        UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid = ANY (oids) OR contypid <> 0
        UNION ALL SELECT xmin FROM pg_type WHERE typtype = 'd'
        UNION ALL SELECT xmin FROM pg_index WHERE indrelid = ANY (oids)
        UNION ALL SELECT xmin FROM pg_inherits WHERE inhparent = ANY (oids)
        UNION ALL SELECT xmin FROM pg_enum
        UNION ALL SELECT xmin FROM pg_publication UNION ALL SELECT xmin FROM pg_publication_rel
        UNION ALL SELECT xmin FROM pg_namespace WHERE oid IN ({USERS_SCHEMAS})
        UNION ALL SELECT xmin FROM pg_proc WHERE proname ~ '^{LOG}'
    ) AS versions (version)"""
