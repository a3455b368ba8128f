"""The ids by which a source recognises a message that is published again, and their expiry."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from restante.runtime.messages.drafts import Accepted
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Records
from restante.topology.errors import InvalidMessage, brief

IDS = Records("ids")  # by source and id: the second of acceptance
OWN_IDS = Records("own_ids")  # the same for the ids that the SQL outbox makes, which are bytes
REQUESTS = Records("requests")  # by source and Idempotency-Key: Request
ANSWERS = Records("answers")  # by source and the key of a remote publisher's request: Answered
ANSWER_SECONDS = 3600.0  # whatever the retention is, since such a key serves only the retries of one call
_OWN_ID_SECONDS = 7 * 86400.0  # these ids only recognise rows that come back when a database is restored
_IDS_A_SWEEP = 8192


class Request(NamedTuple):
    accepted_at: int  # in whole seconds, rounded up
    digest: bytes  # tells a repeat of the request from another request with the same key


class Answered(NamedTuple):
    accepted_at: int
    digest: bytes
    duplicates: Sequence[int]  # the positions that the first answer gave
    cancelled: Sequence[tuple[int, int]] = ()  # and for each cancel its position and its count


def own_id_seconds(retention: float | None) -> float:
    return _OWN_ID_SECONDS if retention is None else min(retention, _OWN_ID_SECONDS)


def lifetimes(retention: float | None) -> dict[Records, float]:
    """The seconds for which each table keeps an id."""
    given = math.inf if retention is None else retention
    return {IDS: given, REQUESTS: given, OWN_IDS: own_id_seconds(retention), ANSWERS: ANSWER_SECONDS}


def table_of(id_: Any) -> Records:
    return OWN_IDS if type(id_) is bytes else IDS


class Ids:
    """One source's ids. An id is forgotten when its time is up, whether or not a sweep has removed it yet."""

    def __init__(self, source: str, retention: float | None) -> None:
        self._source = source
        self._lifetimes = lifetimes(retention)

    def remember(self, txn: Txn, ids: Sequence[Any], now: float, due: float = 0.0) -> list[int]:
        """Stores the ids, and returns the positions of the new messages. A message whose id is None is always new.

        The lifetime of a scheduled message's id begins when it is `due`.
        """
        new, fresh = [], set()
        for at, id_ in enumerate(ids):
            if id_ is None:
                new.append(at)
            elif id_ not in fresh and not self.is_known(txn, id_, now):
                new.append(at)
                fresh.add(id_)
        keep(txn, self._source, fresh, max(now, due))
        return new

    def is_known(self, txn: Txn, id_: Any, now: float) -> bool:
        second = (table := table_of(id_)).get(txn, (self._source, id_))
        return second is not None and now < second + self._lifetimes[table]

    def remember_request(self, txn: Txn, key: str, digest: bytes, now: float) -> bool:
        """Returns whether the request is new. Raises InvalidMessage if its key was used for another."""
        stored = REQUESTS.get(txn, (self._source, key))
        if stored is None or now >= (known := Request(*stored)).accepted_at + self._lifetimes[REQUESTS]:
            REQUESTS.put(txn, (self._source, key), Request(math.ceil(now), digest))
            return True
        if known.digest != digest:
            raise InvalidMessage(f"The Idempotency-Key {brief(key)} was used for another request; make a new one.")
        return False


def earlier_answer(txn: Txn, source: str, key: bytes, digest: bytes) -> Accepted | None:
    """What became of a remote publisher's request, if it has been accepted."""
    if (stored := ANSWERS.get(txn, (source, key))) is None:
        return None
    if (known := Answered(*stored)).digest != digest:
        raise InvalidMessage(f"The Idempotency-Key {key.hex()} was used for another request; make a new one.")
    return Accepted(list(known.duplicates), dict(known.cancelled))


def keep_answer(txn: Txn, source: str, key: bytes, digest: bytes, accepted: Accepted, now: float) -> None:
    answered = Answered(math.ceil(now), digest, accepted.duplicates, list(accepted.cancelled.items()))
    ANSWERS.put(txn, (source, key), answered)


def keep(txn: Txn, source: str, ids: Iterable[Any], now: float) -> None:
    entries: dict[Records, list[tuple[Any, int]]] = {}
    second = math.ceil(now)
    for id_ in ids:
        entries.setdefault(table_of(id_), []).append(((source, id_), second))
    for table, own in entries.items():
        table.put_all(txn, own)


def sweep(txn: Txn, table: Records, start: bytes, before: float) -> bytes | None:
    """Removes one page's ids that were accepted before a time. Returns where the next page starts, if any."""
    entries, following = table.page(txn, start, _IDS_A_SWEEP)
    if table is REQUESTS:
        entries = [(key, Request(*value).accepted_at) for key, value in entries]
    elif table is ANSWERS:
        entries = [(key, Answered(*value).accepted_at) for key, value in entries]
    table.put_all(txn, [(key, None) for key, accepted_at in entries if accepted_at <= before])
    return following
