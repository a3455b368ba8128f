"""The operator's command for scheduled messages and calendars. It works whether the cluster is running or not."""

import enum
from typing import Annotated

import typer

from restante.cli.operating import Key, MessageClass
from restante.cli.options import App, AsJson, Node, refuse_options
from restante.topology.errors import UsageError


class Verb(enum.StrEnum):
    LIST = "list"
    CANCEL = "cancel"
    NOW = "now"
    RESET = "reset"


def scheduled(
    app: App,
    verb: Annotated[Verb, typer.Argument(metavar="list|cancel|now|reset", show_default=False)] = Verb.LIST,
    message_class: MessageClass = None,
    key: Key = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this source.")] = None,
    calendar: Annotated[str | None, typer.Option(metavar="NAME", help="This calendar, and no messages.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Act on every message that matches.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="How many to list; by default 100.")] = None,
    node: Node = None,
    as_json: AsJson = False,
) -> None:
    """List scheduled messages and calendars, cancel messages, send either now, or reset a calendar."""
    from restante.cli import apps, scheduled_view
    from restante.runtime.operations import calendars
    from restante.runtime.operations.scheduled import choice_of

    refuse_options(f"`scheduled {verb}`", {"--all": every} if verb is Verb.LIST else {"--limit": limit})
    if calendar is not None:
        refuse_options("--calendar", {"CLASS": message_class is not None, "--all": every})
    if key is not None:
        refuse_options("A KEY", {"--all": every})
    if verb is Verb.CANCEL and calendar is not None:
        raise UsageError(
            "A calendar cannot be cancelled; remove it from the code, or give up what is due with `reset`."
        )
    if verb is Verb.RESET and calendar is None:
        raise UsageError("`scheduled reset` is for a calendar; name one with --calendar.")
    context = apps.open_context(app, node)
    choice = choice_of(context, source, message_class, key)
    if verb is Verb.LIST:
        found = [] if message_class else calendars.listed(context, calendar, source)
        scheduled_view.list_(context, None if calendar else choice, found, limit or 100, as_json=as_json)
    elif calendar is not None:
        scheduled_view.order(context, verb.value, calendar, source, as_json=as_json)
    else:
        scheduled_view.decide(context, verb.value, choice, every=every, as_json=as_json)


COMMANDS = [scheduled]
