"""The commands that take data out of the data folder."""

from typing import Annotated

import typer

from restante.cli.options import App, AsJson, Node, Yes, confirmed
from restante.cli.output import UNSETTLED, columns, complain, say, say_json, say_list

_OUT_OF_REACH = "It does not reach targets, sources, backups, logs or other nodes."
_NOT_HELD = "No record had that key; if you expected one, check its spelling. All that is settled has been erased."
_A_NUMBER = (
    "A number cannot be told from others, so the key was not looked for in other objects' fields or in feeds' cursors."
)


def forget(
    app: App,
    message_class: Annotated[str, typer.Argument(metavar="CLASS", show_default=False)],
    key: Annotated[str, typer.Argument(metavar="KEY", help="A composite key is written 7,2.", show_default=False)],
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose object it is, if each source has its own.")
    ] = None,
    yes: Yes = False,
    node: Node = None,
    as_json: AsJson = False,
) -> None:
    """Erase what the data folder holds of one object. The cluster must be stopped. Exits 3 if anything is left."""
    from restante.cli import apps
    from restante.runtime.operations.forgetting import procedure

    context = apps.open_context(app, node)
    object_ids = procedure.objects_meant(context, message_class, key, source)
    titles = " and ".join(each.title for each in object_ids)

    def confirm(costs: list[str]) -> None:
        text = "\n  ".join([f"This erases {titles} from {context.folder.path}.{' Afterwards:' * bool(costs)}", *costs])
        complain(text, prefix="") if as_json else say(text)
        confirmed(yes)

    done = procedure.forget(context, object_ids, confirm)
    limits = [*[_NOT_HELD] * (not done.was_held), _OUT_OF_REACH, *[_A_NUMBER] * done.is_a_number]
    if as_json:
        say_json(
            {
                "erased": not done.remains,
                "was_held": done.was_held,
                "costs": done.costs,
                "remains": done.remains,
                "limits": limits,
            }
        )
    else:
        say_list(f"Forgot {titles}, except for this:", done.remains)
        say("\n".join(limits if done.remains else [f"Forgot {titles}.", *limits]))
    raise typer.Exit(UNSETTLED if done.remains else 0)


def compact(app: App, node: Node = None, as_json: AsJson = False) -> None:
    """Erase what is left of settled messages, and give unused space back. The cluster may be running."""
    from restante.cli import apps
    from restante.runtime.operations import cleaning

    files = cleaning.compact(apps.open_context(app, node))
    freed = max(0, sum(each.before - each.after for each in files.values()))
    if as_json:
        say_json({"files": {name: each._asdict() for name, each in files.items()}, "freed": freed})
    else:
        say(columns(["file", "bytes before", "bytes after"], [(name, *each) for name, each in files.items()]))
        say(f"Gave back {freed:,} bytes.")


COMMANDS = [forget, compact]
