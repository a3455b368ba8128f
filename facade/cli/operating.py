"""The operator's commands. All of them work whether the cluster is running or not."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from restante.cli.options import App, AsJson, At, Node, Yes, confirmed, refuse_options
from restante.cli.output import columns, complain, say, say_json
from restante.runtime.faults.text import counted

MessageClass = Annotated[str | None, typer.Argument(metavar="[CLASS]", show_default=False)]
Key = Annotated[str | None, typer.Argument(metavar="[KEY]", help="A composite key is written 7,2.", show_default=False)]
OneClass = Annotated[str | None, typer.Option("--class", metavar="CLASS", help="Only this message class.")]


def status(
    app: App,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the view up to date, with rates.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 3 if anything has failed or is in trouble, 1 if stopped.")
    ] = False,
    max_age: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Like --check; an older message is trouble too.")
    ] = None,
    node: Node = None,
) -> None:
    """Count messages by receiver, class and state."""
    from restante.cli import apps, status_view

    context = apps.open_context(app, node)
    if watch:
        status_view.watch(context, app, as_json=as_json)
    else:
        raise typer.Exit(
            status_view.show(context, app, as_json=as_json, check=check or max_age is not None, max_age=max_age)
        )


def why(
    app: App,
    message_class: MessageClass = None,
    key: Key = None,
    at: At = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Follow every waiting message, not a sample of a large backlog.")
    ] = False,
    node: Node = None,
    as_json: AsJson = False,
) -> None:
    """Say where an object is and what it waits for; with no object, the root causes, largest first."""
    from restante.cli import apps, why_view

    context = apps.open_context(app, node)
    receivers = apps.receivers(context.app, at)
    if message_class is None:
        why_view.show_causes(context, app, receivers, exact=exact, as_json=as_json)
    else:
        why_view.show_object(
            context, app, receivers, context.app.message_class(message_class).name, key, as_json=as_json
        )


class Verb(enum.StrEnum):
    LIST = "list"
    SHOW = "show"
    RETRY = "retry"
    EDIT = "edit"
    DISCARD = "discard"
    LOG = "log"


_SELECTING = {"CLASS", "--at", "--error", "--source", "--id", "--group", "--all"}
_READ_BY = {
    Verb.LIST: {*_SELECTING, "--limit"},
    Verb.SHOW: {*_SELECTING, "--limit"},
    Verb.RETRY: {*_SELECTING, "--rate", "--force"},
    Verb.DISCARD: _SELECTING,
    Verb.EDIT: {*_SELECTING, "--set", "--file", "--force"} - {"--all"},
    Verb.LOG: {"--limit"},
}


def errors(
    app: App,
    verb: Annotated[Verb, typer.Argument(metavar="list|show|retry|edit|discard|log", show_default=False)] = Verb.LIST,
    message_class: MessageClass = None,
    key: Key = None,
    at: At = None,
    error: Annotated[str | None, typer.Option(metavar="TEXT", help="Only those whose error contains this.")] = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="Only those that came from this source.")] = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="Exactly this message, as `list` shows it.")
    ] = None,
    group: Annotated[str | None, typer.Option(metavar="ID", help="Those with one error, as `why` names them.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Retry or discard every failed message.")] = False,
    rate: Annotated[float | None, typer.Option(min=0.001, metavar="N", help="Retry this many a second.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Also let in an undecoded message that may be a repeat or out of date.")
    ] = False,
    changes: Annotated[list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="Edit one field.")] = None,
    file: Annotated[Path | None, typer.Option(help="Edit: the whole new message, as JSON.", allow_dash=True)] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="How many to list; by default 100.")] = None,
    node: Node = None,
    as_json: AsJson = False,
) -> None:
    """Review failed messages: list, show, retry, edit or discard them. `log` shows what was done."""
    from restante.cli import apps
    from restante.cli.errors_view import Errors
    from restante.runtime.operations.failures import selection_of

    given: dict[str, object] = {"--limit": limit, "--rate": rate, "--set": changes, "--file": file, "--all": every}
    given |= {"CLASS": message_class, "--at": at, "--error": error, "--source": source, "--id": ids, "--force": force}
    given["--group"] = group
    refuse_options(f"`errors {verb}`", {name: value for name, value in given.items() if name not in _READ_BY[verb]})
    context = apps.open_context(app, node)
    selection = selection_of(context, at, message_class, key, error, source, ids or None)
    selection.group = group
    view = Errors(context, selection, as_json=as_json)
    if verb in (Verb.RETRY, Verb.DISCARD):
        raise typer.Exit(view.decide(verb.value, every=every, rate=rate, force=force))
    if verb is Verb.EDIT:
        view.edit(changes or [], file, force=force)
    else:
        {Verb.LIST: view.list_, Verb.SHOW: view.show, Verb.LOG: view.log}[verb](limit or 100)


def pause(app: App, at: At = None, only_class: OneClass = None, node: Node = None, as_json: AsJson = False) -> None:
    """Stop applying messages. They keep arriving and are stored. A pause outlasts restarts."""
    from restante.cli import apps
    from restante.runtime.operations import control, outcome_text
    from restante.runtime.operations.review import Review

    context = apps.open_context(app, node)
    receivers = apps.receivers(context.app, at)
    control.pause(context, Review(context), receivers, only_class and context.app.message_class(only_class).name)
    done = outcome_text.of_pause("Paused", only_class, receivers)
    say_json({"paused": receivers, "class": only_class}) if as_json else say(done)


def resume(
    app: App,
    at: At = None,
    only_class: OneClass = None,
    accept: Annotated[
        bool, typer.Option("--accept", help="Also go on after a restore, and give up damaged frames.")
    ] = False,
    node: Node = None,
    as_json: AsJson = False,
) -> None:
    """Apply messages again after a pause, or with --accept after a halt."""
    from restante.cli import apps
    from restante.runtime.operations import control, outcome_text
    from restante.runtime.operations.review import Review

    context = apps.open_context(app, node)
    receivers, review = apps.receivers(context.app, at), Review(context)
    name = only_class and context.app.message_class(only_class).name
    # Resuming wakes a halted feed, which has to find the accepted cursor, or it would store its old one again.
    lost = control.accept(context, review, receivers if at else None) if accept else 0
    control.resume(context, review, receivers, name)
    done = outcome_text.of_pause("Resumed", only_class, receivers or context.app.sources)
    if as_json:
        say_json({"resumed": receivers, "class": only_class, "discarded": lost})
    else:
        say(done + (f" Discarded {counted(lost, 'message')} in damaged frames." if lost else ""))


def resend(
    app: App,
    to: Annotated[str, typer.Option(metavar="RECEIVER", help="The receiver that is new or was restored.")],
    only_class: OneClass = None,
    node: Node = None,
    as_json: AsJson = False,
) -> None:
    """Send the current state of every object to one receiver. Live changes may go on meanwhile."""
    from restante.cli import apps
    from restante.runtime.operations import resend

    context = apps.open_context(app, node)
    counts, unlisted = resend.resend(context, to, only_class and context.app.message_class(only_class).name)
    sent = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    later = "" if context.folder.is_running() else " They go when the cluster runs."
    later += " Objects that only the target has are left there."
    say_json({"resent": counts, "unlisted": unlisted}) if as_json else say(f"Resending {sent} to {to}.{later}")
    if unlisted:
        complain(f"Not resent, for want of a snapshot: {', '.join(unlisted)}.", prefix="")


def prune(app: App, yes: Yes = False, node: Node = None) -> None:
    """Discard the messages that are kept for receivers and classes which the topology no longer routes."""
    from restante.cli import apps
    from restante.runtime.operations import prune

    context = apps.open_context(app, node)
    if not (found := prune.stranded(context)):
        say("Every stored message has a route.")
        return
    say(f"These have no route, and will be discarded:\n{columns(['at', 'class', 'messages'], found)}")
    confirmed(yes)
    say(f"Discarded {counted(prune.prune(context), 'message')}.")


def token(
    app: App,
    source: Annotated[str | None, typer.Argument(metavar="[SOURCE]", show_default=False)] = None,
    renew: Annotated[bool, typer.Option("--renew", help="Replace it; the old one stops working at once.")] = False,
    node: Node = None,
) -> None:
    """Print the token with which a source publishes over HTTP; with no source, the console's."""
    from restante.cli import apps
    from restante.web.tokens import Tokens

    say(Tokens(apps.open_context(app, node)).of(source, renew=renew))


COMMANDS = [status, why, errors, pause, resume, resend, prune, token]
