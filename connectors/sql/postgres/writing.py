"""The statements that write a table's rows in PostgreSQL."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from restante.connectors.sql.bound_table import BoundTable
from restante.connectors.sql.postgres import values
from restante.connectors.sql.postgres.quoting import exactly, whole_row
from restante.connectors.sql.references import ReferringColumn
from restante.connectors.sql.schema import listed
from restante.connectors.sql.upserts import on_conflict, updated_columns
from restante.runtime.ports.target import Row
from restante.topology.databases import quote
from restante.topology.versioning import Measure

_COMPARED_AS: dict[str, str] = {Measure.NUMBER: "numeric", Measure.INSTANT: "timestamptz", Measure.DAY: "date"}


def storable(bound: BoundTable, names: Sequence[str], rows: Sequence[Row]) -> list[Any]:
    columns = [bound.table.columns[name] for name in names]
    return values.storable(bound.table.name, columns, rows, list(map(bound.is_like_source, columns)))


def always_identities(bound: BoundTable) -> list[str]:
    """The columns, other than the key, that an UPDATE may not name."""
    return [name for name in bound.columns if bound.table.columns[name].is_always_identity and name not in bound.key]


class Move(NamedTuple):
    """A referring column that was given a passing value together with its parent's. The values are SQL."""

    column: str
    passing: str
    own: str


class Writes:
    """Collects writes into one statement. Foreign keys are checked when it ends, even those that cannot be deferred."""

    def __init__(self) -> None:
        self.parameters: list[str] = []
        self._parts: list[str] = []

    @property
    def sql(self) -> str:
        if len(self._parts) == 1:
            return self._parts[0]
        return f"WITH {', '.join(f'restante_{at} AS ({part})' for at, part in enumerate(self._parts))} SELECT"

    def given(self, bound: BoundTable, names: Sequence[str], rows: Sequence[Row]) -> tuple[str, list[str]]:
        """SQL for the rows, and for each value. The limit tells the planner how many they are."""
        source, terms = values.given([bound.table.columns[name] for name in names], len(self.parameters) + 1)
        self.parameters += values.parameters(storable(bound, names, rows))
        return f"(SELECT * FROM {source} LIMIT {len(rows)}) AS given", terms

    def upsert(
        self, bound: BoundTable, rows: Sequence[Row], also: Sequence[str], *, takes_over: bool = False
    ) -> "Writes":
        (source, terms), updated = self.given(bound, bound.columns, rows), [*updated_columns(bound), *also]
        insert = (
            f"INSERT INTO {bound.table.sql} AS t ({listed(bound.columns)}) OVERRIDING SYSTEM VALUE SELECT "
            f"{', '.join(terms)}"
        )
        if bound.has_arbiter:
            names = [quote(name) for name in bound.clashing_key if not takes_over]
            same = [f"{exactly(f't.{name}')} = {exactly(f'excluded.{name}')}" for name in names]
            only_if = [*same, *_is_not_newer(bound, f"excluded.{quote(bound.version or '')}")]
            self._parts.append(f"{insert} FROM {source} {on_conflict(bound, updated, only_if)}")
            return self
        # Both see the table as it was, and no other worker has these keys.
        term_of = dict(zip(bound.columns, terms))
        is_same = f"({listed(bound.key, 't.')}) = ({', '.join(map(term_of.__getitem__, bound.key))})"
        if assignments := ", ".join(f"{quote(name)} = {term_of[name]}" for name in updated):
            where = " AND ".join([is_same, *_is_not_newer(bound, term_of.get(bound.version or "", ""))])
            self._parts.append(f"UPDATE {bound.rows} AS t SET {assignments} FROM {source} WHERE {where}")
        self._parts.append(f"{insert} FROM {source} WHERE NOT EXISTS (SELECT FROM {bound.rows} AS t WHERE {is_same})")
        return self

    def delete(self, bound: BoundTable, keys: Sequence[Row], moves: Sequence[Move] = ()) -> "Writes":
        self._parts.append(f"DELETE FROM {bound.rows} AS t WHERE {self._matching(bound, keys, moves)}")
        return self

    def update(self, bound: BoundTable, key: Row, assignment: str) -> "Writes":
        self._parts.append(f"UPDATE {bound.rows} AS t SET {assignment} WHERE {self._matching(bound, [key])}")
        return self

    def take_along(self, bound: BoundTable, key: Row, referring: ReferringColumn, value: str) -> None:
        refers = f"{referring.reference.match} AND {self._matching(bound, [key])}"
        self._parts.append(
            f"UPDATE {referring.bound.rows} AS c SET {quote(referring.column)} = {value} FROM {bound.rows} AS t "
            f"WHERE {refers}"
        )

    def put_back(self, bound: BoundTable, moves: Sequence[Move], spared: Sequence[Row]) -> None:
        """One statement can write a row only once, so those that it upserts or deletes are spared, by their keys."""
        columns = dict.fromkeys(move.column for move in moves)
        assignments = ", ".join(f"{quote(name)} = {_unmoved(name, moves)}" for name in columns)
        is_moved = " OR ".join(f"{quote(move.column)} = {move.passing}" for move in moves)
        is_spared = f"coalesce({self._matching(bound, spared, moves)}, false)" if spared else "false"
        self._parts.append(f"UPDATE {bound.rows} AS t SET {assignments} WHERE ({is_moved}) AND NOT {is_spared}")

    def _matching(self, bound: BoundTable, keys: Sequence[Row], moves: Sequence[Move] = ()) -> str:
        source, terms = self.given(bound, bound.key, keys)
        own, theirs = ", ".join(_unmoved(name, moves) for name in bound.key), ", ".join(terms)
        typed = {name: f"{term}::{bound.table.columns[name].type}" for term, name in zip(terms, bound.key)}
        if bound.mapping.is_keyless:  # as the column has it, so that 1.5 finds 1.50
            own, theirs = whole_row(own), whole_row(", ".join(typed.values()))
        else:
            own += "".join(f", {exactly(_unmoved(name, moves))}" for name in bound.exact_key)
            theirs += "".join(f", {exactly(typed[name])}" for name in bound.exact_key)
        return f"({own}) IN (SELECT {theirs} FROM {source})"


def _is_not_newer(bound: BoundTable, given: str) -> list[str]:
    """For a row that another transaction writes after its version was read. A lock would not keep out an insert."""
    if not (bound.version and (scale := bound.mapping.message_class.scale)):
        return []
    own, other = (f"({each})::text::{_COMPARED_AS[scale.measure]}" for each in (f"t.{quote(bound.version)}", given))
    return [f"({own} > {other}) IS NOT TRUE"]


def _unmoved(name: str, moves: Sequence[Move]) -> str:
    """SQL for the value that a column of `t` had before it got a passing one."""
    whens = "".join(f" WHEN {move.passing} THEN {move.own}" for move in moves if move.column == name)
    return f"CASE t.{quote(name)}{whens} ELSE t.{quote(name)} END" if whens else f"t.{quote(name)}"
