"""Finds the unsettled messages that have an object's key. It cannot be erased until they are applied or given up."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from restante.runtime.ledger.batches import read_report
from restante.runtime.messages.drafts import Draft
from restante.runtime.messages.frames import Frame, FrameIndex, FrameView, Key
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.messages.packing import Buffer
from restante.runtime.operations.cleaning import Pool
from restante.runtime.operations.findings import object_arguments
from restante.runtime.operations.forgetting.subject import Subject
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import local_pool, node, registered_keys, schedule, unformed
from restante.runtime.store.lmdb_file import Txn
from restante.runtime.store.local_pool import BATCHES, CRASH_REPORTS, FOLLOW_UPS, LEDGER, REPORTS
from restante.runtime.store.schedule_records import frames_of, is_whole, stream_prefix
from restante.topology.errors import DamagedRecord

_RUN = "Run `restante run APP --drain`"
_PRUNE = "`restante prune APP` if it has no route"


def _said(subject: Subject, name: str, key: Key) -> str:
    title = ObjectId.of(name, key).title
    return title if (name, key) == (subject.name, subject.key) else f"{title}, which refers to it,"


def _in_frames(subject: Subject, frames: Iterable[Buffer]) -> Iterator[tuple[str, Key]]:
    for data in frames:
        with suppress(DamagedRecord):  # the search afterwards names it
            if subject.packed_key in (view := FrameView(data)).packed_index:
                name = view.label.name
                yield from ((name, key) for key in subject.carriers(view.label.source, name, view.index))


def _in_frame(subject: Subject, source: str, frame: Frame) -> Iterator[tuple[str, Key]]:
    index, name = FrameIndex(frame.keys, frame.parents), frame.label.name
    return ((name, key) for key in subject.carriers(source, name, index))


def at_sources(context: NodeContext, subject: Subject) -> Iterator[str]:
    """A sentence for each message, with the way out."""
    with context.node.read() as txn:
        for name, key in _in_frames(subject, node.FRAMES.values(txn)):
            yield f"{_said(subject, name, key)} is on its way to a receiver. {_RUN}, or {_PRUNE}."
        for lane in registered_keys.lanes(txn):
            if lane.name == subject.name and subject.is_from(lane.source):
                pages = (registered_keys.Registered(*each.value) for each in node.REGISTERED.entries(txn, lane))
                if any(subject.key in page.keys for page in pages):
                    yield f"{subject.title} is registered at {lane.source!r}. {_RUN}, or {_PRUNE}."
        for (source, name, key), _ in unformed.items(txn):
            if (name, key) == (subject.name, subject.key) and subject.is_from(source):
                command = f"restante errors APP discard {object_arguments(name, key)}"
                yield f"{subject.title} has failed at {source!r}. Retry it, or run `{command}`."
        for source, name, key in _scheduled(txn, subject):
            command = f"restante scheduled APP cancel {object_arguments(name, key)}"
            yield f"{_said(subject, name, key)} is scheduled at {source!r}. Run `{command}`."


def _scheduled(txn: Txn, subject: Subject) -> Iterator[tuple[str, str, Key]]:
    for source, name in schedule.totals(txn):
        for _, record in schedule.DUE.under(txn, stream_prefix((source, name))):
            if subject.packed_key in record and is_whole(record):
                yield from ((source, *each) for each in _in_frame(subject, source, frames_of([record])[0]))


def at_receiver(context: NodeContext, pool: Pool, subject: Subject) -> Iterator[str]:
    """For a pool that has just been cleaned, so that its tables are up to date and its frames hold nothing settled."""
    with pool.file.read() as txn:
        at, routed = pool.name(txn), pool.plan(context).classes

        def unsettled(name: str, key: Key) -> str:
            way_out = f"{_RUN}; if it is stuck, `restante errors APP discard {object_arguments(name, key)}`"
            if name not in routed:
                way_out = "It has no route; run `restante prune APP`"
            return f"{_said(subject, name, key)} is unsettled at {at!r}. {way_out}."

        for name, key in _in_frames(subject, local_pool.FRAMES.values(txn)):
            yield unsettled(name, key)
        for stored, head in LEDGER["heads"].containing(txn, subject.packed):
            if subject.is_in_record((stored, head)):
                yield unsettled(*stored[:2])
        if any(subject.is_in_record(batch) for _, batch in BATCHES.containing(txn, subject.packed)):
            yield f"A batch that names {subject.title} is open at {at!r}. {_RUN}."
        stored = (draft for entry in FOLLOW_UPS.entries(txn, "") for draft in entry.value)
        for data, _ in chain(stored, _reported_follow_ups(pool)):
            for name, key in (
                _in_frame(subject, at, Draft.restored(data, None).frame) if subject.packed_key in data else ()
            ):
                yield f"{_said(subject, name, key)} has been published by a handler at {at!r}. {_RUN}."


def _reported_follow_ups(pool: Pool) -> list[Any]:
    with pool.reports.read() as txn:
        reports = [read_report(stored) for table in (REPORTS, CRASH_REPORTS) for _, stored in table.items(txn)]
    return [draft for report in reports for own in (report.follow_ups or {}).values() for draft in own]
