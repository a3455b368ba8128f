"""Creates tables in PostgreSQL like those of another database, and alters them to keep up with it."""

from collections.abc import Iterable, Iterator, Sequence

from restante.connectors.sql import portable
from restante.connectors.sql.expressions import in_standard_sql, is_portable
from restante.connectors.sql.postgres import cloning, drift
from restante.connectors.sql.postgres.column_types import TYPES, holds
from restante.connectors.sql.postgres.reader import PostgresReader, Refused
from restante.connectors.sql.reader import CastFailed, SqlReader
from restante.connectors.sql.schema import Column, Table
from restante.connectors.sql.schema_editor import Additions, Alteration, Mismatch, SchemaEditor, Script, Statement
from restante.topology.databases import quote
from restante.topology.errors import UsageError

_ALREADY_THERE = ("42710", "42P06", "42723", "42P07")  # an object, a schema, a function, a relation
_LONGEST_NAME = 63
_CITEXT = Statement("CREATE EXTENSION IF NOT EXISTS citext SCHEMA public")


class PostgresSchemaEditor(SchemaEditor):
    can_alter_columns = True

    def script(self, source: SqlReader, additions: Additions) -> Script:
        if isinstance(source, PostgresReader):
            with PostgresReader(self.database) as target:
                return cloning.script(source, target, additions)
        left_out = source.uncreated() if additions.has_the_rest else []
        statements = list(_translated(source, additions.tables, left_out))
        for table, name, twin in additions.columns:
            if (kind := self._column_type(source, table, name)) == "citext":
                statements.append(_CITEXT)
            statements.append(Statement(f"ALTER TABLE {twin.sql} ADD {quote(name)} {kind}"))
        return Script(statements, left_out)

    def run(self, statements: Sequence[Statement]) -> list[str]:
        with PostgresReader(self.database, writable=True) as target, target.writing():
            if not target.run("SELECT FROM pg_namespace WHERE nspname = $1", [home := target.home()]):
                target.run(f"CREATE SCHEMA {quote(home)}")
            target.run("SET LOCAL check_function_bodies = off")
            failed = _as_many_as_can(target, statements)
            if any(statement.otherwise for statement in failed):
                failed = _as_many_as_can(target, [Statement(each.otherwise or each.sql, each.title) for each in failed])
            for statement, reason in failed.items():
                if not statement.title:
                    causes = "".join(
                        f" Before that, {each.title} failed: {why}." for each, why in failed.items() if each.title
                    )
                    raise UsageError(
                        f"{self.database} refuses `{statement.sql[:300]}`: {reason}. Nothing was changed.{causes[:600]}"
                    )
        return [f"{statement.title}: {reason}" for statement, reason in failed.items()]

    def retyping(self, source: SqlReader, table: Table, name: str, twin: Table, column: Column) -> Alteration | None:
        wanted = self._column_type(source, table, name)
        # Text holds any value, but a copy of the same kind of database is to have the source's type.
        has_left_text = (
            self.is_alike(source) and column.base == "text" and table.columns[name].base not in ("text", "varchar")
        )
        if holds(column.type, wanted) and not has_left_text:
            return None
        is_wider = holds(wanted, column.type)
        using = "" if is_wider else f" USING {quote(column.name)}::text::{wanted}"
        return Alteration(f"ALTER TABLE {twin.sql} ALTER {quote(column.name)} TYPE {wanted}{using}", is_wider)

    def allowing_nulls(self, twin: Table, name: str) -> Alteration:
        return Alteration(f"ALTER TABLE {twin.sql} ALTER {quote(name)} DROP NOT NULL", is_additive=True)

    def dropping(self, twin: Table) -> str:
        return f"DROP TABLE IF EXISTS {twin.sql} CASCADE"

    def making_plain(self, twin: Table, name: str) -> str:
        return f"ALTER TABLE {twin.sql} ALTER {quote(name)} DROP EXPRESSION"

    def native_drift(self, before: Table, table: Table, twin: Table) -> Iterator[Mismatch]:
        return drift.since(before, table, twin)

    def name_clash(self, table: Table, twins: Iterable[Table]) -> Mismatch | None:
        for whole in twins:
            schema = whole.schema if table.name == table.bare_name else table.schema
            if whole.is_partitioned and (store := f"{quote(schema)}.{quote(table.bare_name)}") in whole.stores:
                text = f"The source's table {table.name!r} is a partition of {whole.name!r} in {self.database}."
                return Mismatch(table.name, text, f"ALTER TABLE {whole.sql} DETACH PARTITION {store}", stops=True)
        return None

    def _column_type(self, source: SqlReader, table: Table, name: str) -> str:
        if self.is_alike(source):
            return table.columns[name].type
        return _referred_type(source, table, name) or _own_type(source, table, name)


def _as_many_as_can(target: PostgresReader, statements: Sequence[Statement]) -> dict[Statement, str]:
    """One may need another that comes later, so those that fail are tried again while that helps."""
    failed: dict[Statement, str] = {}
    for statement in statements:
        try:
            with target.attempting():
                target.run(f"{statement.sql}; RELEASE attempt")
        except (Refused, CastFailed) as error:
            is_there = isinstance(error, Refused) and error.code in _ALREADY_THERE
            if not (is_there and statement.title and not statement.otherwise):
                failed[statement] = error.reason if isinstance(error, Refused) else str(error)
    return _as_many_as_can(target, list(failed)) if 0 < len(failed) < len(statements) else failed


def _translated(source: SqlReader, tables: Sequence[Table], left_out: list[str]) -> Iterator[Statement]:
    types = {table.name: {name: _own_type(source, table, name) for name in table.columns} for table in tables}
    if any("citext" in own.values() for own in types.values()):
        yield _CITEXT
    for table in tables:
        if long := [name for name in (table.name, *table.columns) if len(name.encode()) > _LONGEST_NAME]:
            raise UsageError(f"PostgreSQL would cut the name {long[0]!r} to 63 bytes; rename it, or use --exclude.")
        own = {name: _referred_type(source, table, name) or kind for name, kind in types[table.name].items()}
        if source.is_auto_numbered(table) and own[key := table.primary_key[0]] == "bigint":
            own[key] += " GENERATED BY DEFAULT AS IDENTITY"
        yield Statement(portable.create_table(table, own))
        change = f"ALTER TABLE {quote(table.name)}"
        for name, column in table.columns.items():
            if default := portable.default_of(source.types, table, column, left_out):
                default = f"'{default}'" if own[name] == "boolean" and default.isdigit() else default
                yield Statement(
                    f"{change} ALTER {quote(name)} SET DEFAULT {default}", f"DEFAULT {default} of {table.name}.{name}"
                )
        for check in table.checks:
            if is_portable(check, table.columns):
                yield Statement(
                    f"{change} ADD CHECK ({in_standard_sql(check, table.columns)})",
                    f"CHECK ({check}) of {table.name}",
                )
            else:
                left_out.append(f"CHECK ({check}) of {table.name}")
        yield from portable.create_indexes(table, left_out)
    for table in tables:
        yield from (
            Statement(f"ALTER TABLE {quote(table.name)} ADD {portable.foreign_key(key)}") for key in table.foreign_keys
        )


def _referred_type(source: SqlReader, table: Table, name: str, seen: tuple[object, ...] = ()) -> str | None:
    """A foreign key needs the type of the column that it refers to."""
    for key in table.foreign_keys:
        parent, theirs = source.tables().get(key.parent), dict(zip(key.columns, key.parent_columns)).get(name)
        if parent and theirs and theirs in parent.columns and (parent.name, theirs) not in seen:
            further = _referred_type(source, parent, theirs, (*seen, (parent.name, theirs)))
            return further or _own_type(source, parent, theirs)
    return None


def _own_type(source: SqlReader, table: Table, name: str) -> str:
    return TYPES.native(source.portable_type(table, table.columns[name]))
