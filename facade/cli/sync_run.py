"""`restante sync`."""

import os
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from restante.actors import wiring
from restante.actors.cluster import Cluster
from restante.cli import foreground
from restante.cli.output import FAILURE, UNSETTLED, complain, counted, duration, say
from restante.connectors.opening import open_reader
from restante.connectors.table_feed import TRIGGERS_ADVICE, tables_copied
from restante.runtime.operations.status import Status, StatusReader
from restante.syncing import mirror
from restante.syncing.pair import Pair, topology_of
from restante.topology.app import Topology
from restante.topology.errors import RestanteError, Unavailable, UsageError

_LOOK_SECONDS = 2.0
_SEQUENCES_SECONDS = 10.0


class SyncRun:
    def __init__(self, pair: Pair, workers: int | None, http: str | None = None) -> None:
        self._pair = pair
        self._workers = workers
        self._http = http
        self.folder_name = shlex.quote(os.path.relpath(pair.folder.path))

    def run(self, *, create: bool, follow: bool) -> int:
        pair = self._pair
        earlier = pair.earlier()
        follows = follow or bool(earlier and earlier.follows)  # a plain sync of a followed pair catches up
        if earlier and pair.folder.is_running():
            raise RestanteError(f"This sync is already running; see `restante status {self.folder_name}`.")
        if create:
            made, left_out = pair.create()
            if made:
                say(f"Created {counted(made, 'table')} in {pair.target}.")
            if left_out:
                complain(f"Not created: {'; '.join(left_out[:10])}{' and more' * (len(left_out) > 10)}.", prefix="")
        spec = pair.spec(follows=follows, workers=self._workers)
        if not follow:
            pair.require_followed_tables(spec)
        if earlier and not earlier.follows:
            pair.forget()  # a one-off copy that did not finish is made anew, since the source may have changed
        try:
            return self._follow(spec) if follow else self._copy(spec)
        except foreground.Interrupted:
            say(
                "Stopped. The same command goes on from here."
                if follows
                else "Stopped. The copy is incomplete; run it again."
            )
            return 0 if follow else FAILURE

    def _begin(self, spec: mirror.Spec) -> Topology:
        wiring.check(app := topology_of(spec, self._pair.folder))  # before anything is stored
        self._pair.remember(spec)
        return app

    def _drain(
        self, app: Topology, spec: mirror.Spec, label: str, total: Callable[[], int | None]
    ) -> tuple[Status, int]:
        """Also returns how many messages it applied. A one-off run that leaves none removes its data folder."""
        before = StatusReader(app).read()
        with (
            foreground.running(app, self._http, self.folder_name) as cluster,
            foreground.progress(label, total(), before.total(*foreground.SETTLED)) as show,
        ):
            status = cluster.drain(progress=show)
        self._pair.advance_sequences(list(spec.tables))
        if not (status.unsettled or spec.follows):
            self._pair.forget()
        return status, status.total("applied") - before.total("applied")

    def _copy(self, spec: mirror.Spec) -> int:
        began, app = time.monotonic(), self._begin(spec)
        total = cache(lambda: None if spec.follows else self._rows(spec))  # counted while the copy begins
        status, applied = self._drain(app, spec, "Copying", total)
        # Equal rows of a table with no key are one message.
        rows = counted(applied if status.unsettled or all(spec.keys.values()) else total() or applied, "row")
        tables, seconds = counted(len(spec.tables), "table"), time.monotonic() - began
        say(f"Copied {rows} of {tables} in {duration(seconds)}, with foreign keys enforced.")
        if status.unsettled:
            say(foreground.left_over(status, self.folder_name))
        return UNSETTLED if status.unsettled else 0

    def repair(self, spec: mirror.Spec) -> int:
        """Applies the differences that are in the data folder."""
        spec.copies = spec.follows
        try:
            status, _ = self._drain(topology_of(spec, self._pair.folder), spec, "Repairing", lambda: None)
        except foreground.Interrupted:
            complain("Stopped. The repair is incomplete; run it again.", prefix="")
            return FAILURE
        complain(foreground.left_over(status, self.folder_name) or "Repaired.", prefix="")
        return UNSETTLED if status.unsettled else 0

    def _rows(self, spec: mirror.Spec) -> int:
        with open_reader(self._pair.source) as source:
            return sum(map(source.count, spec.tables))

    def _follow(self, spec: mirror.Spec) -> int:
        pair = self._pair
        while True:
            app = self._begin(spec)
            try:
                with foreground.running(app, self._http, self.folder_name) as cluster:
                    tables = counted(len(spec.tables), "table")
                    say(f"Following {tables}. See `restante status {self.folder_name}`; Ctrl-C stops.")
                    spec = self._watch(cluster, spec, StatusReader(app))
            finally:
                with suppress(Unavailable, UsageError):
                    pair.advance_sequences(list(spec.tables))
            say("The source's schema has changed; starting again with the new one.")

    def _watch(self, cluster: Cluster, spec: mirror.Spec, reader: StatusReader) -> mirror.Spec:
        """Returns when the source has changed in a way that the target is ready for."""
        applied, advanced_at, told = -1, 0.0, ""
        with foreground.progress("Copying", before=reader.read().total(*foreground.SETTLED)) as show:
            while not _is_copied(status := reader.read(), spec) and not status.problems:
                show(status)
                cluster.wait(0.1)
        while True:
            status = reader.read()
            try:
                if any(
                    feed.failures and not (feed.is_away or feed.is_forked)
                    for feed in status.sources[mirror.SOURCE].feeds.values()
                ):
                    changed = self._pair.spec(follows=True, workers=self._workers)
                    if changed.tables != spec.tables or any(TRIGGERS_ADVICE in text for text in status.problems):
                        return changed
                if status.total("applied") != applied and time.monotonic() > advanced_at + _SEQUENCES_SECONDS:
                    self._pair.advance_sequences(list(spec.tables))
                    applied, advanced_at = status.total("applied"), time.monotonic()
            except (Unavailable, UsageError) as error:
                if told != (told := str(error)):
                    complain(told, prefix="Waiting: ")
            cluster.wait(_LOOK_SECONDS)


def _is_copied(status: Status, spec: mirror.Spec) -> bool:
    done = sum(tables_copied(feed.cursor) for feed in status.sources[mirror.SOURCE].feeds.values() if feed.cursor)
    return done >= len(spec.tables) and status.total("queued") < 1000
