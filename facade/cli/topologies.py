"""Commands that run, check, draw and feed a topology."""

import time
from pathlib import Path
from typing import Annotated

import typer

from restante.cli.options import App, AsJson, Http, Node, refuse_options
from restante.cli.output import FAILURE, UNSETTLED, columns, say, say_json
from restante.runtime.faults.text import counted
from restante.runtime.operations.time_text import duration


def run(
    app: App,
    drain: Annotated[
        bool, typer.Option("--drain", help="Stop once all is settled; exit 3 if messages wait or failed.")
    ] = False,
    node: Node = None,
    http: Http = None,
    reload: Annotated[bool, typer.Option("--reload", help="Restart when a Python file changes.")] = False,
) -> None:
    """Run the cluster in the foreground."""
    from restante.cli import apps, foreground
    from restante.runtime.operations.status import StatusReader

    try:
        if reload:
            from restante.cli import reloading

            refuse_options("--reload", {"--drain": drain})
            reloading.run(app, node, http)
        topology = apps.load(app, node)
        before, began = StatusReader(topology).read(), time.monotonic()
        with foreground.running(topology, http, app) as cluster:
            if not drain:
                say(f"{topology.name} is running, with its data in {topology.data_dir}. Ctrl-C stops it.")
                cluster.wait()
            with foreground.progress("Applying", before=before.total(*foreground.SETTLED)) as show:
                status = cluster.drain(progress=show)
    except foreground.Interrupted:
        say("Stopped. Nothing accepted is lost; the next run goes on from here.")
        raise typer.Exit(FAILURE if drain else 0) from None
    applied = status.total("applied") - before.total("applied")
    say(f"Applied {counted(applied, 'message')} in {duration(time.monotonic() - began)}.")
    if scheduled := status.total("scheduled"):
        say(f"{counted(scheduled, 'message')} scheduled for later.")
    if status.unsettled:
        say(foreground.left_over(status, app))
    if problems := [each.problem for each in status.calendars if each.problem]:
        say("\n".join(problems))
    if status.unsettled or problems:
        raise typer.Exit(UNSETTLED)


def check(app: App, node: Node = None) -> None:
    """Validate the topology, its tables against the databases, and its classes against the stored backlog."""
    from restante.cli import check_run

    raise typer.Exit(check_run.run(app, node))


def graph(app: App, as_json: AsJson = False) -> None:
    """Draw the topology as a Mermaid flowchart."""
    from restante.cli import apps
    from restante.runtime.operations import outline

    drawn = outline.outline_of(apps.load_whole(app))
    say_json(drawn) if as_json else say(outline.mermaid(drawn))


def publish(
    app: App,
    source: Annotated[str, typer.Argument(metavar="SOURCE")],
    message_class: Annotated[str, typer.Argument(metavar="CLASS")],
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="CSV, TSV, JSON, JSON Lines or xlsx; - is standard input.", allow_dash=True
        ),
    ],
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The text's encoding, such as cp1252.")] = "utf-8",
    delimiter: Annotated[str | None, typer.Option(metavar="CHARACTER", help="What stands between cells.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="The decimal mark: . or ,")] = None,
    dates: Annotated[str | None, typer.Option(metavar="ORDER", help="dmy, mdy, or a strptime format.")] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook.")] = None,
    column: Annotated[list[str] | None, typer.Option(metavar="FIELD=HEADER", help="A field's column.")] = None,
    ignore_unknown: Annotated[bool, typer.Option("--ignore-unknown", help="Drop what the class lacks.")] = False,
) -> None:
    """Publish the messages of a file: all of them, or none."""
    from restante.cli import apps, files
    from restante.topology.files import FileOptions

    headers = {name: header for name, _, header in (each.partition("=") for each in column or ())}
    options = FileOptions(encoding, delimiter, decimal, dates, sheet, headers, ignore_unknown, is_command=True)
    topology = apps.load_whole(app)
    given, duplicates = files.publish_file(topology, source, topology.message_class(message_class).name, file, options)
    repeated = f" {counted(duplicates, 'other')} had been published before." if duplicates else ""
    say(f"Published {counted(given - duplicates, f'{message_class} message')}.{repeated}")


def lab() -> None:
    """Kill a real worker under each delivery promise, and count what a payment was charged."""
    from restante.lab import experiment

    charges, kills = experiment.run()
    say(f"One payment for each case, and {kills} workers killed with SIGKILL. The charges that the bank counted:\n")
    say(columns(["promise", *experiment.CRASHES], [(promise.name, *own) for promise, own in charges.items()]))


COMMANDS = [run, check, graph, publish, lab]
