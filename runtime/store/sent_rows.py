"""A digest of each row that a source's table has published, so that a change which no trigger saw can be found."""

import hashlib
from collections.abc import Mapping
from typing import Any

from restante.runtime.messages.packing import pack_plain
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import SENT

_A_PAGE = 4096


def _table(source: str, name: str) -> bytes:
    return hashlib.blake2b(pack_plain((source, name)), digest_size=6).digest()


def put(txn: Txn, source: str, name: str, rows: Mapping[str, Any]) -> None:
    """A row's name has to be short, or the table's rows would not stand together."""
    table = _table(source, name)
    SENT.put_all(txn, (((table, row), value) for row, value in rows.items()))


def page(txn: Txn, source: str, name: str, start: bytes) -> tuple[list[tuple[str, Any]], bytes | None]:
    """As `Records.page`."""
    table = _table(source, name)
    entries, following = SENT.page(txn, start or pack_plain((table, "")), _A_PAGE)
    own = [(row, value) for (owner, row), value in entries if owner == table]
    return own, following if len(own) == len(entries) else None
