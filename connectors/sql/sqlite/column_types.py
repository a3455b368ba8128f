"""SQLite's column types, to and from the neutral ones.

A declared type only gives a column an affinity: a preference by which SQLite converts what it can, and stores the rest
as it comes.
"""

from collections.abc import Iterator
from typing import NamedTuple

from restante.connectors.sql.column_types import ColumnType, Kind, TypeSystem
from restante.connectors.sql.schema import Column
from restante.topology.databases import quote

NUMBER_AFFINITIES = frozenset({"INTEGER", "REAL", "NUMERIC"})
_KINDS = {"INTEGER": Kind.INTEGER, "REAL": Kind.FLOAT, "NUMERIC": Kind.DECIMAL, "TEXT": Kind.TEXT, "BLOB": Kind.OTHER}
# Any other kind becomes TEXT, the one affinity under which SQLite changes no text.
_NATIVE = {Kind.INTEGER: "INTEGER", Kind.BOOLEAN: "BOOLEAN", Kind.FLOAT: "REAL", Kind.BYTES: "BLOB"}
_EXACT_DIGITS = 15  # of a decimal that is stored as a float


def affinity(declared: str) -> str:
    """Applies the five rules of SQLite's documentation, in their order."""
    rules = (("INTEGER", "INT"), ("TEXT", "CHAR", "CLOB", "TEXT"), ("BLOB", "BLOB"), ("REAL", "REAL", "FLOA", "DOUB"))
    upper = declared.upper()
    if upper in ("", "ANY"):
        return "BLOB"
    return next((name for name, *marks in rules if any(mark in upper for mark in marks)), "NUMERIC")


class SqliteTypes(TypeSystem):
    is_enforced = False

    def neutral(self, column: Column) -> ColumnType:
        return ColumnType(_KINDS[affinity(column.type)])

    def native(self, neutral: ColumnType) -> str:
        if neutral.kind is Kind.DECIMAL and neutral.precision is not None and neutral.precision <= _EXACT_DIGITS:
            return "NUMERIC"
        return _NATIVE.get(neutral.kind, "TEXT")

    def stores_alike(self, one: Column, other: Column) -> bool:
        return affinity(one.type) == affinity(other.type)

    def compares_alike(self, child: Column, parent: Column) -> bool:
        return self.stores_alike(child, parent) or {affinity(child.type), affinity(parent.type)} <= NUMBER_AFFINITIES

    def has_one_spelling(self, column: Column) -> bool:
        return affinity(column.type) != "BLOB"  # which keeps both 1 and 1.0

    def has_one_key_a_value(self, column: Column) -> bool:
        return True


TYPES = SqliteTypes()


class Candidate(NamedTuple):
    kind: Kind
    condition: str  # SQL that holds for a value which fits the kind exactly


def candidates(column: Column) -> Iterator[Candidate]:
    """The kinds that a column's declared type suggests, the best first."""
    declared, sql, own = column.type.upper(), quote(column.name), affinity(column.type)
    if "BOOL" in declared:
        yield Candidate(Kind.BOOLEAN, f"typeof({sql}) = 'integer' AND {sql} IN (0, 1)")
    if declared == "DATE":
        yield Candidate(Kind.DATE, f"{sql} = date({sql}, '+0 days') AND {sql} >= '0001-'")
    if declared in ("DATE", "DATETIME", "TIMESTAMP"):
        seconds, fraction = f"substr({sql}, 1, 19)", f"substr({sql}, 20)"
        is_fraction = f"{fraction} GLOB '.[0-9]*' AND substr({sql}, 21) NOT GLOB '*[^0-9]*' AND length({fraction}) < 8"
        is_instant = f"{seconds} = datetime({seconds}, '+0 days') AND {sql} >= '0001-' AND typeof({sql}) = 'text'"
        yield Candidate(Kind.TIMESTAMP, f"{is_instant} AND ({fraction} = '' OR {is_fraction})")
    if "BLOB" in declared:
        yield Candidate(Kind.BYTES, f"typeof({sql}) = 'blob'")
    if own != "TEXT":
        # SQLite takes any type that it does not know, such as JSON or UUID, for a kind of number.
        if own == "BLOB" or (own == "NUMERIC" and "NUM" not in declared and "DEC" not in declared):
            yield Candidate(Kind.TEXT, f"typeof({sql}) = 'text'")
        if own in ("INTEGER", "BLOB"):
            yield Candidate(Kind.INTEGER, f"typeof({sql}) = 'integer'")
        yield Candidate(Kind.FLOAT if own == "REAL" else Kind.DECIMAL, f"typeof({sql}) IN ('integer', 'real')")
        yield Candidate(Kind.BYTES, f"typeof({sql}) = 'blob'")
