"""Sends a call that has no `db=` through the SQL outbox, in a transaction of its own, when the data folder will not do.

That is so in two cases:

- No cluster has read this data folder. It may be on the cluster's machine before the first start, or in a container
  that will never have a cluster, and nothing tells the two apart.
- Rows that were committed earlier still wait in the SQL outbox, and the call would overtake them.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat

from restante.runtime.messages.drafts import Draft
from restante.runtime.messages.frames import Key
from restante.runtime.messages.packing import pack
from restante.runtime.messages.structs import replace
from restante.runtime.ports.outbox import OutboxTransaction, OutboxWriter, Unreachable
from restante.runtime.publishing import sql_outbox
from restante.runtime.publishing.sql_outbox import OUTBOX, Cursor
from restante.runtime.store import node, opening
from restante.runtime.store.folder import Folder
from restante.runtime.store.ids import Ids
from restante.runtime.store.lmdb_file import LmdbFile
from restante.runtime.store.unformed import Received
from restante.topology.app import Topology
from restante.topology.errors import StoreError, UsageError
from restante.topology.sources import OUTBOX_FEED

_NO_ROW_IS_LATER = 2**63 - 1
_HANDOVER_SECONDS = 2.0
_REST_SECONDS = 10.0  # after a wait that timed out, or a database that could not be reached


class Detour:
    def __init__(
        self, app: Topology, source: str, folder: Folder, writer: OutboxWriter, clock: Callable[[], float]
    ) -> None:
        self.is_folder_read = False
        self.is_patient = True  # whether a cluster may be taking rows meanwhile
        self._app = app
        self._source = source
        self._folder = folder
        self._writer = writer
        self._clock = clock
        self._node: LmdbFile | None = None  # held, so that it stays open
        self._next_wait = self._next_look = 0.0

    def is_needed(self) -> bool:
        """Whether a call has to go through the database.

        It gives a running cluster a moment to take the waiting rows. Otherwise a program that publishes all the time
        would always find its last row still there, and never get back to the data folder.
        """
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

    def accept(self, chunks: Iterable[Sequence[Draft]], registered: Sequence[tuple[str, Sequence[Key]]]) -> list[int]:
        """Commits all or none. The duplicates, whose positions it returns, go along for the cluster to count."""
        duplicates: list[int] = []
        done = 0
        with self._transaction() as db:
            for drafts in chunks:
                nonce = self._write(db, sql_outbox.encode(drafts, [], self._clock()))
                duplicates += [done + at for at in self._duplicates(db, drafts, nonce)]
                done += sum(len(draft.frame) for draft in drafts)
            if registered:
                self._write(db, sql_outbox.encode([], registered))
        return duplicates

    def accept_received(self, received: Received) -> None:
        """The cluster decodes it when it takes the row, which keeps its order."""
        with self._transaction() as db:
            self._write(db, sql_outbox.encode_received(replace(received, came_at=self._clock())))

    def _store(self) -> LmdbFile | None:
        """None if the folder has no store, or belongs to another user."""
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
            rows = self._writer.newest_rows(last, lambda: self._cursor().taken)
        except (Unreachable, UsageError) as error:
            if not self._is_outbox_used():
                self._next_look = time.monotonic() + _REST_SECONDS
                return None
            raise self._refusal(error) if isinstance(error, Unreachable) else error from None
        taken = set(map(tuple, self._cursor().taken)) if rows else set()  # stored, and not deleted yet
        return next((row.id for row in rows if row not in taken), None)

    def _is_outbox_used(self) -> bool:
        return self._writer.is_used or self._cursor().serial is not None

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

    def _write(self, db: OutboxTransaction, body: bytes) -> int:
        db.write(nonce := ~sql_outbox.new_nonce(), body)
        return nonce

    def _duplicates(self, db: OutboxTransaction, drafts: Sequence[Draft], nonce: int) -> list[int]:
        """An id stays in the database until its row is deleted, and by then the data folder has it. So the database is
        asked first.

        A publisher with no data folder misses the repeat of a message that was taken already. The cluster drops it.
        """
        given = [pair for draft in drafts for pair in zip(draft.positions, draft.ids or ()) if pair[1] is not None]
        names = {id_: self._name_of(id_) for _, id_ in given}
        added = db.note_ids(sorted(names.values()), nonce)
        new = {id_ for id_, name in names.items() if name in added}
        if new and (store := self._store()):
            ids, now = Ids(self._source, self._app.retention), time.time()
            with store.read() as txn:
                new = {id_ for id_ in new if not ids.is_known(txn, id_, now)}
        firsts = {id_: at for at, id_ in reversed(given) if id_ in new}
        return sorted(at for at, id_ in given if firsts.get(id_) != at)

    def _name_of(self, id_: object) -> str:
        return f"{OUTBOX}/{hashlib.blake2b(pack((self._writer.reader, id_)), digest_size=16).hexdigest()}"

    @contextmanager
    def _transaction(self) -> Iterator[OutboxTransaction]:
        try:
            with self._writer.transaction() as db:
                yield db
        except Unreachable as error:
            raise self._refusal(error) from None
