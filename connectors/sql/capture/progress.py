"""The cursor of a table feed: its place in the log, and how far each table is known to be level."""

from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from restante.connectors.sql.capture.triggers import LogPosition
from restante.connectors.sql.schema import Version
from restante.runtime.messages.packing import unpack_values


class Progress(Struct, omit_defaults=True):
    stamp: Any  # of the mapping. Release 0.1 had a list: the triggers' token, and a digest of the fields.
    version: Version | None = None
    done: bool = False  # with the first copy
    after: Any = None  # the last key that it has read
    asked: int = 0  # counts the reasons for comparing the table
    reconciled: int = msgspec.field(default=0, name="levelled")  # the value of `asked` at the last one that finished
    is_repair: bool = False  # an operator asked, and has agreed to deletes
    is_survey: bool = False  # release 0.1 has copied it, so the next comparison only takes stock
    is_owned: bool = False  # the target has no rows but those that came from here
    target_oid: int = 0  # of the table that this was found for
    is_held: bool = False  # it cannot be read just now
    extra: int = 0  # rows that only the target has, and that were left there
    editions: dict[str, list[str]] = msgspec.field(default_factory=dict)  # in the record of rows, with their keys
    recorded: str = ""  # the edition that has every row
    unlike: int = 0  # other rows that differed when it took stock
    count: int | None = None  # of the source's rows, as far as the log has told

    @property
    def is_reconciled(self) -> bool:
        return self.done and self.asked == self.reconciled

    def ask(self) -> None:
        self.asked, self.is_survey = self.asked + 1, False


class Cursor(LogPosition):
    copied: dict[str, Progress] = msgspec.field(default_factory=dict)  # by class
    accepts: int = 0  # an operator's, that the tables have been levelled for

    @classmethod
    def of(cls, plain: Any) -> "Cursor":
        return msgspec.convert(plain or {}, cls)

    @classmethod
    def stored(cls, data: bytes | None) -> "Cursor":
        return cls.of(data and unpack_values(data))

    def plain(self) -> Any:
        return msgspec.to_builtins(self, builtin_types=(bytes, Decimal))
