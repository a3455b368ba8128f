"""How much address space a store's memory map takes.

A map must cover its whole file, and cannot grow during a transaction. So it is huge from the start, which costs nothing
unless address space is limited. If it is, maps are *tight*: each is fitted to its file when a transaction begins.
"""

import resource
from pathlib import Path
from typing import Any

from restante.topology.errors import StoreError

_HUGE_BYTES = 2**38
_UNKNOWN_LIMIT_BYTES = 2**35  # stands in where no limit is set, and a huge map was refused all the same
_WRITE_SHARE, _READ_SHARE = 10, 1024  # of the limit: the room for a transaction's own pages, and for others' commits
MOST_ROOMY = 2  # how many idle tight maps keep their room to write


def limit() -> int | None:
    soft, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if soft == resource.RLIM_INFINITY else soft


def huge(max_bytes: int) -> int:
    return max(_HUGE_BYTES, 4 * max_bytes)


def room(*, write: bool) -> int:
    """What a tight map has beyond its file."""
    return min(limit() or _UNKNOWN_LIMIT_BYTES, _UNKNOWN_LIMIT_BYTES) // (_WRITE_SHARE if write else _READ_SHARE)


def allocated(env: Any) -> int:
    return int((env.info()["last_pgno"] + 1) * env.stat()["psize"])


def spare(env: Any) -> int:
    """Negative if the file has outgrown the map."""
    return int(env.info()["map_size"]) - allocated(env)


def has_room_to_write(env: Any) -> bool:
    return spare(env) > 3 * room(write=False)


def fit(env: Any, *, write: bool) -> None:
    """No transaction may be open. If this fails, `env` is closed."""
    env.set_mapsize(allocated(env) + room(write=write) + room(write=False))


def shortage(path: Path | str, what: str) -> StoreError:
    if (most := limit()) is None:
        return StoreError(f"{path} {what}: this process is out of memory or address space. Nothing accepted is lost.")
    return StoreError(
        f"{path} {what}: this process may use only {most:,} bytes of address space (ulimit -v). Nothing accepted is "
        "lost; raise that limit, or limit memory in its place."
    )
