"""Reads the tables of one PostgreSQL schema, or of all. Partitions count as parts of their root table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from restante.connectors.sql.constraints import of_check, of_foreign_key, of_index
from restante.connectors.sql.expressions import named_in, plain_tokens
from restante.connectors.sql.postgres.scope import Run, Scope, not_of_extension
from restante.connectors.sql.schema import (
    LOG,
    OWN_TABLE,
    Column,
    Constraint,
    Exclusion,
    ForeignKey,
    Index,
    Table,
    Version,
    tag,
)
from restante.topology.databases import quote

_ACTIONS = {"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}


def newer_field(row: str, name: str, otherwise: str) -> str:
    """SQL for a flag of a catalogue that older servers lack."""
    return f"coalesce((to_jsonb({row}) ->> '{name}')::bool, {otherwise})"


def column_versions(relation: str) -> str:
    return f"(SELECT sum(xmin::text::bigint)::text FROM pg_attribute WHERE attrelid = {relation} AND attnum > 0)"


class _Member(NamedTuple):
    root: int
    oid: int
    schema: str
    name: str
    kind: str
    file: int
    emptied_at: str | None  # a crash empties an unlogged table, and also resets the server's statistics
    column_versions: str
    attached: str | None  # changes when it is detached for a moment
    is_default: bool

    @property
    def sql(self) -> str:
        return f"{quote(self.schema)}.{quote(self.name)}"


def _members(scope: Scope) -> str:
    return f"""
    WITH RECURSIVE tree (root, member, depth) AS (
        SELECT oid, oid, 0 FROM pg_class WHERE relnamespace IN ({scope.schemas}) AND relkind IN ('r', 'p')
        AND NOT relispartition AND {not_of_extension("pg_class", "oid")}
        UNION SELECT root, inhrelid, depth + 1 FROM tree JOIN pg_inherits ON inhparent = member
        JOIN pg_class ON oid = inhrelid AND relispartition
    )
    SELECT root, member, nspname, relname, relkind, relfilenode,
        CASE relpersistence WHEN 'u' THEN pg_stat_get_bgwriter_stat_reset_time()::text END, {column_versions("member")},
        (SELECT min(xmin::text) FROM pg_inherits WHERE inhrelid = member),
        EXISTS (SELECT FROM pg_partitioned_table WHERE partdefid = member)
    FROM tree JOIN pg_class ON oid = member JOIN pg_namespace ON pg_namespace.oid = relnamespace
    ORDER BY root, depth, member"""


_COLUMNS = """
WITH RECURSIVE typed (relation, number, type, modifier) AS (
    SELECT attrelid, attnum, atttypid, atttypmod FROM pg_attribute
    WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT relation, number, typbasetype, typtypmod FROM typed JOIN pg_type ON oid = type AND typtype = 'd'
)
SELECT relation, number, attname, format_type(atttypid, atttypmod), NOT attnotnull,
    pg_get_expr(adbin, CASE attgenerated WHEN '' THEN 0 ELSE adrelid END),  -- given a table, it waits for its lock
    attgenerated <> '', CASE WHEN typname = 'citext' OR NOT collisdeterministic THEN 'NOCASE' ELSE '' END,
    typname, format_type(type, -1), modifier, attidentity = 'a'
FROM typed JOIN pg_type ON pg_type.oid = type AND typtype <> 'd'
JOIN pg_attribute ON (attrelid, attnum) = (relation, number)
LEFT JOIN pg_attrdef ON (adrelid, adnum) = (relation, number)
LEFT JOIN pg_collation ON pg_collation.oid = attcollation
ORDER BY relation, number"""

# For each array, the built-in type of its elements. Both may lie beneath domains.
_ELEMENTS = """
WITH RECURSIVE typed (relation, name, type, modifier, is_element) AS (
    SELECT attrelid, attname, atttypid, atttypmod, false FROM pg_attribute
    WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT relation, name, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
        CASE typtype WHEN 'd' THEN typtypmod ELSE modifier END, is_element OR typtype <> 'd'
    FROM typed JOIN pg_type ON oid = type AND (typtype = 'd' OR (typcategory = 'A' AND NOT is_element))
)
SELECT relation, name, typname, modifier FROM typed JOIN pg_type ON oid = type AND typtype <> 'd' WHERE is_element"""

# The server reads and writes money as lc_monetary says: with so many decimals, and with this mark before them.
_MONEY = "SELECT scale(0::money::numeric), coalesce(substring(1.5::money::text FROM '1([^0-9]+)5'), '')"

# The enums, composites and domains within each table's columns. Altering one changes no table.
_TYPES = """
WITH RECURSIVE used (relation, type) AS (
    SELECT attrelid, atttypid FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND atttypid >= 16384
    UNION SELECT relation, inner_type FROM used JOIN pg_type ON oid = type, LATERAL (
        VALUES (typelem), (typbasetype) UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid
        UNION ALL SELECT rngsubtype FROM pg_range WHERE rngtypid = type
    ) AS parts (inner_type) WHERE inner_type >= 16384
)
SELECT relation, type::regtype::text, typtype, typnotnull,
    ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = type ORDER BY enumsortorder),
    ARRAY(SELECT ARRAY[attname::text, format_type(atttypid, atttypmod)] FROM pg_attribute
        WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
    ARRAY(SELECT ARRAY[conname::text, pg_get_expr(conbin, 0)] FROM pg_constraint
        WHERE contypid = type AND contype = 'c' ORDER BY oid),
    ARRAY(SELECT xmin::text FROM pg_enum WHERE enumtypid = type
        UNION ALL SELECT xmin::text FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 ORDER BY 1)
FROM used JOIN pg_type ON oid = type AND typtype IN ('e', 'c', 'd') ORDER BY relation, type"""


class _Type(NamedTuple):
    relation: int
    name: str
    kind: str
    is_not_null: bool
    labels: list[str]
    attributes: list[list[str]]  # each with its name and type
    checks: list[list[str]]  # each with its name and expression
    versions: list[str]  # of what decides how its values are spelled

    def constraints(self) -> Iterator[Constraint]:
        start = f"ALTER DOMAIN {self.name} DROP"
        if self.is_not_null:
            yield Constraint(f"NOT NULL of the domain {self.name}", (), dropping=f"{start} NOT NULL")
        for name, check in self.checks:
            terms, dropping = " ".join(plain_tokens(check)), f"{start} CONSTRAINT IF EXISTS {quote(name)}"
            yield Constraint(f"check of the domain {self.name}", (), terms, dropping)


def _names(relation: str, numbers: str) -> str:
    return (
        f"ARRAY(SELECT attname::text FROM unnest({numbers}) WITH ORDINALITY AS part (number, at) "
        f"LEFT JOIN pg_attribute ON (attrelid, attnum) = ({relation}, number) ORDER BY at)"
    )


class _Index(NamedTuple):
    relation: int
    name: str
    columns: list[str | None]
    is_unique: bool
    is_deferrable: bool
    is_primary: bool
    are_nulls_equal: bool
    predicate: str | None
    terms: list[str | None]
    operators: list[str]  # of an exclusion constraint
    constraint: str | None


_INDEXES = f"""
SELECT indrelid, relname, {_names("indrelid", "indkey[:indnkeyatts - 1]")}, indisunique, NOT indimmediate, indisprimary,
    {newer_field("pg_index", "indnullsnotdistinct", "false")}, pg_get_expr(indpred, indrelid),
    ARRAY(SELECT '(' || coalesce(
        (SELECT quote_ident(attname) FROM pg_attribute WHERE (attrelid, attnum) = (indrelid, indkey[at - 1])),
        pg_get_indexdef(indexrelid, at, false)) || ')' || coalesce(
        ' COLLATE ' || (SELECT oid::regcollation FROM pg_collation
            WHERE oid = indcollation[at - 1] AND NOT collisdeterministic), '')
        FROM generate_series(1, indnkeyatts) AS at WHERE indisunique OR indisexclusion ORDER BY at),
    ARRAY(SELECT oprname::text FROM pg_constraint, unnest(conexclop) WITH ORDINALITY AS part (operator, at), pg_operator
        WHERE (conrelid, conindid) = (indrelid, indexrelid) AND pg_operator.oid = operator ORDER BY at),
    (SELECT conname::text FROM pg_constraint WHERE (conrelid, conindid) = (indrelid, indexrelid) AND contype <> 'f')
FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = ANY ($1::oid[]) AND indisvalid
AND NOT relispartition ORDER BY oid"""


class _Constraint(NamedTuple):
    relation: int
    name: str
    columns: list[str]
    parent: int  # 0 for a check
    parent_name: str
    parent_columns: list[str]
    on_delete: str
    on_update: str
    check: str | None
    is_valid: bool
    is_inherited: bool


_IS_ENFORCED = newer_field("pg_constraint", "conenforced", "true")
_IS_TEMPORAL = newer_field("pg_constraint", "conperiod", "false")  # such a key refers to any number of rows
_CONSTRAINTS = f"""
SELECT conrelid, conname, {_names("conrelid", "conkey")}, confrelid, confrelid::regclass::text,
    {_names("confrelid", "confkey")}, confdeltype, confupdtype, pg_get_expr(conbin, conrelid), convalidated,
    coninhcount > 0
FROM pg_constraint WHERE conrelid = ANY ($1::oid[]) AND contype IN ('f', 'c') AND conparentid = 0
AND {_IS_ENFORCED} AND NOT {_IS_TEMPORAL} ORDER BY oid"""

# The triggers and rules of the relations $1 that an ordinary write fires, and how each was enabled.
REACTIONS = f"""
SELECT tgrelid, 'TRIGGER', tgname, tgenabled FROM pg_trigger WHERE tgrelid = ANY ($1::oid[]) AND NOT tgisinternal
AND tgenabled IN ('O', 'A') AND tgtype & 28 <> 0 AND tgname !~ '^{LOG}'
UNION ALL SELECT ev_class, 'RULE', rulename, ev_enabled FROM pg_rewrite
WHERE ev_class = ANY ($1::oid[]) AND ev_enabled IN ('O', 'A') ORDER BY 1, 2, 3"""

_HEIRS = """
SELECT inhparent, nspname, relname FROM pg_inherits JOIN pg_class ON oid = inhrelid AND NOT relispartition
JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE inhparent = ANY ($1::oid[]) ORDER BY inhrelid"""

# The foreign keys to the table $1, from every schema, but not from the tables $2.
REFERENCES = f"""
SELECT conrelid::regclass::text, {_names("conrelid", "conkey")}, {_names("confrelid", "confkey")},
    confdeltype NOT IN ('a', 'r') AND row_security_active(conrelid)
FROM pg_constraint WHERE contype = 'f' AND conparentid = 0
AND coalesce(pg_partition_root(confrelid), confrelid) = $1::text::regclass
AND coalesce(pg_partition_root(conrelid), conrelid) <> ALL ($2::text[]::regclass[]) AND {_IS_ENFORCED} ORDER BY oid"""


def _index(row: _Index, columns: Sequence[str]) -> Index:
    plain = () if None in row.columns else tuple(filter(None, row.columns))
    terms, exclusion = tuple(filter(None, row.terms)), None
    if terms and (row.operators or row.are_nulls_equal or not plain or any(" COLLATE " in term for term in terms)):
        operators, used = tuple(row.operators) or ("=",) * len(terms), named_in(" ".join(terms), columns)
        exclusion = Exclusion(terms, operators, used, row.predicate or "", row.are_nulls_equal)
    return Index(row.name, plain, row.is_unique, bool(row.predicate), row.is_deferrable, exclusion=exclusion)


class _Catalogue:
    """What the server says of each relation, gathered under its root table."""

    def __init__(self, run: Run, scope: Scope) -> None:
        self._scope = scope
        members = [_Member(*row) for row in run(_members(scope), [])]
        self.roots = [each for each in members if each.root == each.oid and not OWN_TABLE.fullmatch(each.name)]
        self._names = {each.oid: scope.name(each.schema, each.name) for each in self.roots}
        self._root_of = {each.oid: each.root for each in members}
        self._members = self._by_root(members)
        every, roots = [list(self._root_of)], [list(self._names)]
        self._columns = self._by_root(run(_COLUMNS, roots))
        self._elements = self._by_root(run(_ELEMENTS, roots))
        self._money = cache(lambda: run(_MONEY, [])[0])  # few schemas have any
        self._types = self._by_root([_Type(*row) for row in run(_TYPES, roots)])
        self._heirs = self._by_root(run(_HEIRS, roots))
        # A partition may have constraints of its own.
        self._indexes = self._by_root([_Index(*row) for row in run(_INDEXES, every)])
        self._constraints = self._by_root([_Constraint(*row) for row in run(_CONSTRAINTS, every)])
        self._reactions = self._by_root(run(REACTIONS, every))

    def _by_root(self, rows: Sequence[Any]) -> dict[int, list[Any]]:
        groups = defaultdict(list)
        for row in rows:
            groups[self._root_of[row[0]]].append(row)
        return groups

    def _foreign_key(self, row: _Constraint) -> ForeignKey:
        parent = self._names.get(self._root_of.get(row.parent, 0), row.parent_name)
        actions = _ACTIONS[row.on_delete], _ACTIONS[row.on_update]
        return ForeignKey(tuple(row.columns), parent, tuple(row.parent_columns), *actions)

    def _all_constraints(self, root: _Member, columns: Sequence[str]) -> Iterator[Constraint]:
        members = {each.oid: each for each in self._members[root.oid]}

        def dropping(relation: int, name: str) -> str:
            return f"ALTER TABLE {members[relation].sql} DROP CONSTRAINT IF EXISTS {quote(name)} CASCADE"

        for row in (row for row in self._indexes[root.oid] if row.is_unique or row.operators):
            statement = f"DROP INDEX IF EXISTS {quote(members[row.relation].schema)}.{quote(row.name)} CASCADE"
            statement = dropping(row.relation, row.constraint) if row.constraint else statement
            yield of_index(_index(row, columns), row.predicate or "", statement)
        for row in (row for row in self._constraints[root.oid] if not row.is_inherited):
            statement = dropping(row.relation, row.name)
            yield (
                of_check(row.check, columns, statement)
                if row.check
                else of_foreign_key(self._foreign_key(row), statement)
            )
        for kind in self._types[root.oid]:
            yield from kind.constraints()

    def _with_locale(self, column: Column) -> Column:
        if "money" not in (column.base, column.element):
            return column
        digits, mark = self._money()
        return replace(column, modifier=digits, element_modifier=digits, decimal_mark=mark)

    def table(self, root: _Member) -> Table:
        members, types = self._members[root.oid], self._types[root.oid]
        indexes = [each for each in self._indexes[root.oid] if each.relation == root.oid]
        columns = {name: Column(name, *rest) for _, _, name, *rest in self._columns[root.oid]}
        for _, name, element, modifier in self._elements[root.oid]:
            if name in columns:  # a migration may have come between the queries
                columns[name] = replace(columns[name], element=element, element_modifier=modifier)
        columns = {name: self._with_locale(column) for name, column in columns.items()}
        constraints = self._constraints[root.oid]
        shape = tag(
            [(each.oid, each.emptied_at, each.attached) for each in members],
            [(number, name, kind) for _, number, name, kind, *_ in self._columns[root.oid]],
            [each.versions for each in types if each.kind != "d"],
        )
        return Table(
            self._names[root.oid],
            columns,
            next((tuple(index.columns) for index in indexes if index.is_primary), ()),
            tuple(dict.fromkeys(self._foreign_key(each) for each in constraints if each.parent)),
            tuple(_index(index, list(columns)) for index in indexes),
            tuple(each.check for each in constraints if each.check and each.is_valid and each.relation == root.oid),
            triggers=tuple(dict.fromkeys(name for _, _, name, _ in self._reactions[root.oid])),
            constraints=tuple(self._all_constraints(root, list(columns))),
            schema=root.schema,
            bare_name=root.name,
            oid=root.oid,
            stores={each.sql: each.oid for each in members if each.kind == "r"},
            default_stores=tuple(each.sql for each in members if each.is_default),
            is_partitioned=root.kind == "p",
            heirs=tuple(self._scope.name(schema, name) for _, schema, name in self._heirs[root.oid]),
            has_foreign_parts=any(each.kind == "f" for each in members),
            enums={each.name: tuple(each.labels) for each in types if each.kind == "e"},
            composites={
                each.name: [(name, kind) for name, kind in each.attributes] for each in types if each.kind == "c"
            },
            version=Version(shape, root.column_versions or "", tag([each.file for each in members])),
        )


def reflect(run: Run, scope: Scope) -> dict[str, Table]:
    catalogue = _Catalogue(run, scope)
    return {table.name: table for table in map(catalogue.table, catalogue.roots)}
