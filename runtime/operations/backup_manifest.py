"""What a backup holds. The manifest is written last, so a folder without one is no backup.

manifest.json
store/*.lmdb    as in the data folder, without their free pages
files/*         the data folder's copies of the dropped files that were being read
"""

import hashlib
from pathlib import Path

import msgspec

from restante.runtime.store import disk
from restante.runtime.store.folder import is_backed_up
from restante.topology.errors import StoreError, UsageError

FORMAT = 1
NAME = "manifest.json"


class Content(msgspec.Struct, frozen=True):
    size: int
    sha256: str


class _Versioned(msgspec.Struct, frozen=True):
    format: int


class Manifest(_Versioned, frozen=True):
    topology: str
    node: str  # empty for a topology that runs whole
    is_sync: bool
    taken_at: float  # all that was accepted before this is in the backup, or had been settled
    files: dict[str, Content]  # by their paths within the backup


def content_of(path: Path) -> Content:
    with path.open("rb") as file:
        return Content(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def write(backup: Path, manifest: Manifest) -> None:
    disk.write_private(draft := backup / f"{NAME}-new", msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    draft.replace(backup / NAME)
    disk.sync_folders(backup.absolute() / NAME)


def read(backup: Path) -> Manifest:
    try:
        data = (backup / NAME).read_bytes()
        if (found := msgspec.json.decode(data, type=_Versioned).format) != FORMAT:
            raise UsageError(
                f"The backup {backup} has format {found}, and this release reads {FORMAT}; upgrade Restante."
            )
        manifest = msgspec.json.decode(data, type=Manifest)
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(
            f"{backup} has no {NAME}, so it is no backup, or one that was interrupted; give a folder that "
            "`restante backup` has finished."
        ) from None
    except (OSError, msgspec.DecodeError) as error:
        raise _unusable(backup, f"its {NAME} cannot be read ({error})") from None
    if "store/node.lmdb" not in manifest.files or not all(map(is_backed_up, manifest.files)):
        raise _unusable(backup, f"its {NAME} does not list the files of a data folder")
    return manifest


def verify(backup: Path, manifest: Manifest) -> None:
    for name, content in manifest.files.items():
        try:
            if content_of(backup / name) != content:
                raise _unusable(backup, f"its file {name} is not as it was written")
        except OSError as error:
            raise _unusable(backup, f"its file {name} cannot be read ({error.strerror})") from None


def _unusable(backup: Path, why: str) -> StoreError:
    return StoreError(f"The backup {backup} cannot be used: {why}. Nothing was changed; use another backup.")
