"""Runs a topology's processes from a program."""

import atexit
import os
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Self

from restante.actors import wiring
from restante.actors.launcher import Launcher, lock_folder
from restante.actors.signals import graceful_shutdown
from restante.runtime.operations import daily_cleaning, watchdog
from restante.runtime.operations.drain import Audits, Drain
from restante.runtime.operations.status import Status, StatusReader
from restante.runtime.processes import loading
from restante.runtime.processes.heartbeat import Heartbeat
from restante.topology.app import Topology
from restante.topology.errors import RestanteError, UsageError

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.1  # a drain polls often at first, so that a short one ends soon


class Cluster:
    """`with Cluster(app) as cluster:` runs the exchange until the block ends, or the program does, however it does.

    The cluster's processes import the file that declares the topology. Code in that file that publishes or starts a
    cluster belongs under `if __name__ == "__main__":`. If the topology has a bus, `node` says which part runs here.

    If SIGTERM or SIGHUP would end the program, it does so after the calls in flight. That needs a start from the main
    thread. A program with its own handlers for them calls `stop` itself.
    """

    def __init__(self, app: Topology, *, node: str | None = None) -> None:
        loading.refuse_while_importing("Cluster")
        wiring.check(app := app.at(node))
        self._recipe = loading.recipe_of(app.whole)
        self._context = wiring.context_of(app)
        self._launcher: Launcher | None = None
        self._has_drained = False

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.stop()

    def start(self) -> None:
        """Returns when every worker is up."""
        context = self._context
        databases = list(map(str, context.app.framework_databases()))
        launcher = Launcher(context.folder.prepare(), self._recipe, context.app.node, context.layout.workers, databases)
        try:
            wiring.prepare(context)
            daily_cleaning.begin(context)
        except BaseException:
            launcher.release()
            raise
        self._launcher, self._has_drained = launcher, False
        watchdog.start(context, launcher.settled, launcher.ended)
        launcher.start()
        atexit.register(self.stop)
        try:
            launcher.settled.wait()
            self._check_alive()
        except BaseException:
            self.stop()
            raise

    def stop(self, *, at_once: bool = False) -> None:
        """Lets the calls in flight finish, unless `at_once` or interrupted. Either way nothing accepted is lost."""
        if (launcher := self._launcher) and launcher.is_in_this_process:
            try:
                launcher.stop(at_once=at_once)
                launcher.ended.wait()
                if not (at_once or launcher.failure):
                    self._clean()
            finally:
                launcher.stop(at_once=True)
                launcher.ended.wait()
                self._launcher = None
                self._context.files.clear()
                atexit.unregister(self.stop)
                graceful_shutdown.uninstall_if_idle()

    def _clean(self) -> None:
        """A cluster that only ever runs for a moment would not get to its daily cleaning."""
        cleaning = daily_cleaning.DailyCleaning(self._context, has_drained=self._has_drained)
        with suppress(RestanteError, OSError):  # another cluster has the folder, or the folder has gone
            if cleaning.due():
                lock = lock_folder(self._context.folder)
                try:
                    cleaning.run_stopped()
                finally:
                    os.close(lock)

    @property
    def is_up(self) -> bool:
        return bool(self._launcher and self._launcher.is_up)

    def status(self) -> Status:
        return StatusReader(self._context.app).read()

    def wait(self, seconds: float | None = None) -> None:
        """Blocks for that long, by default for ever. Raises RestanteError if the cluster cannot go on."""
        self._check_alive().ended.wait(seconds)
        self._check_alive()

    def drain(self, *, timeout: float | None = None, progress: Callable[[Status], None] | None = None) -> Status:
        """Returns when all that can be applied has been. `unsettled` of the result counts what waits or has failed.

        Raises RestanteError after 30 s without a target, and TimeoutError after `timeout` seconds.
        """
        self._check_alive()
        context, began = self._context, time.monotonic()
        heartbeats = [Heartbeat(context.folder.heartbeat(worker)) for worker in context.layout.workers]
        audits = Audits(context)
        drain = Drain(
            context,
            context.folder.ring,
            lambda: [problem for heartbeat in heartbeats if (problem := heartbeat.problem).text],
        )
        # Both are asked each time, and the audits first, so that the drain sees a halt that an audit has caused.
        while not all([audits.are_done(), drain.is_done()]):
            if progress:
                progress(drain.status)
            elapsed = time.monotonic() - began
            if timeout is not None and elapsed > timeout:
                raise TimeoutError(f"{drain.status.unsettled:,} messages were unsettled after {timeout} s.")
            self.wait(min(_MIN_POLL_SECONDS + elapsed / 50, _MAX_POLL_SECONDS))
        self._has_drained = True
        return drain.status

    def _check_alive(self) -> Launcher:
        if self._launcher is None:
            raise UsageError("The cluster is not running; use it inside `with Cluster(app) as cluster:`.")
        if self._launcher.ended.is_set():
            raise RestanteError(self._launcher.failure or "The cluster was stopped.")
        return self._launcher
