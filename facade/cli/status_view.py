"""`restante status`."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from restante.cli import scheduled_view, why_view
from restante.cli.output import FAILURE, UNSETTLED, columns, say, say_json
from restante.runtime.faults.text import counted
from restante.runtime.ledger.transitions import VISIBLE
from restante.runtime.operations.copies import CopyStatus
from restante.runtime.operations.diagnosis import Diagnosis, diagnose
from restante.runtime.operations.status import Status, StatusReader
from restante.runtime.operations.time_text import duration
from restante.runtime.stages.context import NodeContext
from restante.topology.sources import TABLES_FEED
from restante.topology.tables import CaptureKind

_ALWAYS = ("queued", "waiting", "retrying", "failed", "applied")
_CAUSES = 3


def _text(context: NodeContext, found: Diagnosis, rates: dict[Any, float] | None = None) -> str:
    status, lines = found.status, [found.verdict.sentence]
    for name, copy in status.copies.items():
        prefix = f"Tables of {name!r}. " * (copy.consistent is None and len(status.sources) > 1)
        lines.append(prefix + " ".join(_copy_sentences(copy)))
    states = [
        state for state in VISIBLE if state in _ALWAYS or any(status.counts(name)[state] for name in status.receivers)
    ]
    rows: list[list[Any]] = []
    for name, receiver in status.receivers.items():
        for kind, counts in receiver.classes.items() or [("-", dict.fromkeys(VISIBLE, 0))]:
            label = kind + " (paused)" * receiver.summary.is_paused(kind)
            age = duration(receiver.ages[kind]) if kind in receiver.ages else "-"
            rate = [round(rates.get((name, kind), 0))] if rates is not None else []
            rows.append([name, label, *(counts[state] for state in states), age, *rate])
    lines += ["", columns(["receiver", "class", *states, "oldest", *["per second"] * (rates is not None)], rows)]
    backlog = [
        [name, kind, *(counts[state] for state in source.STATES)]
        for name, source in status.sources.items()
        for kind, counts in source.classes.items()
        if any(counts[state] for state in source.STATES)
    ]
    if backlog:
        lines += ["", columns(["source", "class", *next(iter(status.sources.values())).STATES], backlog)]
    now = context.clock()
    if status.schedules:
        lines += ["", scheduled_view.schedules_text(status.schedules, now)]
    if status.calendars:
        lines += ["", scheduled_view.calendars_text(status.calendars, now)]
    if status.peers:
        peers = [
            (name, peer.outgoing, duration(peer.lag_seconds), peer.incoming, _ago(now, peer.heard_at))
            for name, peer in status.peers.items()
        ]
        lines += ["", columns(["node", "unconfirmed", "lag", "coming", "last heard"], peers)]
    return "\n".join([*lines, *(f"\n{problem}" for problem in status.problems)])


def _copy_sentences(copy: CopyStatus) -> Iterator[str]:
    if copy.rows_in_all is not None:
        yield f"First copy: {copy.rows_done:,} of about {counted(copy.rows_in_all, 'row')}."
    if copy.consistent is not None:
        yield "The copy is consistent." if copy.consistent else f"The copy is not consistent: {copy.inconsistency}."
    if copy.discarded:
        yield f"{counted(copy.discarded, 'discarded row')} may differ; `restante verify` tells."
    if copy.lag_seconds is not None:
        yield f"Lag: {copy.lag_seconds:,.1f} s."
    if copy.capture:
        retained = "" if copy.retained_bytes is None else f", which retains {copy.retained_bytes:,} bytes at the source"
        yield f"Capture: {copy.capture}{retained}."


def _ago(now: float, then: float | None) -> str:
    return "never" if then is None else f"{duration(max(0.0, now - then))} ago"


def _ask_for_retention(context: NodeContext, status: Status) -> None:
    """What a follower has stored of that is out of date once it stops, which is just when the figure matters."""
    for name, copy in status.copies.items():
        database, feed = context.app.sources[name].database, status.sources[name].feeds[TABLES_FEED]
        if database and copy.capture == CaptureKind.LOG and (feed.failures or not status.is_running):
            from restante.syncing.retention import retained_bytes

            copy.retained_bytes = retained_bytes(database, context.app.name, name)
            if copy.retained_bytes is None:
                status.problems.append(
                    f"{database} keeps its log for this reader, and could not be asked how much that is by now. "
                    "If it wants a password, give that in the environment, as for its own client. "
                    "To have it keep none, run `restante uninstall`."
                )


def show(context: NodeContext, app: str, *, as_json: bool, check: bool, max_age: float | None) -> int:
    status = StatusReader(context.app).inspect()
    _ask_for_retention(context, status)
    found = diagnose(context, app, _CAUSES, status=status)
    if as_json:
        say_json(status.as_json() | found.as_json())
    else:
        say(_text(context, found))
        if found.causes.largest:
            say("\n" + why_view.causes_text(found.causes))
    if not check:
        return 0
    ages = [age for end in status.receivers.values() for age in end.ages.values()]
    ages += [copy.lag_seconds or 0 for copy in status.copies.values()]
    is_late = max_age is not None and any(age > max_age for age in ages)
    return UNSETTLED if status.problems or status.total("failed") or is_late else 0 if status.is_running else FAILURE


def watch(context: NodeContext, app: str, *, as_json: bool) -> None:
    from rich.live import Live
    from rich.text import Text

    reader, then = StatusReader(context.app), 0.0
    before: dict[Any, int] = {}
    with suppress(KeyboardInterrupt), Live(auto_refresh=False, redirect_stdout=False) as live:
        while True:
            status, now = reader.inspect(), time.monotonic()
            found = diagnose(context, app, _CAUSES, status=status)
            applied = {
                (name, kind): counts["applied"]
                for name, end in status.receivers.items()
                for kind, counts in end.classes.items()
            }
            rates = {lane: (count - before.get(lane, count)) / (now - then) for lane, count in applied.items()}
            before, then = applied, now
            if as_json:
                say_json(status.as_json() | found.as_json())
            elif live.console.is_terminal:
                live.update(Text(_text(context, found, rates), no_wrap=True), refresh=True)
            else:
                say(_text(context, found, rates) + "\n")
            time.sleep(1)
