"""The way of a call that has no `db=`, on a source with a database, where no cluster has read the data folder.

That is the cluster's machine before the first start, or a container that will never have a cluster, and nothing tells
the two apart. So the messages go into the SQL outbox, in a transaction of their own, and no folder is made. A program
turns to the folder only when the cluster has taken its rows, so that its later messages do not overtake them.
"""

import hashlib
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from restante.runtime import sql_outbox
from restante.runtime.drafts import Draft
from restante.runtime.folder import Folder
from restante.runtime.frames import Key
from restante.runtime.packing import pack
from restante.runtime.sql_connections import Connection, connection_of
from restante.runtime.sql_outbox import OUTBOX, POSITIONS, Cursor
from restante.runtime.sql_writer import CONNECT_SECONDS, OutboxWriter
from restante.runtime.store import node
from restante.runtime.store.ids import Ids
from restante.runtime.store.lmdb_file import LmdbFile
from restante.topology.app import Topology
from restante.topology.databases import SQLITE, Database
from restante.topology.endpoints import OUTBOX_FEED
from restante.topology.errors import CommitInDoubt, StoreError, UsageError

_IDS_A_STATEMENT = 400
_HANDOVER_SECONDS = 2.0


@dataclass
class _Progress:
    """Random tags of this process's commits."""

    written: int = 0  # of the last
    taken: int = 0  # of the last whose rows the cluster is known to have taken


_progress: dict[tuple[Database, str], _Progress] = defaultdict(_Progress)  # a program may have several Publishers


class Detour:
    def __init__(self, app: Topology, source: str, folder: Folder, writer: OutboxWriter) -> None:
        self._app = app
        self._source = source
        self._folder = folder
        self._writer = writer
        self._progress = _progress[writer.database, writer.reader]
        self._node: LmdbFile | None = None  # held, so that it stays open
        self._is_folder_read = self._has_waited = False

    def is_needed(self) -> bool:
        if not self._is_direct() and not self._has_waited and self._store() and self._folder.is_running():
            # A cluster that has just started is about to be ready. And without one wait, a program that publishes all
            # the time would always find its last row still there.
            self._has_waited, deadline = True, time.monotonic() + _HANDOVER_SECONDS
            while not self._is_direct() and time.monotonic() < deadline:
                time.sleep(0.02)
        return not self._is_folder_read or self._progress.written != self._progress.taken

    def _is_direct(self) -> bool:
        """Looks at what may have changed."""
        self._is_folder_read = self._is_folder_read or self._has_cluster_read_folder()
        if self._is_folder_read and (written := self._progress.written) != self._progress.taken:
            if self._are_rows_waiting():
                return False
            self._progress.taken = written
        return self._is_folder_read

    def accept(self, chunks: Iterable[Sequence[Draft]]) -> list[int]:
        """Commits all or none. The duplicates, whose positions it returns, go along for the cluster to count."""
        duplicates: list[int] = []
        done = 0
        with self._transaction() as db:
            for drafts in chunks:
                nonce = self._write(db, sql_outbox.encode(drafts, []))
                duplicates += [done + at for at in self._duplicates(db, drafts, nonce)]
                done += sum(len(draft.frame) for draft in drafts)
        return duplicates

    def register(self, name: str, keys: Sequence[Key]) -> None:
        with self._transaction() as db:
            self._write(db, sql_outbox.encode([], [(name, keys)]))

    def _store(self) -> LmdbFile | None:
        """Another user's folder counts as none."""
        self._node = node.open_node(self._folder, self._app.max_bytes) if os.path.exists(self._folder.node) else None
        return self._node

    def _has_cluster_read_folder(self) -> bool:
        if not (store := self._store()):
            return False
        with store.read() as txn:
            state = node.FeedState(*node.FEEDS.get(txn, (self._source, OUTBOX_FEED), ()))
        return Cursor.stored(state.cursor).read_into == sql_outbox.identity_of(self._folder)

    def _are_rows_waiting(self) -> bool:
        with self._connected() as own:
            db, table = connection_of(own, self._writer.database), self._writer.prefix() + OUTBOX
            waiting = f"SELECT 1 FROM {db.escaped(table)} WHERE reader = {db.marks(1)[0]} AND nonce < 0 LIMIT 1"
            return bool(db.rows(waiting, [self._writer.reader]))

    def _write(self, db: Connection, body: bytes) -> int:
        self._writer.write(db, nonce := ~sql_outbox.new_nonce(), body)
        return nonce

    def _duplicates(self, db: Connection, drafts: Sequence[Draft], nonce: int) -> list[int]:
        """An id is in the database for as long as its row is, and by then in the folder. So it is sought in that order.

        Where there is no folder, the repeat of a message that the cluster has taken is recognised only there.
        """
        given = [pair for draft in drafts for pair in zip(draft.positions, draft.ids or ()) if pair[1] is not None]
        names = {id_: self._name_of(id_) for _, id_ in given}
        added = self._add_names(db, sorted(names.values()), nonce)
        new = {id_ for id_, name in names.items() if name in added}
        if new and (store := self._store()):
            ids, now = Ids(self._source, self._app.retention), time.time()
            with store.read() as txn:
                new = {id_ for id_ in new if not ids.is_known(txn, id_, now)}
        firsts = {id_: at for at, id_ in reversed(given) if id_ in new}
        return sorted(at for at, id_ in given if firsts.get(id_) != at)

    def _name_of(self, id_: Any) -> str:
        return f"{OUTBOX}/{hashlib.blake2b(pack((self._writer.reader, id_)), digest_size=16).hexdigest()}"

    def _add_names(self, db: Connection, names: list[str], nonce: int) -> set[str]:
        """Returns those that were not there."""
        table, added = db.escaped(self._writer.prefix() + POSITIONS), set[str]()
        for start in range(0, len(names), _IDS_A_STATEMENT):
            page = names[start : start + _IDS_A_STATEMENT]
            values = ", ".join(f"({mark}, {nonce})" for mark in db.marks(len(page)))
            insert = f"INSERT INTO {table} VALUES {values} ON CONFLICT DO NOTHING RETURNING name"
            added.update(name for (name,) in db.rows(insert, page))
        return added

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        database = self._writer.database
        with self._connected() as own:
            db = connection_of(own, database)
            for statement in _BEGIN_SQLITE if database.dialect == SQLITE else _BEGIN_POSTGRES:
                db.run(statement)
            yield db
            try:
                db.run("COMMIT")
            except own.Error as error:
                raise CommitInDoubt(
                    f"{database} failed during a commit: {error}. It may stand or not, so publish those messages "
                    "again only with their ids."
                ) from None
            finally:
                self._progress.written = sql_outbox.new_nonce()

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        """A connection for each call, so that threads, forks and restarts of the server need no care."""
        database = self._writer.database
        driver: Any = sqlite3 if database.dialect == SQLITE else _psycopg(database)
        try:
            if driver is sqlite3:
                uri = f"{Path(database.location).as_uri()}?mode=rw"
                own = driver.connect(uri, uri=True, isolation_level=None, timeout=CONNECT_SECONDS)
            else:
                own = driver.connect(database.location, autocommit=True, connect_timeout=CONNECT_SECONDS)
            with closing(own):
                yield own
        except driver.Error as error:
            raise StoreError(
                f"No cluster has read the data folder {self._folder.path} yet, so a call without db= goes through "
                f"{database}, and that failed: {' '.join(str(error).split())}. Give db=, or publish where the cluster "
                "has run, with its RESTANTE_DATA."
            ) from None


_BEGIN_SQLITE = ("PRAGMA synchronous = EXTRA", "BEGIN IMMEDIATE")
_BEGIN_POSTGRES = (
    "BEGIN ISOLATION LEVEL READ COMMITTED",
    "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'",
)


def _psycopg(database: Database) -> Any:
    try:
        import psycopg
    except ImportError:
        raise UsageError(
            f"A call without db= needs psycopg to reach {database}; give db=, or install the extra `postgres`."
        ) from None
    return psycopg
