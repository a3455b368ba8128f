"""The cursor of a table feed: its position in the log, and how far each table has been copied and reconciled.

It is stored under these field names, so they may not change.
"""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from restante.connectors.sql.capture.base import ADDED, ANY_ROW, REMOVED, REPAIR, LogPosition
from restante.connectors.sql.schema import Version
from restante.runtime.messages.packing import unpack_values


class Progress(Struct, omit_defaults=True):
    stamp: Any  # a digest of the mapping. Release 0.1 had a list: the triggers' token, and a digest of the fields.
    version: Version | None = None
    done: bool = False  # the first copy has finished
    after: Any = None  # the last key that the first copy has read
    asked: int = 0  # counts the requests to reconcile the table
    reconciled: int = msgspec.field(default=0, name="levelled")  # how many of those have been met
    is_repair: bool = False  # an operator asked, and has agreed to deletes
    is_survey: bool = False  # release 0.1 has copied it, so the next comparison only counts differences
    is_owned: bool = False  # the target has no rows but those that came from here
    target_oid: int = 0  # of the target's table to which `is_owned` applies
    is_held: bool = False  # it cannot be read just now
    extra: int = 0  # rows that only the target has, and that were left there
    editions: dict[str, list[str]] = msgspec.field(default_factory=dict)  # the key columns of each in `RowRecord`
    recorded: str = ""  # the edition that has every row
    unlike: int = 0  # other rows that differed in that survey
    count: int | None = None  # of the source's rows, as far as the log has told
    rows_read: int = 0  # by the first copy
    is_joining: bool = False  # the log may still name changes that the first copy has sent
    has_early_rows: bool = False  # the log has sent rows that the first copy may yet come to
    may_have_strays: bool = False  # see `Strays`

    @property
    def is_reconciled(self) -> bool:
        return self.done and self.asked == self.reconciled

    @property
    def is_first(self) -> bool:
        """Whether its first copy, or the first comparison with a target that had rows, is still to be finished."""
        return not self.done or (bool(self.asked) and not self.reconciled)

    def ask(self) -> None:
        self.asked, self.is_survey = self.asked + 1, False

    def note(self, marks: Sequence[str], *, is_readable: bool) -> int:
        """Takes in the marks of the table's entries in the log. Returns how many rows they say it has gained."""
        counts = Counter(marks)
        if not is_readable or any(mark.endswith((ANY_ROW, REPAIR)) for mark in counts):
            self.ask()
        self.is_repair |= REPAIR in counts
        return sum(count * (mark.startswith(ADDED) - mark.startswith(REMOVED)) for mark, count in counts.items())


class Cursor(LogPosition):
    copied: dict[str, Progress] = msgspec.field(default_factory=dict)  # by class
    accepts: int = 0  # how many of an operator's `resume --accept` have led to a reconciliation
    cuts: int | None = None  # how many the target has committed, by its receipt
    is_consistent: bool = False  # the target has had a cut of all tables, and no message since

    @classmethod
    def of(cls, plain: Any) -> "Cursor":
        return msgspec.convert(plain or {}, cls)

    @classmethod
    def stored(cls, data: bytes | None) -> "Cursor":
        return cls.of(data and unpack_values(data))

    def plain(self) -> Any:
        return msgspec.to_builtins(self, builtin_types=(bytes, Decimal))
