"""Keeps the rows of an excluded table out when a migration brings them under a name that is chosen."""

import re
import shlex

from msgspec.structs import replace

from restante.connectors.sql.capture.base import Capture
from restante.connectors.sql.dialect import dialect_of
from restante.connectors.sql.schema import Table, find_name
from restante.connectors.sql.schema_editor import Mismatch
from restante.syncing.choice import Choice, named
from restante.syncing.mirror import Excluded, Spec


class Exclusions:
    """`earlier` is the spec of a pair that is being followed."""

    def __init__(self, choice: Choice, tables: dict[str, Table], earlier: Spec | None, capture: Capture) -> None:
        self._capture = capture
        self._has_stable_oids = dialect_of(capture.reader.database).has_stable_oids
        self._choice = choice
        self._tables = tables
        self._copied = {name: each.table for name, each in earlier.baselines().items()} if earlier else {}
        self._seen = {*self._copied, *(earlier.unchosen if earlier else ())}
        self._known = [each for each in (earlier.excluded if earlier else ()) if each.given in choice.without]
        asked_for = {own for name in choice.only if not name.endswith("*") for own in named(name, tables)}
        others = (table for name, table in choice.of(tables).items() if name not in asked_for)
        self.held = {table.name: found for table in others if (found := self._found_in(table) or self._guess(table))}

    def mismatch(self, name: str) -> Mismatch:
        choosing = "--table '*' " * (not self._choice.only) + f"--table {shlex.quote(name)}"
        text = (
            f"The source's table {name!r} may have the rows of one that was excluded as {self.held[name][0].given!r}. "
            f"To keep it out, add --exclude {shlex.quote(name)}. To copy it, add {choosing}."
        )
        return Mismatch(name, text, stops=True)

    def remembered(self) -> list[Excluded]:
        """A name that stands for no table any more is kept for the sake of its columns."""
        remembered = [each for found in self.held.values() for each in found]
        for given in self._choice.without:
            tables = map(self._tables.__getitem__, named(given, self._tables))
            present = [
                Excluded(given, own.name, own.schema, oid, list(own.columns)) for own in tables for oid in own.oids
            ]
            earlier = (each for each in self._known if each.given == given and not each.is_held)
            remembered += present or [replace(each, oid=0) for each in earlier]
        return remembered

    def _found_in(self, table: Table) -> list[Excluded]:
        """The excluded tables that this one now is, or has as partitions."""
        copied, found = self._copied.get(find_name(table.name, self._copied) or ""), []
        new, is_stable = table.oids.difference(copied.oids if copied else ()), self._has_stable_oids
        for each in (each for each in self._known if each.oid):
            if self._is_swapped_in(each, table, copied) if copied and not is_stable else each.oid in new:
                found.append(replace(each, name=table.name, oid=each.oid if is_stable else table.oid, is_held=True))
            elif each.name == table.name and table.oid in new:  # it was held already, and has been numbered anew
                found.append(replace(each, oid=table.oid))
        return found

    def _is_swapped_in(self, excluded: Excluded, table: Table, copied: Table) -> bool:
        """Whether the excluded table has been given a copied one's name, in a database whose oids cannot tell."""
        namesake = self._tables.get(excluded.name)
        if namesake and namesake is not table and namesake.oid == excluded.oid and table.oid != copied.oid:
            return False  # it has stayed where it was, and this one is a rebuild
        has_its_oid = table.oid == excluded.oid and _share(table, excluded) >= 1 / 2
        return (has_its_oid or namesake is table or _resembles(table, excluded)) and self._capture.has_left(table)

    def _guess(self, table: Table) -> list[Excluded]:
        for each in () if find_name(table.name, self._seen) else self._known:
            if self._is_lost(each) or (each.name == table.name if each.is_held else _resembles(table, each)):
                return [replace(each, name=table.name, oid=0, is_held=True)]
        return []

    def _is_lost(self, excluded: Excluded) -> bool:
        """Whether it has just gone, so that any new table may be its successor. Under a pattern that is routine."""
        if not excluded.oid or excluded.name in self._tables or excluded.given.endswith("*"):
            return False
        return not self._has_stable_oids or not any(excluded.oid in table.oids for table in self._tables.values())


def _share(table: Table, excluded: Excluded) -> float:
    """The share of the excluded table's columns that this one has too."""
    return len(table.columns.keys() & excluded.columns) / (len(excluded.columns) or 1)


def _resembles(table: Table, excluded: Excluded) -> bool:
    """Whether the table looks like a copy of the excluded one, such as a migration or a backup makes."""
    if table.schema != excluded.schema and excluded.given.endswith("*"):  # such as another tenant's
        return False
    if re.search(f"(?i)(?<![a-z]){re.escape(excluded.name.rpartition('.')[2])}(?![a-z])", table.name):
        return _share(table, excluded) >= 1 / 2
    return 3 * len(table.columns.keys() & excluded.columns) >= 2 * len({*table.columns, *excluded.columns})
