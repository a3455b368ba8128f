"""The ids by which a source recognises a message that is published again, and their expiry."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Records
from restante.topology.errors import InvalidMessage, brief

IDS = Records("ids")  # by source and id: the second of acceptance
OWN_IDS = Records("own_ids")  # the same for those that the SQL outbox makes, which are bytes
REQUESTS = Records("requests")  # by source and Idempotency-Key: the second, and the request's digest
_OWN_ID_SECONDS = 7 * 86400.0  # they serve only to know the rows that come back with a restored database
_A_SWEEP = 8192


def own_id_seconds(retention: float | None) -> float:
    return _OWN_ID_SECONDS if retention is None else min(retention, _OWN_ID_SECONDS)


def lifetimes(retention: float | None) -> dict[Records, float]:
    """The seconds for which each table keeps an id."""
    given = math.inf if retention is None else retention
    return {IDS: given, REQUESTS: given, OWN_IDS: own_id_seconds(retention)}


def table_of(id_: Any) -> Records:
    return OWN_IDS if type(id_) is bytes else IDS


class Ids:
    """One source's. An id is forgotten when its time is up, whether or not a sweep has removed it yet."""

    def __init__(self, source: str, retention: float | None) -> None:
        self._source = source
        self._lifetimes = lifetimes(retention)

    def remember(self, txn: Txn, ids: Sequence[Any], now: float) -> list[int]:
        """Returns the positions of those that are new, or None."""
        new, fresh = [], set()
        for at, id_ in enumerate(ids):
            if id_ is None:
                new.append(at)
            elif id_ not in fresh and not self.is_known(txn, id_, now):
                new.append(at)
                fresh.add(id_)
        keep(txn, self._source, fresh, now)
        return new

    def is_known(self, txn: Txn, id_: Any, now: float) -> bool:
        second = (table := table_of(id_)).get(txn, (self._source, id_))
        return second is not None and now < second + self._lifetimes[table]

    def remember_request(self, txn: Txn, key: str, digest: bytes, now: float) -> bool:
        """Returns whether it is new."""
        known = REQUESTS.get(txn, (self._source, key))
        if known is None or now >= known[0] + self._lifetimes[REQUESTS]:
            REQUESTS.put(txn, (self._source, key), (math.ceil(now), digest))
            return True
        if known[1] != digest:
            raise InvalidMessage(f"The Idempotency-Key {brief(key)} was used for another request; make a new one.")
        return False


def keep(txn: Txn, source: str, ids: Iterable[Any], now: float) -> None:
    entries: dict[Records, list[tuple[Any, int]]] = {}
    second = math.ceil(now)
    for id_ in ids:
        entries.setdefault(table_of(id_), []).append(((source, id_), second))
    for table, own in entries.items():
        table.put_all(txn, own)


def sweep(txn: Txn, table: Records, start: bytes, before: float) -> bytes | None:
    """Removes one page's ids that were accepted before a time. Returns where the next page starts."""
    entries, following = table.page(txn, start, _A_SWEEP)
    table.put_all(txn, [(key, None) for key, value in entries if (value[0] if table is REQUESTS else value) <= before])
    return following
