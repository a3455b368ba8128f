"""The part of a table's definition that is standard SQL, for creating the table in another kind of database."""

import re
from collections.abc import Iterator, Mapping, Sequence

from restante.connectors.sql.column_types import TypeSystem
from restante.connectors.sql.expressions import without_casts
from restante.connectors.sql.schema import Column, ForeignKey, Table, listed, tag
from restante.connectors.sql.schema_editor import Statement
from restante.topology.databases import quote

_LITERAL = re.compile(r"-?\d+(\.\d+)?|'(?:[^']|'')*'|true|false|null|current_timestamp|current_date", re.IGNORECASE)


def foreign_key(key: ForeignKey) -> str:
    return (
        f"FOREIGN KEY ({listed(key.columns)}) REFERENCES {quote(key.parent)} ({listed(key.parent_columns)}) "
        f"ON DELETE {key.on_delete} ON UPDATE {key.on_update}"
    )


def default_of(types: TypeSystem, table: Table, column: Column, left_out: list[str]) -> str | None:
    """The column's default, if it is a plain value. Any other is added to `left_out`."""
    if not column.default:
        return None
    if column.generated:
        left_out.append(f"the expression that generates {table.name}.{column.name}, whose values are copied")
        return None
    if types.is_sequence_default(column):  # the sequence is reported by itself
        return None
    if _LITERAL.fullmatch(plain := without_casts(column.default).strip("() ")):
        return plain
    left_out.append(f"DEFAULT {column.default} of {table.name}.{column.name}")
    return None


def create_table(table: Table, types: Mapping[str, str], clauses: Sequence[str] = ()) -> str:
    """A generated column becomes a plain one, whose values are copied."""
    parts = [f"{quote(name)} {types[name]}{' NOT NULL' * (not each.nullable)}" for name, each in table.columns.items()]
    if table.primary_key:
        parts.append(f"PRIMARY KEY ({listed(table.primary_key)})")
    parts += [f"UNIQUE ({listed(key)})" for key in table.unique_keys if key != table.primary_key]
    return f"CREATE TABLE {quote(table.name)} ({', '.join([*parts, *clauses])})"


def other_name(table: Table, index: str) -> str:
    """For an index whose own name is too long, or is still that of a table which the source has renamed."""
    return f"index_{tag(table.name, index)}"


def create_indexes(table: Table, left_out: list[str]) -> Iterator[Statement]:
    """Each gets its own name, or another if that is taken."""
    for index in table.indexes:
        if index.partial or not index.columns or index.exclusion:
            left_out.append(f"the index {index.name} of {table.name}")
        elif not index.unique:
            other, on = other_name(table, index.name), f"ON {quote(table.name)} ({listed(index.columns)})"
            name = quote(index.name) if len(index.name.encode()) < 64 else quote(other)
            yield Statement(f"CREATE INDEX {name} {on}", otherwise=f"CREATE INDEX {other} {on}")
