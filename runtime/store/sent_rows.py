"""A digest of each row that a source's table has published, so that a change which no trigger saw can be found."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from restante.runtime.messages.packing import pack_plain
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.node import SENT

_ROWS_A_PAGE = 4096


def _table_prefix(source: str, name: str) -> bytes:
    return hashlib.blake2b(pack_plain((source, name)), digest_size=6).digest()


def put(txn: Txn, source: str, name: str, rows: Mapping[str, Any]) -> None:
    """None deletes. A row's name must be short: a long key is stored by its hash, where `page` would not find it."""
    table = _table_prefix(source, name)
    SENT.put_all(txn, (((table, row), value) for row, value in rows.items()))


def get(txn: Txn, source: str, name: str, rows: Sequence[str]) -> list[Any]:
    table = _table_prefix(source, name)
    return [SENT.get(txn, (table, row)) for row in rows]


def page(txn: Txn, source: str, name: str, start: bytes) -> tuple[list[tuple[str, Any]], bytes | None]:
    """One table's rows from `start` on (empty for the first page), and where the next page starts, if any."""
    table = _table_prefix(source, name)
    entries, following = SENT.page(txn, start or pack_plain((table, "")), _ROWS_A_PAGE)
    own = [(row, value) for (owner, row), value in entries if owner == table]
    return own, following if len(own) == len(entries) else None
