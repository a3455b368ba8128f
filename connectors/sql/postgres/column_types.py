"""PostgreSQL's column types: to and from the neutral ones, and which is wider than which."""

import re
from typing import NamedTuple

from restante.connectors.sql.column_types import ColumnType, Kind, TypeSystem
from restante.connectors.sql.expressions import calls
from restante.connectors.sql.schema import Column

_KINDS = {
    "bool": Kind.BOOLEAN,
    "int2": Kind.INTEGER,
    "int4": Kind.INTEGER,
    "int8": Kind.INTEGER,
    "float4": Kind.FLOAT,
    "float8": Kind.FLOAT,
    "numeric": Kind.DECIMAL,
    "text": Kind.TEXT,
    "varchar": Kind.TEXT,
    "bpchar": Kind.PADDED_TEXT,
    "citext": Kind.CASELESS_TEXT,
    "bytea": Kind.BYTES,
    "date": Kind.DATE,
    "time": Kind.TIME,
    "timestamp": Kind.TIMESTAMP,
    "timestamptz": Kind.INSTANT,
    "jsonb": Kind.JSON,
    "uuid": Kind.UUID,
}
_NATIVE = {
    Kind.BOOLEAN: "boolean",
    Kind.INTEGER: "bigint",
    Kind.FLOAT: "double precision",
    Kind.DECIMAL: "numeric",
    Kind.CASELESS_TEXT: "citext",
    Kind.BYTES: "bytea",
    Kind.DATE: "date",
    Kind.TIME: "time without time zone",
    Kind.TIMESTAMP: "timestamp without time zone",
    Kind.INSTANT: "timestamp with time zone",
    Kind.JSON: "jsonb",
    Kind.UUID: "uuid",
}
_ONE_SPELLING = {"int2", "int4", "int8", "text", "varchar", "uuid", "bytea", "bool", "date", "timestamp", "timestamptz"}
_ONE_KEY_A_VALUE = {*_ONE_SPELLING, "numeric", "float4", "float8", "citext"}
_FAMILIES = {"int2": "int8", "int4": "int8", "varchar": "text"}
_DIGITS = {"smallint": 5, "integer": 10, "bigint": 19}
_SIZED = re.compile(r"(.*?)(?:\((\d+)(?:,(-?\d+))?\))?( with(?:out)? time zone)?((?:\[\])*)")


class PostgresTypes(TypeSystem):
    is_enforced = True

    def neutral(self, column: Column) -> ColumnType:
        kind = _KINDS.get(column.base, Kind.OTHER)
        has_precision = kind is Kind.DECIMAL and column.modifier >= 0
        return ColumnType(kind, (column.modifier - 4) >> 16 if has_precision else None)

    def native(self, neutral: ColumnType) -> str:
        return _NATIVE.get(neutral.kind, "text")

    def stores_alike(self, one: Column, other: Column) -> bool:
        return (one.base, one.modifier) == (other.base, other.modifier)

    def compares_alike(self, child: Column, parent: Column) -> bool:
        is_one_family = _FAMILIES.get(child.base, child.base) == _FAMILIES.get(parent.base, parent.base)
        return is_one_family and (child.base != "bpchar" or child.modifier == parent.modifier)

    def has_one_spelling(self, column: Column) -> bool:
        return column.base in _ONE_SPELLING

    def has_one_key_a_value(self, column: Column) -> bool:
        return column.base in _ONE_KEY_A_VALUE

    def is_sequence_default(self, column: Column) -> bool:
        return calls(column.default or "", "nextval")


TYPES = PostgresTypes()


class _Declared(NamedTuple):
    """The parts of a type as `format_type` spells it."""

    name: str
    size: str | None
    scale: str | None
    zone: str | None
    dimensions: str

    @classmethod
    def parse(cls, text: str) -> "_Declared":
        parts = _SIZED.fullmatch(text)
        return cls._make(parts.groups()) if parts else cls(text, None, None, None, "")


def holds(wide_type: str, narrow_type: str) -> bool:
    """Whether every value of the second type is a value of the first."""
    if wide_type in (narrow_type, "text"):
        return True
    wide, narrow = _Declared.parse(wide_type), _Declared.parse(narrow_type)
    if (wide.zone, wide.dimensions) != (narrow.zone, narrow.dimensions):
        return False
    if wide.name in _DIGITS:
        return _DIGITS[wide.name] > _DIGITS.get(narrow.name, 99)
    if wide.name == "numeric" and narrow.name in ("numeric", *_DIGITS):
        digits, decimals = _DIGITS.get(narrow.name) or int(narrow.size or 10**6), int(narrow.scale or 0)
        scale = int(wide.scale or 0)
        return not wide.size or (scale >= decimals and int(wide.size) - scale >= digits - decimals)
    if wide.name == narrow.name and wide.name in ("character varying", "bit varying", "timestamp", "time"):
        return not wide.size or int(wide.size) >= int(narrow.size or 10**9)
    if (wide.name, narrow.name) == ("character varying", "text"):
        return not wide.size
    return (wide.name, narrow.name) in (("double precision", "real"), ("text", "character varying"))
