"""The topology of a `sync`: a class for each table, with its foreign keys as parents."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from restante.connectors.schema import Column, ForeignKey, Table
from restante.connectors.sqlite.reflection import affinity
from restante.topology.app import Topology
from restante.topology.classes import MAX_NAME_BYTES, MessageClass
from restante.topology.databases import parse_database
from restante.topology.tables import BAG_FIELDS, Derived, Join, TableMapping

SOURCE, TARGET = "source", "target"
_FAMILIES = {"int2": "int8", "int4": "int8", "varchar": "text"}


class Spec(msgspec.Struct):
    """All that decides the topology, so that every process builds the same one."""

    name: str
    source: str
    target: str
    tables: dict[str, Table]
    keys: dict[str, tuple[str, ...]]  # empty for a table that has none
    unwritten: dict[str, list[str]]  # columns that the target generates
    folded: dict[str, list[str]]  # key columns that both sides compare without case
    empty: list[str]  # tables that the target starts without rows in
    follows: bool
    workers: int | None = None
    copies: bool = True  # a repair reads only the keys that are registered


def build(plain: Mapping[str, Any], data_dir: str) -> Topology:
    spec = msgspec.convert(plain, Spec)
    # No filter will ever ask which rows were copied, and with any retention their keys are not kept.
    app = Topology(spec.name, data_dir=Path(data_dir), retention=86_400)
    source = app.source(SOURCE, database=spec.source)
    target = app.receiver(TARGET, database=spec.target, workers=spec.workers)
    source.has_outbox = False
    for table in spec.tables.values():
        mapping = _Class(spec, table).declare(app)
        source.tables[mapping.message_class.name] = target.tables[mapping.message_class.name] = mapping
    app.route(source, target)
    return app


def _plain_name(name: str, longest: int = MAX_NAME_BYTES) -> str:
    """The name itself, if a class or field may be called that."""
    if name and name.isprintable() and not re.search(r'["\\]', name) and len(name.encode()) <= longest:
        return name
    return (
        f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[:60]}_{hashlib.blake2b(ascii(name).encode(), digest_size=4).hexdigest()}"
    )


def _compares_alike(one: Column, other: Column) -> bool:
    if one.base:
        return _FAMILIES.get(one.base, one.base) == _FAMILIES.get(other.base, other.base) and (
            one.base != "bpchar" or one.modifier == other.modifier
        )
    return affinity(one.type) == affinity(other.type) or {affinity(one.type), affinity(other.type)} <= {
        "INTEGER",
        "NUMERIC",
        "REAL",
    }


class _Class:
    def __init__(self, spec: Spec, table: Table) -> None:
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
        is_direct = own.keys() == set(parent_key) and all(
            not parent.columns[up].collation and _compares_alike(self._table.columns[down], parent.columns[up])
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

    def declare(self, app: Topology) -> TableMapping:
        spec, table = self._spec, self._table
        key = tuple(self._field(Derived(name, name in spec.folded[table.name])) for name in spec.keys[table.name])
        for foreign_key in table.foreign_keys:
            self._link(foreign_key)
        hidden = [*self._derived, *(() if key else BAG_FIELDS)]
        names = {attribute: _plain_name(column, 1000) for column, attribute in self._attributes.items()}
        names |= {attribute: f"(restante {attribute})" for attribute in hidden}
        cls = msgspec.defstruct("Row", [(attribute, Any) for attribute in names], rename=names, gc=False)
        app.message(key=key or BAG_FIELDS[0], parents=self._parents, name=_plain_name(table.name))(cls)
        declared: MessageClass = app.message_class(cls)
        declared.is_row = True
        is_alike = parse_database(spec.source).dialect == parse_database(spec.target).dialect
        return TableMapping(
            declared,
            table.name,
            renamed={attribute: column for column, attribute in self._attributes.items()},
            ignored=tuple(spec.unwritten[table.name]),
            derived=self._derived,
            is_bag=not key,
            is_followed=spec.follows,
            is_copied=spec.copies,
            starts_empty=table.name in spec.empty,
            source_types={name: column.type for name, column in table.columns.items()} if is_alike else {},
        )
