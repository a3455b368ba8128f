"""The ways in which a target's table cannot take the source's rows."""

from collections.abc import Iterable, Iterator, Sequence

from restante.connectors.sql import portable
from restante.connectors.sql.expressions import plain_tokens
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Column, Table, find_name, listed
from restante.connectors.sql.schema_editor import Additions, Mismatch, NewColumn, SchemaEditor
from restante.topology.databases import quote


def twins_of(table: Table, twin: Table) -> dict[str, Column]:
    """The target's columns, by the source's names."""
    found = {name: find_name(name, twin.columns) for name in table.columns}
    return {name: twin.columns[other] for name, other in found.items() if other is not None}


def keys_of(source: SqlReader, table: Table) -> list[tuple[str, ...]]:
    """The primary key, and the unique keys that cannot be NULL. SQLite lets a primary key hold NULLs."""
    keys = [key for key in table.unique_keys if not any(table.columns[name].nullable for name in key)]
    is_usable = table.primary_key and not source.has_nulls(table, table.primary_key)
    return list(dict.fromkeys([table.primary_key, *keys])) if is_usable else keys


def shared_key(
    keys: Sequence[tuple[str, ...]], twins: dict[str, Column], twin: Table, target: SqlReader
) -> tuple[str, ...] | None:
    """The first of the source's keys that is unique at the target too, and has no NULL there.

    It is empty if the source has no key, and None if no key will do.
    """
    theirs = list(map(set, twin.unique_keys))
    written = {name: column.name for name, column in twins.items() if not column.generated}
    unique = (key for key in keys if set(map(written.get, key)) in theirs)
    return (
        next((key for key in unique if not target.has_nulls(twin, [written[name] for name in key])), None)
        if keys
        else ()
    )


def anew(table: Table, twin: Table, text: str, editor: SchemaEditor) -> Mismatch:
    text = f"{text} The table has to be made and filled anew."
    return Mismatch(table.name, text, editor.dropping(twin), erases=True)


def of_table(
    table: Table,
    twin: Table,
    keys: Sequence[tuple[str, ...]],
    target: SqlReader,
    editor: SchemaEditor,
    *,
    is_alike: bool,
) -> Iterator[Mismatch]:
    twins, start = twins_of(table, twin), f"The table {twin.name!r} of {target.database}"
    others = [name for name in twin.columns if find_name(name, table.columns) is None]
    renamed = {new: old for new, old in zip(table.primary_key, twin.primary_key) if new not in twins and old in others}
    for new, old in renamed.items():
        statement = f"ALTER TABLE {twin.sql} RENAME {quote(old)} TO {quote(new)}"
        yield Mismatch(
            table.name, f"{start} has the key column {old!r}, where the source has {new!r}.", statement, stops=True
        )
    missing = [name for name, own in table.columns.items() if name not in {*twins, *renamed} and not own.generated]
    for name in missing:
        additions, is_key = (
            Additions(columns=[NewColumn(table, name, twin)]),
            not twins or any(name in key for key in keys[:1]),
        )
        yield Mismatch(table.name, f"{start} lacks the source's column {name!r}.", "", True, additions, is_key)
    if shared_key(keys, twins, twin, target) is None and set(keys[0]) <= twins.keys():
        statement = f"CREATE UNIQUE INDEX {portable.other_name(twin, str(keys[0]))} ON {twin.sql} ({listed(keys[0])})"
        text = f"{start} needs a primary key or unique index on ({', '.join(keys[0])})."
        if target.has_nulls(twin, [twins[name].name for name in keys[0]]):
            text = f"{start} has rows without the key ({', '.join(keys[0])})."
            yield anew(table, twin, text, editor)._replace(stops=True)
        else:
            yield Mismatch(table.name, text, statement, stops=True)
    for name, column in twins.items():
        own = table.columns[name]
        if column.generated and not (own.generated and (not is_alike or computes_alike(own, column))):
            text = f"{start} generates its column {column.name!r} otherwise than the source; make it a plain column."
            yield Mismatch(table.name, text, editor.making_plain(twin, name), stops=True)


def computes_alike(one: Column, other: Column) -> bool:
    ours, theirs = (plain_tokens(column.default or "") for column in (one, other))
    return ours in (theirs, ["(", *theirs, ")"]) or ["(", *ours, ")"] == theirs


def of_missing(table: Table, theirs: Iterable[Table], editor: SchemaEditor) -> Mismatch:
    if clash := editor.name_clash(table, theirs):
        return clash
    text = f"{editor.database} has no table {table.name!r}; make it, as --create does, or leave it out with --exclude."
    return Mismatch(table.name, text, "", True, Additions([table]), stops=True)
