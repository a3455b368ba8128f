"""What operators see of calendars, and the orders that they leave for them."""

import math
import shlex
from dataclasses import dataclass
from typing import Any, NamedTuple

from restante.runtime.faults.logs import log
from restante.runtime.messages.packing import unpack
from restante.runtime.operations import calendar_rules as rules
from restante.runtime.operations.calendar_rules import Order, Position
from restante.runtime.operations.review import Review
from restante.runtime.operations.time_text import time_text
from restante.runtime.stages.context import NodeContext
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import FEEDS, META, FeedState
from restante.topology.app import Topology
from restante.topology.calendars import CALENDAR_FEED, Calendar
from restante.topology.errors import UsageError, brief, choices

_ORDERS = "calendar orders"


class Named(NamedTuple):
    source: str
    name: str

    @property
    def title(self) -> str:
        return f"Calendar {self.name!r} of {self.source!r}"

    @property
    def feed(self) -> str:
        return CALENDAR_FEED + self.name

    def of(self, app: Topology) -> Calendar:
        return app.sources[self.source].calendars[self.name]

    def state(self, txn: Txn) -> FeedState:
        return FeedState(*FEEDS.get(txn, (self.source, self.feed), ()))

    def position(self, txn: Txn) -> Position | None:
        cursor = self.state(txn).cursor
        return Position.stored(unpack(cursor) if cursor else None)

    def orders(self, txn: Txn) -> list[Order]:
        return [Order(*each) for each in META.get(txn, (_ORDERS, *self), ())]


@dataclass
class CalendarStatus:
    """Times are in the calendar's own zone."""

    source: str
    name: str
    expression: str
    tz: str
    last: str | None
    next: str  # in the past, if it has yet to happen
    left_out: list[str] | None  # the last run of occurrences that did not happen: its first, and a time after its last
    problem: str
    due: float  # `next` as an instant

    @property
    def feed(self) -> str:
        return Named(self.source, self.name).feed

    @property
    def left_out_text(self) -> str:
        if not self.left_out:
            return ""
        first, until = self.left_out
        return f"{Named(self.source, self.name).title} last left out its occurrences from {first} until before {until}."

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "due"}


def declared(app: Topology) -> list[Named]:
    return [Named(source.name, name) for source in app.sources.values() for name in source.calendars]


def named(app: Topology, name: str, source: str | None) -> Named:
    """From what an operator typed."""
    known = [each for each in declared(app) if source in (None, each.source)]
    if not (found := [each for each in known if each.name == name]):
        hint = choices(name, [each.name for each in known])
        raise UsageError(f"{brief(name)} is no calendar of {source or app.name!r} on this node. {hint}")
    if len(found) > 1:
        raise UsageError(f"{brief(name)} is a calendar of {len(found)} sources; choose with --source.")
    return found[0]


def calendar_statuses(txn: Txn, app: Topology, now: float) -> list[CalendarStatus]:
    return [_status(txn, each, each.of(app), now) for each in declared(app)]


def listed(context: NodeContext, name: str | None, source: str | None) -> list[CalendarStatus]:
    app = context.app
    chosen = declared(app) if name is None else [named(app, name, source)]
    with context.node.read() as txn:
        return [_status(txn, each, each.of(app), context.clock()) for each in chosen if source in (None, each.source)]


def _status(txn: Txn, own: Named, calendar: Calendar, now: float) -> CalendarStatus:
    orders, state, zone = own.orders(txn), own.state(txn), calendar.timetable.zone
    position = rules.current(calendar, own.position(txn), orders, now)
    owed = rules.take_up(calendar, position, orders, now).owed
    due = calendar.timetable.after(position.through) if owed is None else owed
    reset = f"`restante scheduled APP reset {shlex.join(['--source', own.source, '--calendar', own.name])}`"
    problem = ""
    if rules.is_ahead(calendar, position, now):
        problem = (
            f"{own.title} has run up to {time_text(position.through, zone)}, and the clock has gone back since. "
            f"It does nothing until {time_text(due, zone)}. If the clock is right now, run {reset}."
        )
    elif state.failures:
        problem = (
            f"{own.title} is failing for {time_text(due, zone)}: {state.error.rstrip('.')}. "
            f"It is tried again until it succeeds; to give that up, run {reset}."
        )
    left_out = [time_text(at, zone) for at in (position.left_out_from, position.left_out_until) if at is not None]
    last = None if position.last is None else time_text(position.last, zone)
    next_ = time_text(due, zone)
    return CalendarStatus(*own, position.expression, position.tz, last, next_, left_out or None, problem, due)


def order(context: NodeContext, review: Review, own: Named, verb: str) -> CalendarStatus:
    """Leaves an order, NOW or RESET. The calendar's worker obeys at once, or when it is next started."""
    now = context.clock()
    with context.node.write() as txn:
        _leave_order(txn, context.app, own, verb, now)
        review.record_in(txn, verb, [own.source], objects=[own.title])
        status = _status(txn, own, own.of(context.app), now)
    for worker in context.layout.formation(own.source).workers:
        context.folder.ring(worker)
    return status


def _leave_order(txn: Txn, app: Topology, own: Named, verb: str, now: float) -> None:
    calendar, stored, orders, state = own.of(app), own.position(txn), own.orders(txn), own.state(txn)
    if verb == rules.NOW and (problem := _status(txn, own, calendar, now).problem):
        raise UsageError(problem)
    if verb == rules.RESET and rules.is_ahead(calendar, rules.current(calendar, stored, orders, now), now):
        verb = rules.REWIND
    serial = orders[-1].serial + 1 if orders else 1
    pending = [each for each in orders if stored is None or each.serial > stored.obeyed]
    META.put(txn, (_ORDERS, *own), [*pending, Order(serial, verb, math.floor(now))])
    FEEDS.put(txn, (own.source, own.feed), FeedState(state.cursor, state.drained))  # ends the pause after a failure


def forget_undeclared(context: NodeContext) -> None:
    """A calendar that comes back must begin anew, and not take the time between for a stop."""
    known = set(declared(context.app))
    with context.node.read() as txn:
        feeds = [key for key, _ in FEEDS.items(txn) if key[1].startswith(CALENDAR_FEED)]
    if gone := {Named(source, feed.removeprefix(CALENDAR_FEED)) for source, feed in feeds} - known:
        with context.node.write() as txn:
            for each in gone:
                FEEDS.put(txn, (each.source, each.feed), None)
                META.put(txn, (_ORDERS, *each), None)
        for each in sorted(gone):
            log.warning("%s is no longer declared, and is forgotten with all that it had yet to do.", each.title)
