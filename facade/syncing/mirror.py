"""The topology of a `sync`: a class for each table, with its foreign keys as parents."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from restante.connectors.sql.dialect import dialect_of
from restante.connectors.sql.schema import ForeignKey, Table, tag
from restante.topology.app import Topology
from restante.topology.classes import MAX_NAME_BYTES, MessageClass
from restante.topology.databases import Database, parse_database
from restante.topology.names import fingerprint, slug
from restante.topology.tables import KEYLESS_FIELDS, Derived, Extra, Join, Mirror, TableMapping

SOURCE, TARGET = "source", "target"


class Twin(msgspec.Struct):
    """The target's table."""

    types: dict[str, str] = {}  # by the source's name for the column
    constraints: list[str] | None = None  # their meanings; None for a twin that is about to be made
    oid: int = 0
    version: str = ""  # changes with what may have changed its rows
    may_merge: bool = False  # it has no key, and may store one row for two that the source keeps apart


class Baseline(msgspec.Struct):
    """A table as both ends had it when they last agreed."""

    table: Table
    twin: Twin = msgspec.field(default_factory=Twin)


class Excluded(msgspec.Struct):
    """A table that is to stay out, as it was last seen."""

    given: str  # to --exclude
    name: str
    schema: str
    oid: int  # 0 if it has gone, or is only guessed to be in the table of that name
    columns: list[str]
    is_held: bool = False  # under a name that is chosen


class Spec(msgspec.Struct):
    """All that decides the topology, so that every process builds the same one."""

    name: str
    source: str
    target: str
    tables: dict[str, Table] = {}
    keys: dict[str, tuple[str, ...]] = {}  # empty for a table that has none
    unwritten: dict[str, list[str]] = {}  # columns that the target generates, or lacks as yet
    folded: dict[str, list[str]] = {}  # key columns that both sides compare without case
    follows: bool = False
    catches_up: bool = False  # and then exits
    workers: int | None = None
    all_schemas: bool = False
    extra: Extra = Extra.COUNT
    triggers: str = ""  # the target's: skip or fire
    skipped: list[str] = []  # tables that a repair has found equal
    named: list[str] = []  # by --table and --exclude
    excluded: list[Excluded] = []
    unchosen: list[str] = []
    twins: dict[str, Twin] = {}
    target_rules: str = ""  # a digest of its keys and triggers, which workers read once
    mended: dict[str, int] = {}  # by table: counts what has been done to it that takes a comparison to make good
    problems: list[str] = []
    behind: dict[str, Baseline] = {}  # the tables that those are about
    capture: str = ""  # the kind that was asked for, if any

    def twin_of(self, name: str) -> Twin:
        """Release 0.1 kept none."""
        return self.twins.get(name) or Twin(constraints=[])

    def baselines(self) -> dict[str, Baseline]:
        agreed = {name: Baseline(table, self.twin_of(name)) for name, table in self.tables.items()}
        return agreed | self.behind

    def expecting(self, tables: Iterable[Table]) -> "Spec":
        """Notes tables that are about to be made or to get columns, which the source may lose again at once."""
        baselines, behind = self.baselines(), dict(self.behind)
        for table in tables:
            old = baselines.get(table.name, Baseline(table))
            behind[table.name] = msgspec.structs.replace(
                old, table=msgspec.structs.replace(old.table, columns=table.columns | old.table.columns)
            )
        return msgspec.structs.replace(self, behind=behind)

    def mending(self, tables: Iterable[str]) -> "Spec":
        return msgspec.structs.replace(
            self, mended=self.mended | {name: self.mended.get(name, 0) + 1 for name in tables}
        )


def databases(source: Database, target: Database, *, all_schemas: bool) -> tuple[Database, Database]:
    return replace(source, all_schemas=all_schemas), replace(target, all_schemas=all_schemas and target.has_schemas)


def build(plain: Mapping[str, Any], data_dir: str) -> Topology:
    spec = msgspec.convert(plain, Spec)
    # No filter will ever ask which rows were copied, and with any retention their keys are not kept.
    app = Topology(spec.name, data_dir=Path(data_dir), retention=86_400)
    source = app.source(SOURCE, database=spec.source)
    target = app.receiver(TARGET, database=spec.target, workers=spec.workers)
    source.database, target.database = databases(
        *map(parse_database, (spec.source, spec.target)), all_schemas=spec.all_schemas
    )
    source.has_outbox, source.problems, source.stops_once_drained = False, spec.problems, spec.catches_up
    source.capture = spec.capture
    for table in spec.tables.values():
        mapping = _Class(spec, table, source.database).declare(app, target.database)
        source.tables[mapping.message_class.name] = target.tables[mapping.message_class.name] = mapping
    if spec.tables:
        app.route(source, target)
    return app


def shapes(app: Topology) -> dict[str, object]:
    """By class: all that gives its stored messages their meaning."""
    return {
        name: (
            [field.name for field in own.message_class.fields.values()],
            own.message_class.key,
            own.derived,
            [(link.fields, link.parent) for link in own.message_class.links],
            own.mirror and own.mirror.source_types,
        )
        for name, own in app.sources[SOURCE].tables.items()
    }


def _plain_name(name: str, longest: int = MAX_NAME_BYTES) -> str:
    """The name itself, if a class or field may be called that."""
    if name and name.isprintable() and not re.search(r'["\\]', name) and len(name.encode()) <= longest:
        return name
    return f"{slug(name, '_')[:60]}_{fingerprint(ascii(name).encode(), 4)}"


class _Class:
    """Builds the message class of one table."""

    def __init__(self, spec: Spec, table: Table, source: Database) -> None:
        self._source = source
        self._spec = spec
        self._table = table
        stored = [name for name in table.columns if name not in spec.unwritten[table.name]]
        self._attributes = {name: f"c{at}" for at, name in enumerate(stored)}
        self._derived: dict[str, Derived] = {}
        self._parents: dict[tuple[str, ...], str] = {}

    def _field(self, wanted: Derived, *, anew: bool = False) -> str:
        if wanted.column in self._attributes and not (anew or wanted.folded or wanted.join):
            return self._attributes[wanted.column]
        self._derived[attribute := f"d{len(self._derived)}"] = wanted
        return attribute

    def _link(self, key: ForeignKey) -> None:
        spec = self._spec
        parent, parent_key = spec.tables.get(key.parent), spec.keys.get(key.parent)
        if not parent or not parent_key or not set(key.parent_columns) <= parent.columns.keys():
            return
        own, folded = dict(zip(key.parent_columns, key.columns)), spec.folded[parent.name]
        types = dialect_of(self._source).types()
        is_direct = own.keys() == set(parent_key) and all(
            not parent.columns[up].collation and types.compares_alike(self._table.columns[down], parent.columns[up])
            for up, down in own.items()
        )
        if is_direct:
            # A row of a table with no key is removed by a message with its values, which must wait for no parent.
            fields = tuple(self._field(Derived(own[up]), anew=not spec.keys[self._table.name]) for up in parent_key)
            if fields in self._parents:  # the same columns refer to two tables
                fields = tuple(self._field(Derived(own[up]), anew=True) for up in parent_key)
        else:  # only the database knows which row is meant
            join = Join(key.columns, key.parent, key.parent_columns)
            fields = tuple(self._field(Derived(up, up in folded, join)) for up in parent_key)
        self._parents[fields] = _plain_name(parent.name)

    def declare(self, app: Topology, target: Database) -> TableMapping:
        spec, table = self._spec, self._table
        key = tuple(self._field(Derived(name, name in spec.folded[table.name])) for name in spec.keys[table.name])
        for foreign_key in table.foreign_keys:
            self._link(foreign_key)
        hidden = [*self._derived, *(() if key else KEYLESS_FIELDS)]
        names = {attribute: _plain_name(column, 1000) for column, attribute in self._attributes.items()}
        names |= {attribute: f"(restante {attribute})" for attribute in hidden}
        cls = msgspec.defstruct("Row", [(attribute, Any) for attribute in names], rename=names, gc=False)
        app.message(key=key or KEYLESS_FIELDS[0], parents=self._parents, name=_plain_name(table.name))(cls)
        declared: MessageClass = app.message_class(cls)
        declared.is_row = True
        types = {name: column.type for name, column in table.columns.items()}
        twin = spec.twin_of(table.name)
        stamp = tag(types, self._derived, twin.types, twin.version, spec.mended.get(table.name), str(spec.extra))
        is_alike = self._source.dialect == target.dialect
        oids = table.oids if spec.excluded else frozenset()
        has_lookalike = any(each.oid and each.columns == list(table.columns) for each in spec.excluded)
        skips = spec.triggers == "skip"
        return TableMapping(
            declared,
            table.name,
            renamed={attribute: column for column, attribute in self._attributes.items()},
            ignored=tuple(spec.unwritten[table.name]),
            derived=self._derived,
            is_keyless=not key,
            is_followed=spec.follows,
            is_copied=table.name not in spec.skipped,
            mirror=Mirror(
                target, types, is_alike, spec.extra, skips, stamp, oids, has_lookalike, twin.oid, twin.may_merge
            ),
        )
