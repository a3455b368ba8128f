"""Which tables a sync copies."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from restante.connectors.sql.schema import Table, find_name
from restante.topology.errors import UsageError, choices


class Choice(NamedTuple):
    """Of tables, by name. `schema.*` stands for all of a schema, and `*` for all."""

    only: Sequence[str] = ()
    without: Sequence[str] = ()

    @property
    def picks_tables(self) -> bool:
        return bool(self.only) and "*" not in self.only

    def of(self, tables: dict[str, Table]) -> dict[str, Table]:
        only, without = ({own for name in names for own in named(name, tables)} for names in self)
        return {
            name: table for name, table in tables.items() if (not self.only or name in only) and name not in without
        }

    def check(self, tables: dict[str, Table], where: object, known: Collection[str] | None) -> None:
        """`known` are the names that a followed pair has had, whose tables may have gone since."""
        for name in (*self.only, *self.without):
            if not named(name, tables) and name not in (known or ()):
                raise UsageError(
                    f"{where} has no table {name!r} to choose; a partition goes with its table, and views and virtual "
                    f"tables are never copied. {choices(name, tables)}"
                )
        if not self.of(tables) and known is None:
            raise UsageError(f"{where} has no tables to copy; check the URL and the schema.")


def named(name: str, tables: dict[str, Table]) -> list[str]:
    if found := find_name(name, tables):
        return [found]
    return [
        own for own, table in tables.items() if name in (f"{table.schema}.{table.bare_name}", f"{table.schema}.*", "*")
    ]
