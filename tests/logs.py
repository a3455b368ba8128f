"""Drives a capture by hand, as a feed would."""

from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

from restante.actors.wiring import context_of
from restante.connectors.opening import capture_of, open_reader
from restante.connectors.sql.capture.base import KEYED, LABEL_LENGTH, by_class
from restante.connectors.sql.capture.progress import Cursor
from restante.connectors.sql.capture.source_tables import SourceTables
from restante.syncing.pair import Pair, topology_of
from restante.topology.databases import parse_database
from tests.support import followed_spec


def admin_of(server, db):
    return server.admin(db.url.rpartition("/")[2])


class Tap:
    """Follows all the tables that a database has now. Changes are counted as (table, mark, *key)."""

    def __init__(self, source, target, name="tap", kind=""):
        pair = Pair(parse_database(source.url), parse_database(target.url), data_dir=Path("unused").absolute())
        app = topology_of(followed_spec(pair, 1, creates=True), pair.folder)
        self._app, self._name, self._kind, self.position, self.reader = app, name, kind, Cursor(), None
        self._open()

    def _open(self):
        source = self._app.sources["source"]
        self.reader = open_reader(source.database, writable=True)
        self.capture = capture_of(self.reader, self._name, "source", self._kind)
        self.tables = SourceTables(self.reader, self.capture, source.tables, context_of(self._app).codecs)

    def start(self):
        self.capture.install([rows.table.bound for rows in self.tables.bound()[0].values()])
        self.tables.refresh()
        self.capture.start(self.position)
        return self

    def restart(self):
        self.close()
        self.position = Cursor.of(self.position.plain())
        self._open()
        return self.start()

    def close(self):
        self.capture.close()
        self.reader.close()

    def counted(self, entries):
        found = Counter()
        for name, own in by_class(entries, self.tables.labels).items():
            for mark in {entry.label[LABEL_LENGTH:] for entry in own}:
                keys = (
                    self.capture.changed_keys(self.tables.readable[name].table, own, [mark]) if mark in KEYED else [()]
                )
                found.update((name, mark, *key) for key in keys)
        return found

    def take(self, skipping=(), confirms=True):
        with self.reader.reading():
            batch = self.capture.take(self.position, skipping)
            found = self.counted(batch.entries)
        if batch.entries:
            self.capture.advance(self.position, batch.entries)
        if confirms:
            self.capture.confirm(self.position)
        return found, batch.has_more

    def take_until_done(self, **options):
        found, has_more = Counter(), True
        while has_more:
            more, has_more = self.take(**options)
            found += more
        return found

    @contextmanager
    def cut(self, passes=True):
        """Its snapshot lasts for the block."""
        with self.reader.reading():
            self.batches = list(self.capture.take_all(self.position))
            yield sum((self.counted(batch.entries) for batch in self.batches), Counter())
        for _ in self.capture.pass_all(self.position) if passes else ():
            self.capture.confirm(self.position)

    def take_all(self, passes=True):
        with self.cut(passes) as found:
            return found


def tapping(stack, source, target, **options):
    return stack.enter_context(closing(Tap(source, target, **options)))
