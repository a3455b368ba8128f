"""`restante backup` and `restante restore`."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from restante.cli.options import App, AsJson, Node, confirmed, refuse_options
from restante.cli.output import complain, say, say_json, say_list
from restante.runtime.faults.text import counted
from restante.runtime.store.folder import Folder
from restante.topology.app import Topology
from restante.topology.errors import UsageError

if TYPE_CHECKING:
    from restante.runtime.operations.backup_manifest import Manifest

Backup = Annotated[Path, typer.Argument(metavar="FOLDER", help="The backup's own folder.")]


def backup(app: App, to: Backup, node: Node = None, as_json: AsJson = False) -> None:
    """Copy the data folder as it is at one instant, and check the copy. Everything may keep running."""
    from restante.actors.wiring import prepared_context
    from restante.cli import apps
    from restante.runtime.operations.backing_up import back_up
    from restante.runtime.operations.time_text import time_text
    from restante.syncing.pair import stored_spec

    topology = apps.load(app, node)
    if not Folder(topology.data_dir).node.exists():
        raise UsageError(f"{topology.data_dir} has no stores to back up; check APP and RESTANTE_DATA.")
    context = prepared_context(topology)
    manifest = back_up(context, to, is_sync=bool(stored_spec(context.folder)))
    size = sum(content.size for content in manifest.files.values())
    if as_json:
        say_json(manifest)
    else:
        say(
            f"Backed up {manifest.topology} as of {time_text(manifest.taken_at)} to {to}, and checked it: "
            f"{counted(len(manifest.files), 'file')}, {counted(size, 'byte')}."
        )


def restore(
    app: App,
    backup: Backup,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Move the present stores aside without asking.")] = False,
    node: Node = None,
    as_json: AsJson = False,
) -> None:
    """Put a backup in the place of the data folder's stores, which are kept aside. The cluster must be stopped."""
    from restante.actors.launcher import lock_folder
    from restante.runtime.operations import backup_manifest, restoring
    from restante.runtime.operations.time_text import time_text

    manifest = backup_manifest.read(backup)
    topology = _topology(app, node, manifest)
    folder = Folder(topology.data_dir if topology else Path(app).absolute())
    if folder.path.resolve() == backup.resolve():
        raise UsageError(f"{backup} is the backup itself; give another data folder.")
    if topology:
        restoring.require_same(manifest, topology)
    if (owner := restoring.owner(folder)) not in (None, manifest.topology):
        raise UsageError(
            f"The data folder {folder.path} belongs to the topology {owner!r}, and this is a backup of "
            f"{manifest.topology!r}; check APP and the backup's folder."
        )
    backup_manifest.verify(backup, manifest)
    taken = time_text(manifest.taken_at)
    lock = lock_folder(folder.prepare())
    try:
        if restoring.would_replace(folder) and not yes:
            complain(f"{folder.path} has stores. They will be moved aside, with all that came after {taken}.", "")
            confirmed(yes)
        aside = restoring.restore(folder, backup, manifest)
    finally:
        os.close(lock)
    effects, steps = (
        (list(_effects(topology)), list(_steps(topology, app))) if topology else _for_sync(shlex.quote(app))
    )
    if as_json:
        replaced = aside and str(aside)
        say_json({"taken_at": manifest.taken_at, "replaced": replaced, "effects": effects, "next": steps})
        return
    say(f"Restored {manifest.topology} as of {taken} into {folder.path}.")
    if aside:
        say(f"The stores that it had are in {aside}; delete that when all is well.")
    say_list("What this means:", effects)
    say_list("Next:", [f"{number}. {step}" for number, step in enumerate(steps, 1)])


def _topology(spec: str, node: str | None, manifest: "Manifest") -> Topology | None:
    """None if `spec` is the data folder of a sync. That may be gone or damaged, so nothing is read from it."""
    from restante.cli import apps

    if Path(spec).is_dir() and not Path(spec, "__init__.py").exists():
        if not manifest.is_sync:
            raise UsageError(
                f"This is a backup of the topology {manifest.topology!r}, not of a sync; in place of the folder "
                f"{spec}, give the file that declares it."
            )
    elif not manifest.is_sync or Path(spec).exists() or ".py" in spec:
        return apps.load(spec, node)
    else:
        with suppress(UsageError):  # it may name a module
            return apps.load(spec, node)
    refuse_options("A sync", {"--node": node})
    return None


def _elsewhere(app: Topology) -> dict[str, str]:
    """The node of each receiver that this one sends to."""
    return {each.receiver.name: each.receiver.node for each in app.routes if each.receiver.name not in app.receivers}


def _effects(app: Topology) -> Iterator[str]:
    yield "Messages that were accepted after the backup are not in it, and their ids are forgotten."
    for name, receiver in app.receivers.items():
        if receiver.keeps_receipts:
            yield (
                f"{name} halts if its target is not as it was at the backup. Once you accept that, it applies the "
                "backup's backlog, even what it has applied since."
            )
        elif any(route.receiver is receiver and route.source.name not in app.sources for route in app.routes):
            yield f"{name} halts if another node has sent it messages since, and otherwise applies the backlog again."
        else:
            yield f"{name} does not halt: it applies the backup's backlog at once, even what it has applied since."
    if app.receivers:
        yield "So a handler can run twice for one message, and an old version of an object can replace a newer one."
    if any(source.feeds or source.drops for source in app.sources.values()):
        yield "Feeds and dropped files are read from where they were at the backup, and give new messages."
    if any(source.database or source.listeners for source in app.sources.values()):
        yield "What was read from a database or a broker since the backup may be gone there, and its feed may halt."
    if app.sources:
        yield "Any messages that were scheduled then are back, even if sent or cancelled since; overdue ones wait."
    for name, node in _elsewhere(app).items():
        yield f"{name}, on the node {node}, halts if it has had messages from here since. Only that node shows it."


def _steps(app: Topology, spec: str) -> Iterator[str]:
    from restante.runtime.operations.findings import app_arguments

    def on(node: str) -> str:
        return app_arguments(app.at(node) if app.bus else app, spec)

    own = on(app.node)
    if any(source.calendars for source in app.sources.values()):
        yield f"To keep a calendar from occurring twice: restante scheduled {own} reset --calendar NAME"
    if unguarded := [name for name, receiver in app.receivers.items() if not receiver.keeps_receipts]:
        yield f"To hold back {', '.join(unguarded)} while you look: restante pause {own}"
    yield f"Start the cluster, restart the programs that publish, and look at: restante status {own}"
    yield f"Once that shows a halt, a pause or overdue messages, to go on: restante resume {own} --accept"
    for node in dict.fromkeys(_elsewhere(app).values()):
        yield f"On the node {node}, once `restante status {on(node)}` shows a halt: restante resume {on(node)} --accept"
    for node in dict.fromkeys(route.source.node for route in app.routes):
        yield f"Publish again what came after the backup, or update a target: restante resend {on(node)} --to RECEIVER"


def _for_sync(own: str) -> tuple[list[str], list[str]]:
    effects = [
        "The sync goes on from the backup, and halts if it has moved on too far for that. Once you accept the halt, it "
        "compares its tables and mends the target, which may be out of date until then."
    ]
    steps = [
        f"Start the sync as before, with --data {own}, and look at: restante status {own}",
        f"To go on from a halt: restante resume {own} --accept",
        "To be sure that the two are equal: restante verify SOURCE_URL TARGET_URL",
    ]
    return effects, steps


COMMANDS = [backup, restore]
