"""What users say about files: how to read them, and where they are dropped."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from restante.topology.classes import MessageClass
from restante.topology.errors import TopologyError, brief

DAY_FIRST, MONTH_FIRST = "dmy", "mdy"


@dataclass(frozen=True)
class FileOptions:
    """None leaves a matter to the file, which is refused where it does not settle it."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # by field: its header
    ignore_unknown: bool = False
    is_command: bool = False  # they were given on the command line, so errors spell them as flags

    def spelled(self, option: str, value: object = True) -> str:
        """An option as its user would write it."""
        if not self.is_command:
            return f"{option}={value!r}"
        if isinstance(value, dict):
            return " ".join(f"--column {f'{name}={header}'!r}" for name, header in value.items())
        return f"--{option.replace('_', '-')}" + ("" if value is True else f" {value!r}")

    def check(self, declared: MessageClass) -> None:
        def refuse(option: str, wanted: str) -> TopologyError:
            return TopologyError(f"{self.spelled(option, getattr(self, option))} is not understood; give {wanted}.")

        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "")
        except (LookupError, TypeError):
            raise refuse("encoding", "the name of an encoding, such as 'cp1252' or 'utf-16'") from None
        if (mark := self.delimiter) is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n'):
            raise refuse("delimiter", "the one character that stands between cells")
        if self.decimal not in (None, ".", ","):
            raise refuse("decimal", "'.' or ','")
        if self.dates not in (None, DAY_FIRST, MONTH_FIRST) and not _names_a_day(self.dates):
            raise refuse("dates", "'dmy', 'mdy', or a strptime format with day, month and year, such as '%d/%m/%y'")
        for name, header in self.columns.items():
            declared.field(name, "--column" if self.is_command else "columns= of files()")
            if not isinstance(header, str) or not header.strip():
                raise TopologyError(f"The column of {declared.name}.{name} is {brief(header)}; give its header.")


def _names_a_day(layout: object) -> bool:
    """strptime would silently fill in a part that the format lacks."""
    day = datetime(2027, 11, 23, tzinfo=UTC)
    try:
        return isinstance(layout, str) and datetime.strptime(day.strftime(layout), layout).date() == day.date()
    except (ValueError, re.error):
        return False


@dataclass(frozen=True)
class Drop:
    """Files that `Source.files` watches for."""

    pattern: str
    home: Path  # where a relative pattern starts
    options: FileOptions
    settle: float
    trusts_open_line: bool  # a last line with no line end may be read
    marker: str | None
    repeats: str | None
    late: str


def files_feed(name: str) -> str:
    """All the files of a class share one feed, so a pattern can change without any being read again."""
    return f"files of {name}"
