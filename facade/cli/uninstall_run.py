"""`restante uninstall`. Each form returns what it removed."""

import os

from restante.actors.launcher import lock_folder
from restante.cli import apps
from restante.connectors.opening import uninstall_capture
from restante.runtime.folder import Folder
from restante.syncing import mirror
from restante.syncing.pair import Pair
from restante.topology.databases import Database
from restante.topology.errors import RestanteError, UsageError


def _capture(database: Database, topology: str, source: str) -> list[str]:
    return [f"the capture triggers and their log from {database}"] * uninstall_capture(database, topology, source)


def of_pair(pair: Pair) -> list[str]:
    if pair.folder.is_running():
        raise RestanteError("This sync is running; stop it first.")
    removed = _capture(pair.source, pair.name, mirror.SOURCE)
    return removed + [f"the receipts and the data folder {pair.folder.path}"] * pair.forget()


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
