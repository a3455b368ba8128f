"""The entry point. Commands import what they need when they run, so that `--help` is quick."""

import gc
import os
import sys

import typer

from restante.cli import backups, databases, erasing, operating, scheduling, topologies
from restante.cli.output import FAILURE, USAGE, complain
from restante.runtime.store import maps
from restante.runtime.store.damage import name_bus_errors
from restante.topology.errors import RestanteError, Unavailable, UsageError

cli = typer.Typer(
    help="Keeps business systems in step: parents first, nothing lost, nothing repeated.",
    epilog="APP is path/to/file.py or package.module, with :name if it holds several; or a sync's data folder.",
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
)
for module in (topologies, databases, operating, scheduling, backups, erasing):
    for command in module.COMMANDS:
        cli.command()(command)


def main() -> None:
    gc.set_threshold(200_000)  # reading a ledger makes many tuples, and no cycles
    name_bus_errors()
    try:
        cli(prog_name="restante")
    except (RestanteError, Unavailable) as error:
        complain(str(error))
        sys.exit(USAGE if isinstance(error, UsageError) else FAILURE)
    except MemoryError:
        complain(str(maps.shortage("This command", "could not finish")))
        sys.exit(FAILURE)
    except BrokenPipeError:
        os._exit(FAILURE)
