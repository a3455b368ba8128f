"""`restante uninstall`. Each form returns what it removed."""

import os
from dataclasses import replace

from restante.actors.launcher import lock_folder
from restante.cli import apps
from restante.connectors.opening import capture_logs, capture_named, open_reader, uninstall_capture
from restante.runtime.store.folder import Folder
from restante.syncing import mirror
from restante.syncing.pair import Pair
from restante.topology.databases import Database
from restante.topology.errors import RestanteError, UsageError, choices


def _everywhere(database: Database) -> Database:
    """A log may be in a schema that has been renamed."""
    return replace(database, all_schemas=database.has_schemas)


def _logs(database: Database) -> list[str]:
    with open_reader(database) as reader:
        return capture_logs(reader)


def _capture(database: Database, topology: str, source: str) -> list[str]:
    return [f"{removed} from {database}" for removed in uninstall_capture(database, topology, source)]


def _refuse_others(database: Database) -> None:
    if logs := _logs(database):
        raise UsageError(
            f"{database} has no capture under these names, but it has others: {', '.join(logs)}. They are "
            "another sync's or topology's, or came with a dump, or the URLs were spelled otherwise. "
            "To remove one, run `restante uninstall SOURCE_URL --log NAME`."
        )


def of_pair(pair: Pair) -> list[str]:
    if pair.folder.is_running():
        raise RestanteError("This sync is running; stop it first.")
    removed = _capture(_everywhere(pair.source), pair.name, mirror.SOURCE)
    removed += [f"the receipts and the data folder {pair.folder.path}"] * pair.forget()
    if not removed:
        _refuse_others(pair.source)
    return removed


def of_log(database: Database, name: str) -> list[str]:
    if name not in (logs := _logs(database)):
        raise UsageError(f"{database} has no log {name!r}. {choices(name, logs)}")
    with open_reader(database if database.schema else _everywhere(database), writable=True) as reader:
        return [f"{removed} of {name} from {database}" for removed in capture_named(reader, name).uninstall()]


def of_app(spec: str, node: str | None) -> list[str]:
    if "://" in spec or os.path.isdir(spec):
        raise UsageError("For a sync, give both of its URLs: restante uninstall SOURCE_URL TARGET_URL.")
    app = apps.load(spec, node)
    lock = lock_folder(Folder(app.data_dir).prepare())
    try:
        databases = {name: source.database for name, source in app.sources.items() if source.database}
        return [text for name, database in databases.items() for text in _capture(database, app.name, name)]
    finally:
        os.close(lock)
