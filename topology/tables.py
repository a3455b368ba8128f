"""How a message class corresponds to a table, at a source or at a receiver."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from restante.topology.classes import MessageClass
from restante.topology.databases import Database

KEYLESS_FIELDS = ("digest", "copies", "is_first")
"""The last fields of a table that has no key. Equal rows are one object: its key is their digest, it says how many
copies there are, and whether the target is known to have none yet."""


class CaptureKind(enum.StrEnum):
    """How a source's changes are noticed."""

    LOG = "log"
    TRIGGERS = "triggers"


class Join(NamedTuple):
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]


class Derived(NamedTuple):
    """A field that the source computes and the target does not store: a key in the form that finds its object."""

    column: str  # of the table itself, or of the parent
    folded: bool = False  # as its collation compares it
    join: Join | None = None


class Extra(enum.StrEnum):
    """What a sync does with rows that only the target has."""

    COUNT = "count"  # unless the table is known to hold nothing but the source's rows
    DELETE = "delete"
    KEEP = "keep"


class Mirror(NamedTuple):
    """What a sync knows of a table at both ends."""

    target: Database
    source_types: Mapping[str, str]  # by column
    is_alike: bool  # both ends are one kind of database
    extra: Extra
    skips_triggers: bool  # the target's own triggers do not fire on copied rows
    stamp: str  # changes whenever the table has to be compared again
    source_oids: frozenset[int]  # if any, no other table or partition is read: it may be one that is excluded
    has_lookalike: bool  # an excluded table has the same columns
    target_oid: int
    may_merge: bool  # it has no key, and the target may store one row for two that the source keeps apart


@dataclass(frozen=True)
class TableMapping:
    message_class: MessageClass
    table: str
    renamed: Mapping[str, str]
    ignored: tuple[str, ...] = ()  # columns of a source table that are left out on purpose
    derived: Mapping[str, Derived] = field(default_factory=dict)  # these fields follow the stored ones
    is_keyless: bool = False
    is_followed: bool = True
    is_copied: bool = True
    mirror: Mirror | None = None

    def column(self, attribute: str) -> str:
        if attribute in self.derived:
            return self.derived[attribute].column
        return self.renamed.get(attribute, self.message_class.fields[attribute].name)

    @cached_property
    def stored(self) -> list[str]:
        """The attributes that have a column of their own."""
        hidden = {*self.derived, *(KEYLESS_FIELDS if self.is_keyless else ())}
        return [attribute for attribute in self.message_class.fields if attribute not in hidden]

    @property
    def columns(self) -> list[str]:
        return [self.column(attribute) for attribute in self.stored]

    @property
    def version_column(self) -> str | None:
        return self.message_class.version and self.column(self.message_class.version)

    @property
    def key(self) -> list[str]:
        return self.columns if self.is_keyless else [self.column(attribute) for attribute in self.message_class.key]
