"""Keeps a source's mappings bound to its tables while those change. Only one that no longer fits is held."""

from collections.abc import Mapping

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.capture.base import Capture, label_of
from restante.connectors.sql.capture.table_rows import TableRows
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Table, Version, find_name
from restante.connectors.sql.table_reader import TableReader
from restante.runtime.faults.logs import log
from restante.runtime.messages.codec import Codecs
from restante.topology.errors import TopologyError
from restante.topology.lineage import Lineage
from restante.topology.tables import CaptureKind, Join, TableMapping


def bind(
    mapping: TableMapping, others: Mapping[str, TableMapping], tables: dict[str, Table], reader: SqlReader
) -> BoundTable:
    table = tables.get(find_name(mapping.table, tables) or "")
    if mirror := mapping.mirror:
        joins = [field for field in mapping.derived.values() if field.join]
        wanted = [
            (field.join.parent, name)
            for field in joins
            if field.join
            for name in (field.column, *field.join.parent_columns)
        ]
        if (
            not table
            or (mirror.source_oids and not table.oids <= mirror.source_oids)
            or {name: column.type for name, column in table.columns.items()} != mirror.source_types
            or not all(parent in tables and name in tables[parent].columns for parent, name in wanted)
            or not (mapping.is_keyless or set(mapping.key) in map(set, table.unique_keys))
        ):
            raise TopologyError(f"The table {mapping.table!r} has been altered since this sync looked at it.")
    elif table:
        mapped = {find_name(other.table, tables) for other in others.values()}
        if heirs := [name for name in table.heirs if name not in mapped]:
            raise TopologyError(
                f"The table {heirs[0]!r} inherits from {table.name!r}, and has rows and keys of its own; "
                "give it a class and a table() too."
            )
    return BoundTable(mapping, tables, reader).for_reading()


class SourceTables:
    def __init__(
        self, reader: SqlReader, capture: Capture | None, mappings: Mapping[str, TableMapping], codecs: Codecs
    ) -> None:
        self._reader = reader
        self._capture = capture
        self._codecs = codecs
        self.lineage = Lineage(codecs.app)
        self.mappings = {name: mappings[name] for name in sorted(mappings, key=self.lineage.depth)}
        self._tables: dict[str, Table] | None = None
        self._state: object = None  # of the capture, when it was last mended
        self.readable: dict[str, TableRows] = {}  # by class, parents first
        self.seen: dict[str, Table] | None = None  # the schema for which `versions` hold
        self.held: dict[str, str] = {}  # by class, why the others cannot be read
        self.versions: dict[str, Version] = {}
        self._followed: set[str] = set()  # the classes whose tables have had their triggers in this run
        self.labels: dict[str, str] = {}  # the class that each label in the log stands for

    def bound(self) -> tuple[dict[str, TableRows], dict[str, str]]:
        """The tables as they are now, whatever their triggers, and why the others cannot be read."""
        reader, tables, readable, held = self._reader, self._reader.tables(), {}, {}
        for name, mapping in self.mappings.items():
            try:
                table = TableReader(reader, bind(mapping, self.mappings, tables, reader), tables)
                readable[name] = TableRows(table, self._codecs[name])
            except TopologyError as error:
                held[name] = str(error)
        return readable, held

    def _capturable(self, capture: Capture) -> tuple[dict[str, TableRows], dict[str, str]]:
        """Also holds a table that the capture refuses, and one that has lost its triggers: where oids are not stable,
        that may be an excluded one."""
        readable, held = self.bound()
        for name, rows in list(readable.items()):
            mirror, table = rows.mapping.mirror, rows.table.bound.table
            if mirror and mirror.has_lookalike and name in self._followed and capture.has_left(table):
                held[name] = (
                    f"The table {table.name!r} has been replaced, perhaps by an excluded one. "
                    "If this lasts, start the sync again."
                )
                del readable[name]
        refusals = capture.follow([rows.table.bound for rows in readable.values()])
        for name, rows in list(readable.items()):
            if refusal := refusals.get(rows.table.bound.table.name):
                held[name] = refusal
                del readable[name]
        return readable, held

    def referring_by_value(self, name: str) -> list[tuple[TableRows, Join]]:
        """The tables that refer to other columns of this one than its key, or to a key that ignores case.

        When a row here gets another key, their rows get another parent although no trigger fires for them.
        """
        parent, bound = self.mappings[name], self.readable[name].table.bound
        is_loose = any(bound.table.columns[each].collation and not bound.is_folded(each) for each in bound.key)
        return [
            (child, join)
            for child in filter(None, map(self.readable.get, self.lineage.children(name)))
            for join in {field.join for field in child.mapping.derived.values()}
            if join and join.parent == parent.table and (is_loose or set(join.parent_columns) != set(parent.key))
        ]

    def refresh(self) -> bool:
        """Mends the triggers if need be. Returns whether anything may have changed."""
        reader, capture = self._reader, self._capture
        with reader.reading(is_patient=not capture):
            if reader.tables() is self._tables and (not capture or capture.state() == self._state):
                return False
            if not capture:
                self.readable, self.held = self.bound()
                return True
            capture.follow([rows.table.bound for rows in self.bound()[0].values()])
        capture.provide_log()
        with reader.reading(is_patient=False):
            readable, held = self._capturable(capture)
            steps = capture.steps([rows.table.bound for rows in readable.values()])
        problems = capture.try_to_apply([step for step in steps if step.is_needed or not held])
        with reader.reading(is_patient=False):
            state = capture.state()
            tables, (readable, held) = reader.tables(), self._capturable(capture)
            bounds = {name: rows.table.bound for name, rows in readable.items()}
            steps, versions = capture.steps(list(bounds.values())), capture.versions(list(bounds.values()))
        is_settled = not any(step.is_needed or not held for step in steps)
        lacking = {step.table for step in steps if step.is_needed}
        for name, bound in bounds.items():
            if (table := bound.table.name) in lacking:
                awaited = "its capture triggers" if capture.kind == CaptureKind.TRIGGERS else "its place in the log"
                held[name] = f"The table {table!r} waits for {awaited}. {problems.get(table, '')}".strip()
                del readable[name]
        self._tables, self.readable, self.held = tables if is_settled else None, readable, held
        self._state = state
        if readable and not (self._followed or any(mapping.mirror for mapping in self.mappings.values())):
            log.info("%s: %s", reader.database, capture.description())  # a sync says so itself
        self._followed |= readable.keys()
        self.seen = tables
        self.versions = {name: versions[bounds[name].table.name] for name in readable}
        self.labels |= {label_of(bound): name for name, bound in bounds.items()}
        return True
