"""The way of a call that has no `db=`, on a source with a database, when it may not go to the data folder.

It may not where no cluster has read that folder. That is the cluster's machine before the first start, or a container
that will never have a cluster, and nothing tells the two apart. Nor may it while rows that were committed earlier wait
in the SQL outbox, since it would overtake them. So its messages go there too, in a transaction of their own.
"""

import hashlib
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from typing import Any

from restante.runtime.messages.drafts import Draft
from restante.runtime.messages.frames import Key
from restante.runtime.messages.packing import pack
from restante.runtime.publishing import sql_outbox
from restante.runtime.publishing.sql_connections import Connection, connection_of, error_code
from restante.runtime.publishing.sql_outbox import OUTBOX, POSITIONS, ROWS_A_ROUND, Cursor
from restante.runtime.publishing.sql_own_connection import OwnConnections, Unreachable
from restante.runtime.publishing.sql_writer import OutboxWriter
from restante.runtime.store import node, opening
from restante.runtime.store.folder import Folder
from restante.runtime.store.ids import Ids
from restante.runtime.store.lmdb_file import LmdbFile
from restante.topology.app import Topology
from restante.topology.databases import SQLITE
from restante.topology.endpoints import OUTBOX_FEED
from restante.topology.errors import CommitInDoubt, StoreError, UsageError

_IDS_A_STATEMENT = 400
_NO_ROW_IS_LATER = 2**63 - 1
_HANDOVER_SECONDS = 2.0
_REST_SECONDS = 10.0  # after a wait or a look that was in vain


class Detour:
    def __init__(self, app: Topology, source: str, folder: Folder, writer: OutboxWriter) -> None:
        self.is_folder_read = False
        self.is_patient = True  # whether a cluster may be taking rows meanwhile
        self._app = app
        self._source = source
        self._folder = folder
        self._writer = writer
        self._connections = OwnConnections(writer.database)
        self._node: LmdbFile | None = None  # held, so that it stays open
        self._has_table = False
        self._next_wait = self._next_look = 0.0

    def is_needed(self) -> bool:
        """Without a wait, a program that publishes all the time would always find its last row still there."""
        deadline, last = time.monotonic() + _HANDOVER_SECONDS, _NO_ROW_IS_LATER
        for pause in chain((0.001, 0.002, 0.005, 0.01), repeat(0.02)):
            self.is_folder_read = self.is_folder_read or self._has_cluster_read_folder()
            if self.is_folder_read:
                if (waiting := self._newest_waiting(last)) is None:
                    return False
                last = waiting
            if (now := time.monotonic()) > deadline:
                self._next_wait = now + _REST_SECONDS
            if now < self._next_wait or not (self.is_patient and self._store() and self._folder.is_running()):
                break
            time.sleep(pause)
        return True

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
        if not os.path.exists(self._folder.node):
            return None
        self._node = opening.open_node(self._folder, self._app.max_bytes)
        return self._node

    def _cursor(self) -> Cursor:
        if not (store := self._store()):
            return Cursor()
        with store.read() as txn:
            return Cursor.stored(node.FeedState(*node.FEEDS.get(txn, (self._source, OUTBOX_FEED), ())).cursor)

    def _has_cluster_read_folder(self) -> bool:
        return bool(self._store()) and self._cursor().read_into == sql_outbox.identity_of(self._folder)

    def _newest_waiting(self, last: int) -> int | None:
        """The id of a row, up to `last`, that the cluster has yet to take.

        A source that has never used its outbox does not need its database.
        """
        if time.monotonic() < self._next_look and not self._is_outbox_used():
            return None
        try:
            rows = self._connections.read(partial(self._newest_rows, last))
        except (Unreachable, UsageError) as error:
            if not self._is_outbox_used():
                self._next_look = time.monotonic() + _REST_SECONDS
                return None
            raise self._refusal(error) if isinstance(error, Unreachable) else error from None
        taken = set(map(tuple, self._cursor().taken)) if rows else set()  # stored, and not deleted yet
        return next((id_ for id_, nonce in rows if (id_, nonce) not in taken), None)

    def _is_outbox_used(self) -> bool:
        return self._has_table or self._writer.has_written or self._cursor().serial is not None

    def _newest_rows(self, last: int, db: Connection) -> list[Any]:
        table, (first, second) = self._writer.prefix() + OUTBOX, db.marks(2)
        if not self._has_table:
            if db.dialect == SQLITE:
                self._has_table = bool(db.rows(f"SELECT 1 FROM sqlite_master WHERE name = '{OUTBOX}'"))
            else:
                self._has_table = bool(db.rows(f"SELECT 1 WHERE to_regclass({first}) IS NOT NULL", [table]))
        waiting = f"reader = {first} AND id <= {second}"
        if db.dialect == SQLITE:  # rows of many rounds may have been taken and not deleted
            waiting += f" AND id > coalesce(({sql_outbox.last_read(table, self._cursor().taken)}), 0)"
        query = f"SELECT id, nonce FROM {db.escaped(table)} WHERE {waiting} ORDER BY id DESC LIMIT {ROWS_A_ROUND + 1}"
        return db.rows(query, [self._writer.reader, last]) if self._has_table else []

    def _refusal(self, error: Unreachable) -> StoreError:
        database = self._writer.database
        if self.is_folder_read:
            return Unreachable(
                f"A call without db= must not overtake the messages in the outbox of {database}, and that failed: "
                f"{error}. Nothing was published; give db=, or try again."
            )
        return Unreachable(
            f"No cluster has read the data folder {self._folder.path} yet, so a call without db= goes through "
            f"{database}, and that failed: {error}. Give db=, or publish where the cluster has run, with its "
            "RESTANTE_DATA."
        )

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
                if error_code(error) == sqlite3.SQLITE_BUSY:  # a reader is in the way, and nothing was written
                    raise
                raise CommitInDoubt(
                    f"{database} failed during a commit: {error}. It may stand or not, so publish those messages "
                    "again only with their ids."
                ) from None

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            with self._connections.new() as own:
                yield own
        except Unreachable as error:
            raise self._refusal(error) from None


_BEGIN_SQLITE = ("PRAGMA synchronous = EXTRA", "BEGIN IMMEDIATE")
_BEGIN_POSTGRES = (
    "BEGIN ISOLATION LEVEL READ COMMITTED",
    "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'",
)
