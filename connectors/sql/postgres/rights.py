"""The rights that a role lacks for what it is about to do, as the statements that would give them."""

from collections.abc import Iterator

from restante.connectors.sql.postgres.scope import Run
from restante.connectors.sql.reader import RequiredRights
from restante.topology.databases import quote

_ROLE = "quote_ident(current_user)"
_SCHEMAS = f"""
SELECT format('GRANT %s ON SCHEMA %I TO %s', $2::text, nspname, {_ROLE}) FROM pg_namespace
WHERE nspname = ANY ($1::text[]) AND NOT has_schema_privilege(oid, $2::text)
UNION ALL SELECT DISTINCT format('GRANT CREATE ON DATABASE %I TO %s', current_database(), {_ROLE})
FROM unnest($1::text[]) AS name
WHERE name NOT IN (SELECT nspname FROM pg_namespace) AND NOT has_database_privilege(current_database(), 'CREATE')"""
_RELATIONS = f"""
SELECT format('GRANT %s ON %s%I.%I TO %s', string_agg(privilege, ', '), CASE relkind WHEN 'S' THEN 'SEQUENCE ' END,
    nspname, relname, {_ROLE})
FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace, unnest($2::text[]) AS privilege
WHERE '"' || replace(nspname, '"', '""') || '"."' || replace(relname, '"', '""') || '"' = ANY ($1::text[])
AND NOT has_table_privilege(pg_class.oid, privilege) GROUP BY nspname, relname, relkind ORDER BY 1"""
_HIDDEN_ROWS = f"""
SELECT format('ALTER ROLE %s BYPASSRLS /* row security hides rows of %s */', {_ROLE},
    string_agg(oid::regclass::text, ', '))
FROM unnest($1::oid[]) AS oid WHERE row_security_active(oid) HAVING count(*) > 0"""
_OWNERS = f"""
SELECT format('GRANT %s TO %s /* the owner of %s, who alone may change its triggers */', relowner::regrole, {_ROLE},
    min(oid::regclass::text))
FROM pg_class WHERE oid = ANY ($1::oid[]) AND NOT pg_has_role(relowner, 'USAGE') GROUP BY relowner"""


def lacking(run: Run, needs: RequiredRights, home: str) -> list[str]:
    return list(dict.fromkeys(statement for rows in _answers(run, needs, home) for (statement,) in rows))


def _answers(run: Run, needs: RequiredRights, home: str) -> Iterator[list[tuple[str]]]:
    is_writing = list(needs.privileges) != ["SELECT"]
    yield run(_SCHEMAS, [[table.schema for table in needs.tables], "USAGE"])
    yield run(_RELATIONS, [[table.sql for table in needs.tables], needs.privileges])
    yield run(_HIDDEN_ROWS, [[table.oid for table in needs.tables]])
    yield run(_OWNERS, [[oid for table in needs.owned for oid in (table.oid, *table.stores.values())]])
    yield run(_RELATIONS, [[each.sql for each in needs.counters if each.upcoming is None], ["SELECT"]])
    yield run(_RELATIONS, [[each.sql for each in needs.counters if is_writing], ["UPDATE"]])
    yield run(_SCHEMAS, [[schema or home for schema in needs.schemas], "CREATE"])
    if needs.own_table:
        found = "SELECT FROM pg_tables WHERE (schemaname, tablename) = ($1::text, $2::text)"
        if needs.owned or not run(found, [home, needs.own_table]):
            yield run(_SCHEMAS, [[home], "CREATE"])
        own = f"{quote(home)}.{quote(needs.own_table)}"
        yield run(_RELATIONS, [[own], ["SELECT", "INSERT", "UPDATE", "DELETE"]])
