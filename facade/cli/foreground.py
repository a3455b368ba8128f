"""Runs a cluster in a terminal: signals, progress and the summary."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from restante.actors.cluster import Cluster
from restante.actors.signals import STOPS, StopRequests
from restante.cli.output import complain, say
from restante.runtime import telemetry
from restante.runtime.faults.text import counted
from restante.runtime.operations.findings import app_arguments
from restante.runtime.operations.status import Status
from restante.topology.app import Topology

SETTLED = ("applied", "superseded", "filtered", "discarded", "lost")
_QUIET_SECONDS = 1.0  # short work shows no progress
_LINE_SECONDS = 5.0


class Interrupted(BaseException):
    """A signal has asked the command to stop."""


def _interrupt(number: int) -> None:
    raise Interrupted


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C, SIGTERM or SIGHUP ends the block, with Interrupted."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    requests = StopRequests(stop=_interrupt, force=_interrupt)
    before = {each: signal.signal(each, requests) for each in STOPS if not (each == signal.SIGHUP and under_nohup)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def running(app: Topology, http: str | None = None, name: str = "APP") -> Iterator[Cluster]:
    """The first signal ends the block once the calls in flight are done."""
    cluster = Cluster(app)
    with interruptible(), serving(app, http, name), cluster:
        try:
            yield cluster
        except Interrupted:
            complain("Stopping after the calls in flight. Signal again to stop at once.", prefix="")
            raise


@contextmanager
def serving(app: Topology, address: str | None, name: str) -> Iterator[None]:
    if address is None:
        if paths := [webhook.origin for source in app.sources.values() for webhook in source.webhooks.values()]:
            complain(
                f"This run serves no webhook ({', '.join(paths)}). Add --http PORT, unless a service of yours "
                "mounts restante.Webhooks.",
                prefix="",
            )
        if telemetry.wants_prometheus():
            complain("This run serves no metrics to Prometheus. Add --http PORT, and scrape /metrics.", prefix="")
        yield
        return
    from restante.web import server

    with server.serving(app, address, name) as served:
        # Anything but a terminal may be a log, which more people read than may see messages' fields.
        command = f"restante token {app_arguments(app, name)}"
        say(f"Console: {served.link if sys.stdout.isatty() else f'{served.url} (`{command}` prints its token)'}")
        yield


@contextmanager
def progress(label: str, total: int | None = None, before: int = 0) -> Iterator[Callable[[Status], None]]:
    with meter(label) as show:
        yield lambda status: show(done := status.total(*SETTLED) - before, max(total or 0, done + status.unsettled))


@contextmanager
def meter(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and otherwise a line now and then, both on standard error."""
    began = time.monotonic()
    next_at, bar = began + _QUIET_SECONDS, None

    def show(done: int, whole: int) -> None:
        nonlocal next_at, bar
        if (now := time.monotonic()) < next_at:
            return
        if not sys.stderr.isatty():
            complain(f"{label}: {done:,} of {whole:,} ({done / (now - began):,.0f}/s)", prefix="")
            next_at = now + _LINE_SECONDS
            return
        if bar is None:
            from rich.console import Console
            from rich.progress import MofNCompleteColumn, Progress

            bar = Progress(
                *Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True), transient=True
            )
            bar.add_task(label)
            bar.start()
        bar.update(bar.task_ids[0], completed=done, total=whole)
        next_at = now + 0.1

    try:
        yield show
    finally:
        if bar:
            bar.stop()


def left_over(status: Status, app_name: str) -> str:
    """A sentence about what a drain could not settle, or nothing."""
    states = ("waiting", "failed", "retrying", "queued", "registered", "unrouted")
    parts = [f"{count:,} {state}" for state in states if (count := status.total(state))]
    if not parts:
        return ""
    return f"{counted(status.unsettled, 'message')} left: {', '.join(parts)}. See `restante why {app_name}`."
