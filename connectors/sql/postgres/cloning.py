"""Picks which of a PostgreSQL database's definitions another server needs, and names what it will still lack."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from restante.connectors.sql.postgres import definitions, inventory
from restante.connectors.sql.postgres.published_tables import DEFAULT, FULL, PublishedTables
from restante.connectors.sql.postgres.reader import PostgresReader
from restante.connectors.sql.schema import OWN_TABLE, Table
from restante.connectors.sql.schema_editor import Additions, Script, Statement
from restante.topology.databases import quote

_FIRST_USERS_OID = 16384
_DEPENDENCIES = f"""
SELECT objid, refobjid, refobjsubid, deptype IN ('a', 'i') FROM pg_depend
WHERE objid >= {_FIRST_USERS_OID} AND refobjid >= {_FIRST_USERS_OID}
AND objid NOT IN (SELECT reltoastrelid FROM pg_class)"""
_REACTIONS = """
SELECT oid FROM (SELECT oid, tgrelid FROM pg_trigger UNION ALL SELECT oid, ev_class FROM pg_rewrite)
AS each (oid, relation) WHERE relation = ANY ($1::oid[])"""


class _Definition(NamedTuple):
    oid: int
    title: str
    sql: str
    otherwise: str | None

    def statement(self) -> Statement:
        return Statement(self.sql, "" if self.title.startswith("!") else self.title, self.otherwise or "")


class _Objects:
    """One database's objects, and what each depends on. Use it inside `_spelling`."""

    def __init__(self, reader: PostgresReader) -> None:
        self.reader = reader
        self._published = PublishedTables(reader)
        self._needs, self._parts = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
        self.on_column = defaultdict[tuple[int, int], set[int]](set)
        for oid, other, column, is_part in reader.run(_DEPENDENCIES):
            self._needs[oid].add(other)
            if is_part:
                self._parts[other].add(oid)
                self.on_column[other, column].add(oid)
        tables = reader.run("SELECT oid, relispartition FROM pg_class WHERE relkind IN ('r', 'p')")
        self._tables, self._partitions = (
            {oid for oid, _ in tables},
            {oid for oid, is_partition in tables if is_partition},
        )
        self._indexes = {oid for (oid,) in reader.run("SELECT indexrelid FROM pg_index")}  # a foreign key needs one
        scope = reader.scope()
        listing = f"SELECT objid, pg_describe_object(classid, objid, 0) FROM ({inventory.objects(scope)}) AS each"
        listing += (
            f" UNION ALL SELECT oid, 'schema' FROM ({scope.schemas}) AS each WHERE {scope.is_all} AND oid <> 2200"
        )
        self.rest = {oid: text for oid, text in reader.run(listing) if oid not in self._tables and not _is_own(text)}

    def with_needs(self, oids: Iterable[int]) -> set[int]:
        """These, their parts, and what any of those need, short of other tables."""
        found = set(pending := list(oids))
        while pending:
            oid = pending.pop()
            parts = (each for each in self._parts[oid] if each not in self._tables or each in self._partitions)
            new = {*parts, *(self._needs[oid] - self._tables - self._indexes)} - found
            found |= new
            pending += new
        return found

    def needs_of(self, table: Table) -> set[int]:
        return self._needs[table.oid] - self._tables

    def defined(self, oids: Collection[int], queries: Iterable[str]) -> list[_Definition]:
        rows = (row for query in queries for row in self.reader.run(f"{query} ORDER BY 1, 2", [list(oids)]))
        found = map(self._without_capture, map(_Definition._make, rows))
        return [each for each in found if each.sql and not _is_own(each.title)]

    def _without_capture(self, definition: _Definition) -> _Definition:
        """Capture from the log sets a replica identity, which is not the table's own."""
        if definition.oid not in self._published.relations or not definition.title.startswith(definitions.IDENTITY):
            return definition
        own, start = self._published.own_identity(definition.oid), definition.sql.removesuffix(FULL)
        return definition if start == definition.sql else definition._replace(sql="" if own == DEFAULT else start + own)


def _is_own(title: str) -> bool:
    return bool(re.search(OWN_TABLE, title))


@contextmanager
def _spelling(reader: PostgresReader) -> Iterator[_Objects]:
    """Names in the one schema that is copied are bare, so that they can go to another."""
    with reader.reading():
        scope, ((path,),) = reader.scope(), reader.run("SHOW search_path")
        objects = _Objects(reader)
        reader.run("SELECT set_config('search_path', $1, true)", ["" if scope.is_all else quote(scope.main)])
        yield objects
        reader.run("SELECT set_config('search_path', $1, true)", [path])


def script(source: PostgresReader, target: PostgresReader, additions: Additions) -> Script:
    queries, twins = (*definitions.BEFORE_COLUMNS, *definitions.AFTER_COLUMNS), target.tables().values()
    with _spelling(target) as theirs:
        everything = theirs.with_needs([*theirs.rest, *(table.oid for table in twins)])
        present = {each.title: each.sql for each in theirs.defined(everything, queries)}
        ((role,),) = target.run("SELECT current_user")
    with _spelling(source) as ours:
        seeds = {
            *(table.oid for table in additions.tables),
            *additions.partitions,
            *(ours.rest if additions.has_the_rest else ()),
        }
        columns = []
        for table, name, twin in additions.columns:
            start = f"ALTER TABLE {twin.sql} ADD IF NOT EXISTS"
            found = source.run(definitions.NEW_COLUMN, [table.oid, name, start])  # nothing, if it has gone again
            for number, sql, otherwise in found:
                columns.append(Statement(sql, "", otherwise))
                seeds |= ours.on_column[table.oid, number] | ours.needs_of(table)
        wanted = ours.with_needs(seeds)
        relevant = wanted | ours.with_needs(table.oid for table in additions.chosen)
        before, after = (
            ours.defined(relevant, each) for each in (definitions.BEFORE_COLUMNS, definitions.AFTER_COLUMNS)
        )
        stores = [
            oid for table in (*additions.chosen, *additions.tables) for oid in (table.oid, *table.stores.values())
        ]
        reactions = () if additions.has_triggers else source.run(_REACTIONS, [stores])
        held = {oid: ", without --target-triggers" for (oid,) in reactions}
        unchecked = (each for each in (*before, *after) if re.search(r" CHECK .* NOT VALID$", each.sql, re.DOTALL))
        held |= {each.oid: ", since it is NOT VALID and would refuse old rows" for each in unchecked}
        new = [each.oid for each in before if each.oid in wanted and each.title not in present]
        owners = [owner for (owner,) in source.run(definitions.OWNERS, [new]) if owner != role]

    def statements(found: list[_Definition]) -> list[Statement]:
        # The name of a new table's index may be taken by that of a table which the source has renamed.
        new = (
            each for each in found if each.title not in present or (each.otherwise and present[each.title] != each.sql)
        )
        return [each.statement() for each in new if each.oid in wanted and each.oid not in held]

    made, left_out = [*statements(before), *columns, *statements(after)], []
    planned = {statement.sql for statement in made}
    for each in (*before, *after) if additions.chosen else ():
        if each.sql not in planned and present.get(each.title) != each.sql and not each.sql.startswith("GRANT"):
            reason = ", which the target has in another form" if each.title in present else ""
            left_out.append(each.title.lstrip("!") + held.get(each.oid, reason))
    if additions.chosen:
        known = {each.oid for each in (*before, *after)}
        left_out += [text for oid, text in ours.rest.items() if oid not in known and text != "schema"]
        left_out += [f"the ownership of {owner}: all that is made belongs to {role}" for owner in owners]
    return Script(made, left_out)
