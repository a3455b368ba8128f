"""Takes a backup of a data folder, while its cluster and its publishers go on."""

import os
import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from restante.runtime.operations import audit, backup_manifest
from restante.runtime.operations.backup_manifest import Manifest
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import copying, disk, instants
from restante.runtime.store.folder import Folder
from restante.topology.errors import StoreError, UsageError


def back_up(context: NodeContext, to: Path, *, is_sync: bool = False) -> Manifest:
    """`to` must be new or empty. If this fails, it is left empty."""
    backup = _claim(context.folder, to.resolve())
    try:
        with disk.naming_errors(backup.store):
            taken_at = context.clock()
            _copy(context.folder, backup)
            _check(context, backup)
            files = {str(path.relative_to(backup.path)): backup_manifest.content_of(path) for path in backup.contents()}
            manifest = Manifest(backup_manifest.FORMAT, context.app.name, context.app.node, is_sync, taken_at, files)
            backup_manifest.write(backup.path, manifest)
    except BaseException:
        for made in backup.path.glob(f"{backup_manifest.NAME}*"):
            made.unlink()
        for made in (backup.store, backup.files):
            shutil.rmtree(made, ignore_errors=True)
        raise
    return manifest


def _claim(folder: Folder, to: Path) -> Folder:
    if any(to.is_relative_to(inner.resolve()) for inner in (folder.store, folder.run, folder.files)):
        raise UsageError(f"{to} is among the data folder's own files; give a folder outside {folder.path}.")
    backup = Folder(to)
    try:
        to.mkdir(0o700, parents=True, exist_ok=True)
        if any(to.iterdir()):
            raise UsageError(f"{to} is not empty; give each backup a new folder.")
        backup.store.mkdir(0o700)  # of two backups that begin at once, one fails here
    except OSError as error:
        raise UsageError(f"No backup can be made in {to}: {error.strerror}. Give another folder.") from None
    return backup


def _copy(folder: Folder, backup: Folder) -> None:
    with instants.snapshots(folder) as snapshots, ExitStack() as stack:
        # A feed checks its copy against a digest in the store, so one that changes meanwhile does no harm.
        dropped = {}
        for path in folder.dropped_copies():
            with suppress(FileNotFoundError):
                dropped[path.name] = stack.enter_context(path.open("rb"))
        for name, file in dropped.items():
            backup.files.mkdir(0o700, exist_ok=True)
            disk.copy_private(file, backup.files / name)
            disk.sync(backup.files)
        for txn, reading in snapshots:
            with reading:
                copying.copy(txn, backup.store / txn.name)


def _check(context: NodeContext, backup: Folder) -> None:
    """Reads the copy, which shows faults of the stores and of the copying alike."""
    copied = replace(context, folder=backup, files={}, is_worker=False)
    try:
        findings = audit.damage(copied)
    finally:
        for file in copied.files.values():
            file.close()
    if findings:
        own = audit.damage(context) or [f"The copy in {backup.path} does not read back as written; check that disk."]
        raise StoreError("\n".join(["No backup was made.", *own]))
    for path in set(backup.store.iterdir()).difference(backup.contents()):
        os.unlink(path)  # the locks that reading has made
    disk.sync(backup.store)
