"""`restante scheduled`, and its tables in `restante status`."""

from collections.abc import Sequence

from restante.cli.output import columns, say, say_json
from restante.runtime.faults.text import counted
from restante.runtime.operations import calendars, scheduled
from restante.runtime.operations.calendar_rules import NOW
from restante.runtime.operations.calendars import CalendarStatus
from restante.runtime.operations.review import Review
from restante.runtime.operations.schedule_status import ScheduleStatus
from restante.runtime.operations.scheduled import Choice
from restante.runtime.operations.time_text import duration, time_text
from restante.runtime.stages.context import NodeContext
from restante.topology.errors import UsageError
from restante.topology.sources import OUTBOX_FEED


def _due_text(text: str, due: float, now: float) -> str:
    return f"{text} (in {duration(due - now)})" if due > now else f"{text} (due for {duration(now - due)})"


def schedules_text(schedules: Sequence[ScheduleStatus], now: float) -> str:
    has_damage = any(each.ended.damaged for each in schedules)
    rows = [
        [
            each.source,
            each.name,
            each.scheduled,
            "-" if each.next_due is None else _due_text(time_text(each.next_due), each.next_due, now),
            each.ended.fired,
            each.ended.cancelled,
            each.ended.too_late,
            *[each.ended.damaged] * has_damage,
        ]
        for each in schedules
    ]
    header = ["source", "class", "scheduled", "next due", "fired", "cancelled", "late cancels"]
    return columns(header + ["damaged"] * has_damage, rows)


def calendars_text(found: Sequence[CalendarStatus], now: float) -> str:
    rows = [
        (each.source, each.name, each.expression, each.tz, each.last or "-", _due_text(each.next, each.due, now))
        for each in found
    ]
    return columns(["source", "calendar", "expression", "zone", "last", "next"], rows)


def list_(
    context: NodeContext, choice: Choice | None, found: Sequence[CalendarStatus], limit: int, *, as_json: bool
) -> None:
    messages, now = scheduled.listed(context, choice, limit + 1) if choice else [], context.clock()
    shown, has_more = [(each, scheduled.as_json(each)) for each in messages[:limit]], len(messages) > limit
    if as_json:
        plain = [each.as_json() for each in found]
        say_json({"scheduled": [fields for _, fields in shown], "more": has_more, "calendars": plain})
        return
    rows = [
        (
            _due_text(fields["due"], each.due, now),
            each.source,
            each.name + " (delete)" * each.is_delete,
            "(damaged)" if each.key is None else fields["key"],
        )
        for each, fields in shown
    ]
    parts = []
    if rows:
        parts.append(columns(["due", "source", "class", "key"], rows) + "\n... and more; raise --limit." * has_more)
    elif choice:
        parts.append("No scheduled message matches.")
    if found:
        notes = [note for each in found for note in (each.left_out_text, each.problem) if note]
        parts.append("\n".join([calendars_text(found, now), *notes]))
    say("\n\n".join(parts))


def decide(context: NodeContext, verb: str, choice: Choice, *, every: bool, as_json: bool) -> None:
    if choice.keys is None and not every:
        raise UsageError(f"`scheduled {verb}` needs a CLASS and a KEY, or --all for every message that matches.")
    count = (scheduled.make_due if verb == NOW else scheduled.cancel)(context, Review(context), choice)
    if not count and choice.keys is not None:
        has_outbox = any(OUTBOX_FEED in each.feed_names for each in context.app.sources.values())
        raise UsageError(
            "That object has no scheduled message; `restante why APP CLASS KEY` says what became of any."
            + " One that is still in a SQL outbox shows only after the cluster has read it." * has_outbox
        )
    if as_json:
        say_json({verb: count})
    elif verb == NOW:
        say(f"Made {counted(count, 'message')} due.{_when_running(context)}")
    else:
        say(f"Cancelled {counted(count, 'message')}.")


def order(context: NodeContext, verb: str, name: str, source: str | None, *, as_json: bool) -> None:
    own = calendars.named(context.app, name, source)
    status = calendars.order(context, Review(context), own, verb)
    if as_json:
        say_json({"calendar": status.as_json()})
    elif verb == NOW:
        say(f"{own.title} has an extra occurrence now.{_when_running(context)}")
    else:
        say(f"{own.title} goes on from the present. Its next occurrence is at {status.next}.")


def _when_running(context: NodeContext) -> str:
    return "" if context.folder.is_running() else " Nothing is sent until the cluster runs."
