"""Which tables a sync copies, and how one that is excluded stays out when it gets another name."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from restante.connectors.schema import Table, find_name, tag
from restante.syncing.mirror import Excluded, Spec
from restante.topology.errors import UsageError, choices


class Choice(NamedTuple):
    """Of tables, by name. `schema.*` stands for all of a schema, and `*` for all."""

    only: Sequence[str] = ()
    without: Sequence[str] = ()

    @property
    def picks_tables(self) -> bool:
        return bool(self.only) and "*" not in self.only

    def of(self, tables: dict[str, Table]) -> dict[str, Table]:
        only, without = ({own for name in names for own in _named(name, tables)} for names in self)
        return {
            name: table for name, table in tables.items() if (not self.only or name in only) and name not in without
        }

    def check(self, tables: dict[str, Table], where: object, known: Collection[str] | None) -> None:
        """`known` are the names that a followed pair has had, whose tables may have gone since."""
        for name in (*self.only, *self.without):
            if not _named(name, tables) and name not in (known or ()):
                raise UsageError(f"{where} has no table {name!r}. {choices(name, tables)}")
        if not self.of(tables) and known is None:
            raise UsageError(f"{where} has no tables to copy; check the URL and the schema.")


class Exclusions:
    """`earlier` is the spec of a pair that is being followed."""

    def __init__(self, choice: Choice, tables: dict[str, Table], earlier: Spec | None) -> None:
        self._choice = choice
        self._tables = tables
        self._copied = {name: each.table for name, each in earlier.baselines().items()} if earlier else {}
        self._likenesses = earlier.excluded if earlier else {}
        self._known = [each for each in (earlier.excluded_tables if earlier else ()) if each.given in choice.without]

    def resembled_by(self, table: Table) -> str:
        """For a new table: an excluded name that has gone, or has stood for this table or one with its columns."""
        if table.name in self._copied:
            return ""
        known = ((name, self._likenesses.get(name)) for name in self._choice.without)
        alike = (name for name, own in known if own and (_likeness(table) in own or not _named(name, self._tables)))
        return self._given_for(table) or next(alike, "")

    def renamed_to(self, table: Table) -> str:
        """For a table under a copied one's name: as what it was excluded, unless it is now chosen by that very name."""
        is_replaced = table.name in self._copied and self._copied[table.name].oid != table.oid
        is_named = any(
            find_name(name, self._tables) == table.name or name == _full(table) for name in self._choice.only
        )
        return self._given_for(table) if is_replaced and not is_named else ""

    def _given_for(self, table: Table) -> str:
        return next((each.given for each in self._known if self._is_same(each, table)), "")

    def _is_same(self, excluded: Excluded, table: Table) -> bool:
        if table.schema and table.oid == excluded.oid:
            return True
        if not table.columns.keys() >= set(excluded.columns):  # SQLite gives out an oid again
            return False
        namesake, copied = self._tables.get(excluded.name), self._copied.get(table.name)
        is_vacuumed = namesake and copied and namesake.oid < table.oid < copied.oid
        return table.name == excluded.name or (table.oid == excluded.oid and not is_vacuumed)

    def likenesses(self) -> dict[str, list[str]]:
        return {
            name: sorted({*self._likenesses.get(name, ()), *(_likeness(table) for table in self._under(name))})
            for name in self._choice.without
        }

    def tables(self, held: Sequence[Table]) -> list[Excluded]:
        """Those of the `held` that had been excluded stay so, under their new names."""
        pairs = [(name, table) for name in self._choice.without for table in self._under(name)]
        pairs += [(name, table) for table in held if (name := self._given_for(table))]
        return [Excluded(name, table.name, table.oid, list(table.columns)) for name, table in pairs]

    def _under(self, name: str) -> list[Table]:
        return [self._tables[own] for own in _named(name, self._tables)]


def _named(name: str, tables: dict[str, Table]) -> list[str]:
    if found := find_name(name, tables):
        return [found]
    return [own for own, table in tables.items() if name in (_full(table), f"{table.schema}.*", "*")]


def _full(table: Table) -> str:
    return f"{table.schema}.{table.bare_name}"


def _likeness(table: Table) -> str:
    return tag(table.schema, list(table.columns))
