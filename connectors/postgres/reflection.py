"""Reads the tables of one PostgreSQL schema. Partitions and heirs count as parts of their root table."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from restante.connectors.schema import OWN_TABLE, Column, ForeignKey, Index, Table

Run = Callable[[str, Sequence[Any]], list[Any]]
_ACTIONS = {"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}
IN_SCHEMA = "(SELECT oid FROM pg_namespace WHERE nspname = $1)"
_RELATIONS = f"SELECT oid FROM pg_class WHERE relnamespace = {IN_SCHEMA} AND relkind IN ('r', 'p')"

FINGERPRINT = f"""
WITH own AS MATERIALIZED (SELECT ARRAY({_RELATIONS}) AS oids)
SELECT count(*), sum(version::text::bigint) FROM own, LATERAL (
    SELECT xmin FROM pg_attribute WHERE attrelid = ANY (oids) AND attnum > 0
    UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid = ANY (oids)
    UNION ALL SELECT xmin FROM pg_class WHERE oid = ANY (oids)
    UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid = ANY (oids)
    UNION ALL SELECT xmin FROM pg_index WHERE indrelid = ANY (oids)
    UNION ALL SELECT xmin FROM pg_inherits WHERE inhparent = ANY (oids)
) AS versions (version)"""

TREE = f"""
WITH RECURSIVE tree (root, member, depth) AS (
    SELECT oid, oid, 0 FROM ({_RELATIONS}) AS own
    WHERE NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = own.oid)
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = own.oid AND deptype = 'e')
    UNION SELECT root, inhrelid, depth + 1 FROM tree JOIN pg_inherits ON inhparent = member
)"""

_MEMBERS = f"""{TREE}
SELECT root, member, relname, member::regclass::text, relkind FROM tree JOIN pg_class ON oid = member
ORDER BY root, depth, tree.member"""

_COLUMNS = f"""
WITH RECURSIVE typed (relation, number, type, modifier) AS (
    SELECT attrelid, attnum, atttypid, atttypmod FROM pg_attribute
    WHERE attrelid IN ({_RELATIONS}) AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT relation, number, typbasetype, typtypmod FROM typed JOIN pg_type ON oid = type AND typtype = 'd'
)
SELECT relation, attname, format_type(atttypid, atttypmod), NOT attnotnull, pg_get_expr(adbin, adrelid),
    attgenerated <> '', CASE WHEN typname = 'citext' OR NOT collisdeterministic THEN 'NOCASE' ELSE '' END,
    typname, format_type(type, -1), modifier, attidentity = 'a'
FROM typed JOIN pg_type ON pg_type.oid = type AND typtype <> 'd'
JOIN pg_attribute ON (attrelid, attnum) = (relation, number)
LEFT JOIN pg_attrdef ON (adrelid, adnum) = (relation, number)
LEFT JOIN pg_collation ON pg_collation.oid = attcollation
ORDER BY relation, number"""


def _names(relation: str, numbers: str) -> str:
    return (
        f"ARRAY(SELECT attname::text FROM unnest({numbers}) WITH ORDINALITY AS part (number, at) "
        f"LEFT JOIN pg_attribute ON (attrelid, attnum) = ({relation}, number) ORDER BY at)"
    )


_INDEXES = f"""
SELECT indrelid, relname, {_names("indrelid", "indkey[:indnkeyatts - 1]")}, indisunique, indpred IS NOT NULL,
    NOT indimmediate, indisprimary
FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid IN ({_RELATIONS}) AND indisvalid ORDER BY oid"""

_CONSTRAINTS = f"""
SELECT conrelid, contype, {_names("conrelid", "conkey")}, confrelid, confrelid::regclass::text,
    {_names("confrelid", "confkey")}, confdeltype, confupdtype, pg_get_expr(conbin, conrelid)
FROM pg_constraint WHERE conrelid IN ({_RELATIONS}) AND contype IN ('f', 'c') AND conparentid = 0 ORDER BY oid"""

# The foreign keys to the table $1, from every schema, but not from the tables $2.
REFERENCES = f"""
SELECT conrelid::regclass::text, {_names("conrelid", "conkey")}, {_names("confrelid", "confkey")},
    confdeltype NOT IN ('a', 'r') AND row_security_active(conrelid)
FROM pg_constraint WHERE contype = 'f' AND conparentid = 0
AND coalesce(pg_partition_root(confrelid), confrelid) = $1::text::regclass
AND coalesce(pg_partition_root(conrelid), conrelid) <> ALL ($2::text[]::regclass[]) ORDER BY oid"""


def reflect(run: Run, schema: str) -> dict[str, Table]:
    members = run(_MEMBERS, [schema])
    names = {root: name for root, member, name, _, _ in members if root == member}
    roots = {member: root for root, member, *_ in members}
    columns, indexes, keys, checks, stores = (defaultdict[int, list[Any]](list) for _ in range(5))
    primary = {}
    for root, _, _, written, kind in members:
        stores[root] += [written] * (kind == "r")
    for relation, *described in run(_COLUMNS, [schema]):
        columns[relation].append(Column(*described))
    inherited = {root: {column.name for column in columns[root]} for root in names}
    added: dict[int, list[str]] = defaultdict(list)
    for root, member, name, *_ in members:
        added[root] += [f"{name}.{column.name}" for column in columns[member] if column.name not in inherited[root]]
    for relation, name, parts, unique, partial, deferrable, is_primary in run(_INDEXES, [schema]):
        indexes[relation].append(Index(name, () if None in parts else tuple(parts), unique, partial, deferrable))
        primary.update({relation: tuple(parts)} if is_primary else {})
    for relation, kind, own, parent, written, theirs, on_delete, on_update, check in run(_CONSTRAINTS, [schema]):
        if kind == "c":
            checks[relation].append(check)
        else:  # a partitioned table may declare its foreign keys on the partitions only
            name = names.get(roots.get(parent), written)
            key = ForeignKey(tuple(own), name, tuple(theirs), _ACTIONS[on_delete], _ACTIONS[on_update])
            keys[roots.get(relation, relation)].append(key)
    return {
        name: Table(
            name,
            {column.name: column for column in columns[root]},
            primary.get(root, ()),
            tuple(dict.fromkeys(keys[root])),
            tuple(indexes[root]),
            tuple(checks[root]),
            tuple(stores[root]),
            heirs_columns=tuple(added[root]),
        )
        for root, name in names.items()
        if not OWN_TABLE.fullmatch(name)
    }
