"""Erases an object from the node's store."""

from collections.abc import Iterator, Sequence
from typing import Any

from restante.runtime.messages.codec import Codec
from restante.runtime.messages.frames import Key
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations.forgetting.subject import Subject
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import latest, node, schedule, sent_rows
from restante.runtime.store.high_water import HIGH_WATER
from restante.runtime.store.ids import IDS
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.records import Entry
from restante.topology.errors import InvalidMessage


def _sources(context: NodeContext, txn: Txn, subject: Subject) -> list[str]:
    """Those that have left the topology count too."""
    streams = [*(key[:2] for key, _ in HIGH_WATER.items(txn)), *schedule.counts(txn)]
    return sorted(filter(subject.is_from, {*context.app.sources, *(source for source, _ in streams)}))


def _keys(codec: Codec, rows: Sequence[Any]) -> list[Key]:
    """None for a row that was recorded under another key, or that has none which is valid."""
    try:
        if all(len(row) == len(codec.declared.key) for row in rows):
            return codec.keys_from_target(rows)
    except InvalidMessage:
        pass
    middle = len(rows) // 2
    return _keys(codec, rows[:middle]) + _keys(codec, rows[middle:]) if middle else [None]


def sent_names(context: NodeContext, subject: Subject) -> dict[str, list[str]]:
    """By source, the names under which its table has recorded the object's row. Only formation adds to those."""
    with context.node.read() as txn:
        found = {source: list(_sent(context, txn, source, subject)) for source in _sources(context, txn, subject)}
    return {source: names for source, names in found.items() if names}


def _sent(context: NodeContext, txn: Txn, source: str, subject: Subject) -> Iterator[str]:
    codec = context.codecs[subject.name]
    start: bytes | None = b""
    while start is not None:
        entries, start = sent_rows.page(txn, source, subject.name, start)
        if rows := [values for _, (_, values) in entries]:
            yield from (name for (name, _), key in zip(entries, _keys(codec, rows)) if key == subject.key)


def other_spellings(context: NodeContext, readings: Sequence[Subject]) -> Iterator[str]:
    """A sync's class has no types, so only its database knows that two texts are one timestamp, UUID or address."""
    name = readings[0].name
    for source, declared in context.app.sources.items():
        table = declared.tables.get(name)
        if table and table.mirror and all(each.texts for each in readings):
            with context.node.read() as txn:
                has_rows = bool(sent_rows.page(txn, source, name, b"")[0])
            if has_rows and not any(sent_names(context, each) for each in readings):
                yield (
                    f"The sync records the key of each row of {name}, and none is spelled just so. If the row is still "
                    "at the source, give its key as that database casts it to text, with instants in UTC."
                )


def costs(context: NodeContext, subject: Subject) -> Iterator[str]:
    for source in sent_names(context, subject):
        yield (
            f"Source {source!r} no longer knows that its table has sent the row. A comparison would send it again, "
            "and would not delete it from the target if it has gone; so delete it and drain first."
        )
    with context.node.read() as txn:
        for source in _sources(context, txn, subject):
            if IDS.get(txn, (source, (subject.name, subject.key))) is not None:
                yield f"Source {source!r} no longer knows that it has happened. A repeat would be applied again."
            if latest.has(txn, (source, subject.name), subject.key):
                yield f"Source {source!r} has messages that it could not decode. A retry of one may bring it back."


def erase(context: NodeContext, txn: Txn, subject: Subject, sent: dict[str, list[str]]) -> None:
    """Touched keys only matter to a former that is running, and none is."""
    name, key = subject.name, subject.key
    for source in _sources(context, txn, subject):
        IDS.put(txn, (source, (name, key)), None)
        latest.forget(txn, (source, name), key)
        schedule.forget_outcomes(txn, (source, name), key)
        sent_rows.put(txn, source, name, dict.fromkeys(sent.get(source, ())))
        node.TOUCHED.revise(txn, (source, name), subject.taken_out_of)
    node.ACTIONS.revise(txn, "", lambda action: _without_titles(subject, action))


def _without_titles(subject: Subject, action: Entry) -> Entry:
    """The ids of the messages go too, since each is a digest of its key."""

    def cleared(title: str) -> str:
        name, _, rest = title.partition(" ")
        is_own = title in (subject.title, ObjectId.of(subject.name, subject.key).title)
        return f"{name} (forgotten)" if is_own or (not rest[:1].isalpha() and subject.is_spelled_in(rest)) else title

    titles = list(action.value.get("objects", ()))
    if (left := list(map(cleared, titles))) == titles:
        return action
    return action._replace(
        value={name: value for name, value in action.value.items() if name != "ids"} | {"objects": left}
    )
