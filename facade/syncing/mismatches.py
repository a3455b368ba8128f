"""The ways in which a target's table cannot take the source's rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from restante.connectors.sql import portable
from restante.connectors.sql.orders import NewColumn, Order
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Column, Table, find_name, listed
from restante.topology.databases import quote


class Mismatch(NamedTuple):
    table: str
    text: str
    statement: str = ""  # for the target
    is_additive: bool = False  # so --create may run it
    order: Order | None = None  # to follow the statement, which --create leaves out then
    stops: bool = False  # the table cannot be copied meanwhile
    erases: bool = False  # the statement takes rows away, which the sync brings again
    goes_first: bool = False  # other statements may fail until it has run

    @property
    def is_made(self) -> bool:
        """Whether --create makes a table, column or partition for it."""
        return self.is_additive and self.order is not None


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
    """Empty if the source has none, and None if the target has none of them, with a value in every row."""
    theirs = list(map(set, twin.unique_keys))
    written = {name: column.name for name, column in twins.items() if not column.generated}
    unique = (key for key in keys if set(map(written.get, key)) in theirs)
    return (
        next((key for key in unique if not target.has_nulls(twin, [written[name] for name in key])), None)
        if keys
        else ()
    )


def dropping(twin: Table) -> str:
    """No row of another table goes with it."""
    drop = f"DROP TABLE IF EXISTS {twin.sql}"
    return f"{drop} CASCADE" if twin.schema else f"PRAGMA foreign_keys = OFF; {drop}"


def anew(table: Table, twin: Table, text: str) -> Mismatch:
    return Mismatch(table.name, f"{text} The table has to be made and filled anew.", dropping(twin), erases=True)


def of_table(table: Table, twin: Table, keys: Sequence[tuple[str, ...]], target: SqlReader) -> Iterator[Mismatch]:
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
        order, is_key = Order(columns=[NewColumn(table, name, twin)]), not twins or any(name in key for key in keys[:1])
        yield Mismatch(table.name, f"{start} lacks the source's column {name!r}.", "", True, order, is_key)
    if shared_key(keys, twins, twin, target) is None and set(keys[0]) <= twins.keys():
        statement = f"CREATE UNIQUE INDEX {portable.other_name(twin, str(keys[0]))} ON {twin.sql} ({listed(keys[0])})"
        text = f"{start} needs a primary key or unique index on ({', '.join(keys[0])})."
        if target.has_nulls(twin, [twins[name].name for name in keys[0]]):
            yield anew(table, twin, f"{start} has rows without the key ({', '.join(keys[0])}).")._replace(stops=True)
        else:
            yield Mismatch(table.name, text, statement, stops=True)
    for name, column in twins.items():
        own = table.columns[name]
        if column.generated and not (
            own.generated and (bool(own.base) != bool(column.base) or computes_alike(own, column))
        ):
            text = f"{start} generates its column {column.name!r} otherwise than the source; make it a plain column."
            yield Mismatch(
                table.name,
                text,
                f"ALTER TABLE {twin.sql} ALTER {quote(name)} DROP EXPRESSION" * bool(column.base),
                stops=True,
            )


def computes_alike(one: Column, other: Column) -> bool:
    ours, theirs = (portable.plain_tokens(column.default or "") for column in (one, other))
    return ours in (theirs, ["(", *theirs, ")"]) or ["(", *ours, ")"] == theirs


def of_missing(table: Table, theirs: Iterable[Table], where: object) -> Mismatch:
    for whole in theirs:
        for store in whole.stores if whole.is_partitioned else ():
            if (
                store
                == f"{quote(whole.schema if table.name == table.bare_name else table.schema)}.{quote(table.bare_name)}"
            ):
                text = f"The source's table {table.name!r} is a partition of {whole.name!r} in {where}."
                return Mismatch(table.name, text, f"ALTER TABLE {whole.sql} DETACH PARTITION {store}", stops=True)
    text = f"{where} has no table {table.name!r}; make it, as --create does, or leave it out with --exclude."
    return Mismatch(table.name, text, "", True, Order([table]), stops=True)
