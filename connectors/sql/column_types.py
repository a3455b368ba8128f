"""The neutral column types. Each database translates its own to these and back, and knows no other database's.

They are worked out when needed and never stored. A copy between two databases of one kind does not go through them,
but keeps the native definitions.
"""

import enum
from abc import ABC, abstractmethod
from typing import NamedTuple

from restante.connectors.sql.schema import Column


class Kind(enum.Enum):
    BOOLEAN = enum.auto()
    INTEGER = enum.auto()  # of up to 64 bits
    FLOAT = enum.auto()
    DECIMAL = enum.auto()
    TEXT = enum.auto()
    PADDED_TEXT = enum.auto()  # spaces at its end mean nothing
    CASELESS_TEXT = enum.auto()
    BYTES = enum.auto()
    DATE = enum.auto()
    TIME = enum.auto()  # without a time zone
    TIMESTAMP = enum.auto()  # without a time zone
    INSTANT = enum.auto()  # a timestamp with a time zone
    JSON = enum.auto()  # parsed, so that spacing and the order of keys are lost
    UUID = enum.auto()
    OTHER = enum.auto()  # its values travel as text


class ColumnType(NamedTuple):
    kind: Kind
    precision: int | None = None  # the most digits of a DECIMAL, if it has a limit


class TypeSystem(ABC):
    """One database's column types. There is one object for each kind of database."""

    is_enforced: bool  # a column holds only values of its declared type

    @abstractmethod
    def neutral(self, column: Column) -> ColumnType:
        """What the column is declared to hold."""

    @abstractmethod
    def native(self, neutral: ColumnType) -> str:
        """The type, as DDL names it, that holds every such value without loss."""

    @abstractmethod
    def stores_alike(self, one: Column, other: Column) -> bool:
        """Whether a value that is written to both columns is read back identical from them."""

    @abstractmethod
    def compares_alike(self, child: Column, parent: Column) -> bool:
        """Whether values that a foreign key between the columns takes for equal also make the same message key."""

    @abstractmethod
    def has_one_spelling(self, column: Column) -> bool:
        """Whether equal values are identical, collations aside. The decimals 7.5 and 7.50 are not."""

    @abstractmethod
    def has_one_key_a_value(self, column: Column) -> bool:
        """Whether equal values make the same message key. The intervals '1 day' and '24 hours' do not."""

    def is_sequence_default(self, column: Column) -> bool:
        """Whether the column's default draws from a sequence."""
        return False
