"""A source database and its copy: which tables they share, and the data folder of the sync between them."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from restante.actors.launcher import lock_folder
from restante.connectors.opening import connector, open_reader
from restante.connectors.schema import RECEIPTS, Table, find_name
from restante.connectors.sql_reader import SqlReader
from restante.runtime.applying.receipts import ledger_name
from restante.runtime.folder import Folder
from restante.runtime.loading import from_factory
from restante.runtime.store import local_pool, node
from restante.syncing import mirror
from restante.topology.app import Topology
from restante.topology.databases import SQLITE, Database
from restante.topology.errors import UsageError, choices

_SPEC = "sync"  # in the node's store, for operators' commands


def stored_spec(folder: Folder) -> mirror.Spec | None:
    if not folder.node.is_file():
        return None
    with node.open_node(folder).read() as txn:
        data = node.META.get(txn, _SPEC)
    return msgspec.json.decode(data, type=mirror.Spec) if data else None


def topology_of(spec: mirror.Spec, folder: Folder) -> Topology:
    return from_factory(mirror.build, msgspec.json.decode(msgspec.json.encode(spec)), str(folder.path))


@dataclass
class Pair:
    source: Database
    target: Database
    only: Sequence[str] = ()
    without: Sequence[str] = ()
    data_dir: Path | None = None

    def __post_init__(self) -> None:
        ends = [re.sub(r"\W+", "_", Path(end.shown.partition("?")[0]).stem)[:30] for end in (self.source, self.target)]
        both = hashlib.blake2b(f"{self.source} {self.target}".encode(errors="replace"), digest_size=4).hexdigest()
        self.name = f"sync-{ends[0]}-{ends[1]}-{both}"
        self.folder = Folder(
            Path(self.data_dir or os.environ.get("RESTANTE_DATA") or Path(".restante", self.name)).absolute()
        )

    def earlier(self) -> mirror.Spec | None:
        """What the data folder was last used for."""
        if self.folder.node.is_file():
            node.claim(node.open_node(self.folder), self.name)
        return stored_spec(self.folder)

    def chosen(self, source: SqlReader) -> dict[str, Table]:
        tables = source.tables()
        for name in [*self.only, *self.without]:
            if find_name(name, tables) is None:
                raise UsageError(f"{self.source} has no table {name!r}. {choices(name, tables)}")
        only, without = ({find_name(name, tables) for name in names} for names in (self.only, self.without))
        picked = {name: table for name, table in tables.items() if (not only or name in only) and name not in without}
        if not picked:
            raise UsageError(f"{self.source} has no tables to copy; check the URL and the schema.")
        for table in picked.values():
            table.check_readable()
        return picked

    def _target_tables(self, source: SqlReader, *, may_be_missing: bool) -> dict[str, Table]:
        if self.target.dialect == SQLITE and not os.path.exists(self.target.location):
            if may_be_missing:
                return {}
            raise UsageError(f"There is no file {self.target.location}; check the URL, or add --create to make it.")
        with open_reader(self.target) as target:
            theirs = target.tables()
            if target.identity() == source.identity():
                raise UsageError(
                    f"The source and the target are the same database, {self.source}; name another target."
                )
            return theirs

    def create(self) -> tuple[int, list[str]]:
        """Makes the tables that the target lacks. Returns how many, and what of the source it does not get."""
        with open_reader(self.source) as source:
            picked, theirs = self.chosen(source), self._target_tables(source, may_be_missing=True)
            missing = [table for name, table in picked.items() if find_name(name, theirs) is None]
            self._check_columns({name: table for name, table in picked.items() if table not in missing}, theirs)
            for table in missing:
                for key in table.foreign_keys:
                    if (
                        key.parent not in picked
                        and key.parent in source.tables()
                        and find_name(key.parent, theirs) is None
                    ):
                        raise UsageError(
                            f"The table {table.name!r} refers to {key.parent!r}, which is not chosen; add it."
                        )
            if not missing:
                return 0, []
            return len(missing), [
                *connector(self.target).create(self.target, source, missing),
                *source.left_out(),
            ]

    def _check_columns(self, picked: dict[str, Table], theirs: dict[str, Table]) -> None:
        for name, table in picked.items():
            if (other := find_name(name, theirs)) is None:
                raise UsageError(f"{self.target} has no table {name!r}; add --create, or leave it out with --exclude.")
            for column in table.columns.values():
                if find_name(column.name, theirs[other].columns) is None and not column.generated:
                    raise UsageError(
                        f"The table {other!r} of {self.target} lacks the source's column {column.name!r}; add it."
                    )

    def spec(self, *, follows: bool, workers: int | None = None) -> mirror.Spec:
        with open_reader(self.source) as source:
            picked, theirs = self.chosen(source), self._target_tables(source, may_be_missing=False)
            self._check_columns(picked, theirs)
            spec = mirror.Spec(self.name, self.source.url, self.target.url, picked, {}, {}, {}, [], follows, workers)
            with open_reader(self.target) as target:
                for name, table in picked.items():
                    other = theirs[find_name(name, theirs) or ""]
                    twins = {own: other.columns.get(find_name(own, other.columns) or "") for own in table.columns}
                    spec.keys[name] = key = _key(source, table)
                    spec.unwritten[name] = [own for own, twin in twins.items() if twin is None or twin.generated]
                    spec.folded[name] = [
                        own for own in key if table.columns[own].collation and (twin := twins[own]) and twin.collation
                    ]
                    if not key and target.is_empty(other.name):
                        spec.empty.append(name)
        return spec

    def require_followed_tables(self, spec: mirror.Spec) -> None:
        """Running with other tables would change the triggers, and so drop the deletes that they have logged."""
        earlier = self.earlier()
        if earlier and earlier.follows and (others := earlier.tables.keys() ^ spec.tables.keys()):
            raise UsageError(
                f"This pair is followed with another choice of tables, as to {min(others)!r}. "
                "Give the options that its sync has, or change the choice with `sync --follow`."
            )

    def remember(self, spec: mirror.Spec) -> None:
        """Stores the spec, without passwords, so that the data folder can stand for the topology."""
        store = node.open_node(self.folder.prepare())
        node.claim(store, self.name)
        with store.write() as txn:
            public = msgspec.structs.replace(spec, source=self.source.shown, target=self.target.shown)
            node.META.put(txn, _SPEC, msgspec.json.encode(public))

    def advance_sequences(self, tables: Sequence[str]) -> None:
        with open_reader(self.source) as source, open_reader(self.target, writable=True) as target:
            target.advance_sequences(tables, source.sequences())

    def forget(self) -> bool:
        """Removes the data folder, and its receipts from the target. Returns whether there was one."""
        if self.earlier() is None:
            return False
        lock = lock_folder(self.folder.prepare())
        try:
            if self.target.dialect != SQLITE or os.path.exists(self.target.location):
                with local_pool.open_pool(self.folder.pool(mirror.TARGET)).read() as txn:
                    ledger = ledger_name(local_pool.read_summary(txn))
                with open_reader(self.target, writable=True) as target:
                    _drop_receipts(target, ledger)
            self.folder.remove()
        finally:
            os.close(lock)
        for folder in [self.folder.path, *[self.folder.path.parent] * (self.folder.path.parent.name == ".restante")]:
            if not any(folder.iterdir()) and folder != Path.cwd():
                folder.rmdir()
        return True


def _key(source: SqlReader, table: Table) -> tuple[str, ...]:
    """The primary key, or else a unique key that cannot be NULL. SQLite lets a primary key hold NULLs."""
    if table.primary_key and not source.has_nulls(table, table.primary_key):
        return table.primary_key
    return next((key for key in table.unique_keys if not any(table.columns[name].nullable for name in key)), ())


def _drop_receipts(target: SqlReader, ledger: str) -> None:
    if target.has_table(RECEIPTS):
        with target.writing():
            target.run(f"DELETE FROM {RECEIPTS} WHERE ledger = $1", [ledger])
            if target.is_empty(RECEIPTS):
                target.run(f"DROP TABLE {RECEIPTS}")
