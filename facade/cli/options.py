"""The arguments and options that several commands share."""

import sys
from collections.abc import Mapping
from typing import Annotated

import typer

from restante.topology.errors import UsageError

App = Annotated[str, typer.Argument(metavar="APP", help="The topology's file or module, or a sync's data folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
At = Annotated[
    str | None, typer.Option("--at", metavar="NAME", help="Only at this receiver; for `errors`, also a source.")
]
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


def refuse_options(subject: str, options: Mapping[str, object]) -> None:
    """Refuses options that do not apply to `subject`. To ignore one could do more than the user wants."""
    if given := [name for name, value in options.items() if value]:
        raise UsageError(f"{subject} takes no {given[0]}; leave it out.")
