"""What the commands print. Users' text is never taken for markup or for a terminal's control codes."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from restante.runtime.faults.text import safe

FAILURE, USAGE, UNSETTLED = 1, 2, 3


def say(text: str = "") -> None:
    print(safe(text), flush=True)


def complain(text: str, prefix: str = "Error: ") -> None:
    print(prefix + safe(text), file=sys.stderr, flush=True)


def say_list(heading: str, items: Sequence[str]) -> None:
    if items:
        say("\n  ".join([heading, *items]))


def say_json(value: Any) -> None:
    import json

    import msgspec

    print(json.dumps(msgspec.to_builtins(value, str_keys=True), indent=2), flush=True)


def columns(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A plain table, which a pipe gets whole however wide it is. Numbers line up on the right."""
    body = list(rows)
    cells = [
        list(header),
        *(
            [f"{cell:,}" if isinstance(cell, int) else safe(str(cell)).replace("\n", " ") for cell in row]
            for row in body
        ),
    ]
    widths = [max(map(len, column)) for column in zip(*cells)]
    is_number = [any(isinstance(row[at], int) for row in body) for at in range(len(header))]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if right else cell.ljust(width) for cell, width, right in zip(row, widths, is_number)
        ).rstrip()
        for row in cells
    )
