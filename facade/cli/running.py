"""Commands that run, check, draw and feed a topology."""

import time
from collections.abc import Sized
from pathlib import Path
from typing import Annotated

import typer

from restante.cli.output import FAILURE, UNSETTLED, App, AsJson, complain, counted, duration, say, say_json


def run(
    app: App,
    drain: Annotated[
        bool, typer.Option("--drain", help="Stop once all is settled; exit 3 if messages wait or failed.")
    ] = False,
) -> None:
    """Run the cluster in the foreground."""
    from restante.cli import apps, foreground
    from restante.runtime.operations.status import StatusReader

    topology = apps.load(app)
    before, began = StatusReader(topology).read(), time.monotonic()
    try:
        with foreground.running(topology) as cluster:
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
    if status.unsettled:
        say(foreground.left_over(status, app))
        raise typer.Exit(UNSETTLED)


def check(app: App) -> None:
    """Validate the topology, and its tables and columns against the databases."""
    from restante.cli import apps
    from restante.connectors.opening import check_databases

    topology = apps.load(app)
    if outages := check_databases(topology):
        complain(f"The topology is valid, but a database could not be checked. {' '.join(outages)}")
        raise typer.Exit(FAILURE)
    sizes: dict[str, Sized] = {
        "message class": topology.classes,
        "source": topology.sources,
        "receiver": topology.receivers,
        "route": topology.routes,
    }
    listed = ", ".join(counted(len(each), noun).replace("classs", "classes") for noun, each in sizes.items())
    say(f"{topology.name} is valid: {listed}.")


def graph(app: App, as_json: AsJson = False) -> None:
    """Draw the topology as a Mermaid flowchart."""
    from restante.cli import apps
    from restante.runtime.operations import outline

    drawn = outline.outline_of(apps.load(app))
    say_json(drawn) if as_json else say(outline.mermaid(drawn))


def publish(
    app: App,
    source: Annotated[str, typer.Argument(metavar="SOURCE")],
    message_class: Annotated[str, typer.Argument(metavar="CLASS")],
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="UTF-8 JSON or JSON Lines; - reads standard input.", allow_dash=True)
    ],
) -> None:
    """Publish the messages of a file: all of them, or none."""
    from restante.cli import apps, files

    topology = apps.load(app)
    given, duplicates = files.publish_file(topology, source, apps.class_name(topology, message_class), file)
    repeated = f" {counted(duplicates, 'other')} had been published before." if duplicates else ""
    say(f"Published {counted(given - duplicates, f'{message_class} message')}.{repeated}")


def lab() -> None:
    """Kill a real worker under each delivery promise, and count what a payment was charged."""
    from restante.lab import experiment

    say(experiment.report(experiment.run()))


COMMANDS = [run, check, graph, publish, lab]
