"""Puts a backup in the place of a data folder's stores, and keeps those aside.

Invariants:

1. Nothing changes until a verified copy of the backup is on the data folder's disk.
2. While the folder's `restoring` note exists no store opens, so a mix of old and new files never runs.
3. The note names the place for the old stores. That place gets its name when it has them all, so a restore that follows
   an interrupted one knows whether the stores that it finds are old ones, or that restore's own.
"""

import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

from restante.runtime.operations import backup_manifest
from restante.runtime.operations.backup_manifest import Manifest
from restante.runtime.store import disk, instants, opening, schedule_restores, swapping
from restante.runtime.store.folder import Folder
from restante.topology.app import Topology
from restante.topology.errors import UsageError

_PRINT_OWNER = """
import sys
from pathlib import Path
from restante.runtime.store import folder, node, opening
with opening.open_node(folder.Folder(Path(sys.argv[1]))).read() as txn:
    print(node.Identity(*node.META.get(txn, "identity")).topology, end="")
"""
_OWNER_SECONDS = 30.0


def require_same(manifest: Manifest, app: Topology) -> None:
    if (theirs := _title(manifest.topology, manifest.node)) != (ours := _title(app.name, app.node)):
        raise UsageError(f"This is a backup of {theirs}, not of {ours}; check APP, --node and the backup's folder.")


def _title(topology: str, node: str) -> str:
    return f"node {node!r} of the topology {topology!r}" if node else f"the topology {topology!r}"


def owner(folder: Folder) -> str | None:
    """The topology whose stores the folder has, if they can be read. Another process reads: damage may kill it."""
    if not folder.node.exists():
        return None
    try:
        command = [sys.executable, "-P", "-c", _PRINT_OWNER, str(folder.path)]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=_OWNER_SECONDS).stdout
    except subprocess.SubprocessError:
        return None


def would_replace(folder: Folder) -> bool:
    """Whether the folder has stores that no restore has been allowed to replace yet."""
    return bool(folder.stores()) and not folder.restoring.exists()


def restore(folder: Folder, backup: Path, manifest: Manifest) -> Path | None:
    """Returns where the old stores are, if there were any. The caller holds the cluster's lock."""
    staged = Folder(folder.store / "incoming")
    try:
        with disk.naming_errors(folder.node):
            _stage(backup, manifest, staged)
            # A publisher that is inside a commit would otherwise be told that a file which is gone has its message.
            with instants.locked(opening.open_all(folder)):
                aside = _begin(folder)
                _move_aside(folder, aside)
                _move_in(folder, staged)
                folder.restoring.unlink()
                disk.sync(folder.store)
            if any(aside.iterdir()):
                return aside
            aside.rmdir()
            return None
    finally:
        shutil.rmtree(staged.path, ignore_errors=True)


def _stage(backup: Path, manifest: Manifest, staged: Folder) -> None:
    shutil.rmtree(staged.path, ignore_errors=True)
    if disk.spare_bytes(staged.path) < (size := sum(content.size for content in manifest.files.values())):
        raise disk.no_room_to_copy(staged.path, "the backup", size)
    for made in (staged.path, staged.store, staged.files):
        made.mkdir(0o700)
    for name in manifest.files:
        with (backup / name).open("rb") as file:
            disk.copy_private(file, staged.path / name)
    backup_manifest.verify(staged.path, manifest)
    node = opening.open_node(staged)
    try:
        schedule_restores.mark_as_copy(node)
    finally:
        node.close()


def _begin(folder: Folder) -> Path:
    if not (name := folder.restoring.exists() and folder.restoring.read_text()):
        name = f"replaced-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(2)}"
        disk.write_private(folder.restoring, name.encode())
        disk.sync(folder.store)
    with swapping.folder_lock(folder.store):  # waits for those who looked for the note before it was there
        return folder.store / name


def _move_aside(folder: Folder, aside: Path) -> None:
    if aside.exists():
        for path in folder.stores():
            path.unlink()
    else:
        (partial := swapping.beside(aside, "partial")).mkdir(0o700, exist_ok=True)
        for path in folder.stores():
            path.replace(partial / path.name)
        disk.sync(partial)
        partial.replace(aside)
    for path in folder.companions():
        path.unlink()
    disk.sync(folder.store)


def _move_in(folder: Folder, staged: Folder) -> None:
    for path in staged.stores():
        path.replace(swapping.successor(place := folder.store / path.name))
        # The file system may give it the inode of an earlier file, for which a publisher would then take it.
        swapping.swap_in(place, swapping.FileId(secrets.randbits(63), b""))
    for path in staged.dropped_copies():
        folder.files.mkdir(0o700, exist_ok=True)
        with path.open("rb") as file:
            disk.copy_private(file, folder.files / path.name)
        disk.sync_folders(folder.files / path.name)
    disk.sync_folders(folder.node)
