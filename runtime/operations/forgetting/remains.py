"""Searches the whole data folder for an object, and names what is left of it.

This reads every table, whether or not the code that erases knows it. So what that code misses is reported.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from restante.runtime.messages.frames import FrameView
from restante.runtime.messages.packing import unpack, unseal
from restante.runtime.operations.cleaning import Pool
from restante.runtime.operations.forgetting.subject import Subject
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import ids, local_pool, node, schedule, unformed
from restante.runtime.store.lmdb_file import LmdbFile, Txn
from restante.topology.errors import DamagedRecord

_OF_OTHERS = "unsettled messages of other objects have the key. Let them apply, or discard them"
_IDS = "ids that publishers gave have the key. They recognise repeats, and stay until the topology's retention= ends"
_AT_THE_NODE = {
    node.FRAMES.name: _OF_OTHERS,
    schedule.DUE.name: "scheduled messages of other objects have the key. Let them be sent, or cancel them",
    ids.IDS.name: _IDS,
    ids.REQUESTS.name: _IDS,
    node.UNFORMED.name: "failures at a source have the key. Retry or discard them with `restante errors APP`",
    node.FEEDS.name: "a feed's cursor or error has the key, until that feed moves on",
}
_AT_A_POOL = {
    local_pool.FRAMES.name: _OF_OTHERS,
    local_pool.LEDGER["heads"].name: f"the keys, errors or edits of {_OF_OTHERS}",
    local_pool.LEDGER["later"].name: f"the keys, errors or edits of {_OF_OTHERS}",
    local_pool.MEMOS.name: "what handlers remembered of other objects has the key. Forget those too",
}
_ELSE = "records of other objects, or of work that is under way, have the key. Forget those objects too, or drain"
_UNREADABLE = (DamagedRecord, ValueError, TypeError)


def search(context: NodeContext, pools: list[Pool], subject: Subject) -> Iterator[str]:
    """A sentence for each place."""
    yield from _in_store(context.node, subject, _AT_THE_NODE)
    for pool in pools:
        yield from _in_store(pool.file, subject, _AT_A_POOL)
        yield from _in_store(pool.reports, subject, {})
    yield from _undecodable(context, subject)
    stores = [context.node.path, *(file.path for pool in pools for file in (pool.file, pool.reports))]
    yield from _other_files(context, stores)


def is_in_a_record(context: NodeContext, pools: list[Pool], subject: Subject) -> bool:
    return any(next(_in_store(file, subject, {}), "") for file in (context.node, *(pool.file for pool in pools)))


def _in_store(file: LmdbFile, subject: Subject, meanings: dict[str, str]) -> Iterator[str]:
    with file.read() as txn:
        counts = {table: _count(txn, table, subject) for table in txn.dbs}
    for table, count in counts.items():
        if count:
            yield f"{file.path.name}, {count:,} in {table}: {meanings.get(table, _ELSE)}."


def _count(txn: Txn, table: str, subject: Subject) -> int:
    """Only the records that have the right bytes are unpacked."""
    records, word = txn.raw.cursor(txn.dbs[table]), max(subject.texts, key=len, default=subject.spelled_title)
    if table in (ids.IDS.name, ids.REQUESTS.name) and not subject.texts:
        digits, packed = subject.parts[0], subject.packed_key
        some = (key for key in records.iternext(values=False) if digits in key or key.endswith(packed))
        return sum(_is_in_id(subject, _unpacked(key)) for key in some)
    title, packed = subject.spelled_title, subject.packed
    return sum(
        _has(subject, (_unpacked(key), _decoded(table, record)))
        for key, record in records
        if word in key or word in record or packed in key or packed in record or title in record
    )


def _has(subject: Subject, entry: tuple[object, object]) -> bool:
    return subject.is_in_record(entry) or subject.is_spelled_in(entry)


def _is_in_id(subject: Subject, stored: object) -> bool:
    """A publisher's id is often the object's number, or a text with that in it."""
    source, id_ = stored if isinstance(stored, tuple) else ("", None)
    return isinstance(id_, str | int) and subject.is_from(source) and subject.is_in_text(id_)


def _unpacked(data: bytes) -> object:
    with suppress(*_UNREADABLE):
        return unpack(data)
    return data


def _decoded(table: str, record: bytes) -> object:
    """The bytes themselves if they cannot be read."""
    with suppress(*_UNREADABLE):
        if table != node.FRAMES.name:
            return unpack(unseal(record, table))
        frame = FrameView(record).decode()
        return frame.keys, frame.parents, [bytes(payload) for payload in frame.payloads]
    return record


def _undecodable(context: NodeContext, subject: Subject) -> Iterator[str]:
    """A body may have the key in any encoding, so each that could be of the class counts."""
    with context.node.read() as txn:
        counts = Counter(
            address.source
            for address, failure in unformed.items(txn)
            if failure.received and address.name in (subject.name, *unformed.CLASSLESS)
            if subject.is_from(address.source)
        )
    for source, count in counts.items():
        yield (
            f"{count:,} at {source!r} could not be decoded, so nobody knows whose they are. "
            "Retry or discard them with `restante errors APP`."
        )


def _other_files(context: NodeContext, stores: list[Path]) -> Iterator[str]:
    """These are not searched, since a workbook is compressed and a store's free pages cannot be read as records."""
    folder = context.folder
    for path in sorted(folder.dropped_copies()):
        yield f"{path} is the copy of a dropped file, and may have it. It goes when that file has been read."
    own = {store.name for store in stores}
    for path in sorted(folder.store.iterdir()):
        if path.is_dir() and path.name.startswith("replaced-") and not any(path.glob("*.lmdb*")):
            continue
        if path.name not in {*own, "lost+found"} and not path.name.endswith(("-lock", "-writer", "-origin")):
            yield f"{path} is not in use, and may have it. Remove that."
