"""PostgreSQL's sequences."""

from collections import defaultdict

from restante.connectors.sql.postgres.scope import Run, Scope, not_of_extension
from restante.connectors.sql.schema import OWN_TABLE, Counter
from restante.topology.databases import quote

_A_QUERY = 100
_FED_COLUMNS = """
SELECT sequence, nspname, relname, attname FROM (
    SELECT objid, refobjid, refobjsubid FROM pg_depend
    WHERE (classid, refclassid) = ('pg_class'::regclass, 'pg_class'::regclass) AND deptype IN ('a', 'i')
    UNION SELECT refobjid, adrelid, adnum FROM pg_depend JOIN pg_attrdef ON oid = objid
    WHERE (classid, refclassid) = ('pg_attrdef'::regclass, 'pg_class'::regclass)
) AS fed (sequence, relation, number)
JOIN pg_sequence ON seqrelid = sequence JOIN pg_attribute ON (attrelid, attnum) = (relation, number)
JOIN pg_class ON pg_class.oid = relation AND NOT relispartition JOIN pg_namespace ON pg_namespace.oid = relnamespace
ORDER BY relation, number"""


def read(run: Run, scope: Scope) -> list[Counter]:
    """Those in the schemas, and those that their tables use."""
    columns, is_used, is_own = defaultdict(list), set(), set()
    for sequence, schema, table, column in run(_FED_COLUMNS, []):
        if OWN_TABLE.fullmatch(table):
            is_own.add(sequence)
        elif scope.is_all or schema == scope.main:
            is_used.add(sequence)
            columns[sequence].append((scope.name(schema, table), column))
    sequences = run(
        f"""
        SELECT seqrelid, nspname, relname, seqincrement, seqcycle, seqstart,
            has_schema_privilege(relnamespace, 'USAGE') AND has_sequence_privilege(seqrelid, 'SELECT'),
            has_sequence_privilege(seqrelid, 'USAGE')
        FROM pg_sequence JOIN pg_class ON oid = seqrelid JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE (relnamespace IN ({scope.schemas}) OR seqrelid = ANY ($1::oid[])) AND seqrelid <> ALL ($2::oid[])
        AND relpersistence <> 't' AND {not_of_extension("pg_class", "seqrelid")} ORDER BY seqrelid""",
        [list(is_used), list(is_own)],
    )
    queries = [
        f"SELECT {oid}, last_value::numeric + {step} * is_called::int FROM {quote(schema)}.{quote(name)}"
        if may_select
        else f"SELECT {oid}, coalesce(pg_sequence_last_value({oid})::numeric + {step}, {start})"
        for oid, schema, name, step, _, start, may_select, may_use in sequences
        if may_select or may_use
    ]
    upcoming = {
        oid: int(value)
        for first in range(0, len(queries), _A_QUERY)
        for oid, value in run(" UNION ALL ".join(queries[first : first + _A_QUERY]), [])
    }
    return [
        Counter(
            scope.name(schema, name),
            tuple(columns[oid]),
            upcoming.get(oid),
            step,
            is_cyclic,
            f"{quote(schema)}.{quote(name)}",
        )
        for oid, schema, name, step, is_cyclic, *_ in sequences
    ]


def advance(run: Run, counter: Counter, upcoming: int) -> None:
    """As if the value before had been given out, where the sequence has such a value."""
    run(
        """
        SELECT setval(seqrelid, greatest(seqmin, least(seqmax, CASE WHEN is_first THEN wanted ELSE last END))::bigint,
            NOT is_first)
        FROM pg_sequence, LATERAL (SELECT $2::numeric, $2::numeric - seqincrement) AS given (wanted, last),
            LATERAL (SELECT CASE WHEN seqincrement > 0 THEN last < seqmin ELSE last > seqmax END) AS at (is_first)
        WHERE seqrelid = $1::text::regclass""",
        [counter.sql, upcoming],
    )
