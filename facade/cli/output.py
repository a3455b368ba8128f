"""What the commands print. Users' text is never taken for markup or for a terminal's control codes."""

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from restante.runtime.text import safe
from restante.topology.errors import UsageError

FAILURE, USAGE, UNSETTLED = 1, 2, 3

App = Annotated[str, typer.Argument(metavar="APP", help="The topology's file or module, or a sync's data folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
At = Annotated[str | None, typer.Option("--at", "--receiver", metavar="NAME", help="Only at this receiver or source.")]
Node = Annotated[
    str | None, typer.Option(metavar="NAME", help="The node, if the topology has a bus; or $RESTANTE_NODE.")
]
Http = Annotated[
    str | None, typer.Option(metavar="[HOST:]PORT", help="Serve the console and the HTTP API; by default on loopback.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")]


def confirmed(yes: bool) -> None:
    """Raises unless the user agrees to what was just said."""
    if not (yes or (sys.stdin.isatty() and typer.confirm("Go on?", err=True))):
        raise UsageError("Nothing was changed; add --yes to agree.")


def say(text: str = "") -> None:
    print(safe(text), flush=True)


def complain(text: str, prefix: str = "Error: ") -> None:
    print(prefix + safe(text), file=sys.stderr, flush=True)


def say_json(value: Any) -> None:
    import json

    import msgspec

    print(json.dumps(msgspec.to_builtins(value, str_keys=True), indent=2), flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"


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
