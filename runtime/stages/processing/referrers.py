"""Finds the rows that a delete has to wait for. Under ON DELETE CASCADE an early delete would erase them silently."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from restante.runtime.ledger.outcomes import Blocked, Outcome
from restante.runtime.ledger.records import Kind
from restante.runtime.messages.keys import digest
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.ports.target import Obstacle, Row, Target
from restante.runtime.stages.processing.job import Job
from restante.topology.errors import InvalidMessage

_MOST_OBSTACLES = 1000  # that one message notes; the others show when those have gone
Obstacles = dict[ObjectId, str]  # each with what is said of it


def blocked_by(obstacles: Obstacles) -> Outcome:
    return Blocked(f"{{}} {next(iter(obstacles.values()))}", Kind.BLOCKED, objects=tuple(obstacles))


def object_of(job: Job, obstacle: Obstacle, at: int) -> ObjectId:
    codec = job.context.codecs[obstacle.mapping.message_class.name]
    try:
        key = digest(obstacle.key) if obstacle.mapping.is_keyless else codec.keys_from_target([obstacle.key])[0]
    except InvalidMessage:  # a row that no message could have brought, such as one whose key is NULL
        key = ascii(list(obstacle.key))[:200]
    return job.object_id(codec.name, key, at)


def _by_class(job: Job, span: Iterable[int]) -> Iterator[tuple[str, list[int], list[Row]]]:
    """Each class with its positions and their keys."""
    by_class = defaultdict(list)
    for at in span:
        by_class[job.batch.object_ids[at].name].append(at)
    for name, positions in by_class.items():
        keys = job.context.codecs[name].key_rows([job.batch.object_ids[at].key for at in positions])
        yield name, positions, list(keys)


def _routed_children(job: Job, name: str) -> list[str]:
    layout = job.context.layout
    return [
        child for child in layout.lineage.children(name) if child in layout.plan(job.worker_context.receiver).classes
    ]


def mapped_referrers(job: Job, target: Target, span: Iterable[int]) -> dict[int, Obstacles]:
    """The objects of `table()` classes whose rows refer to those at these positions."""
    context, receiver = job.context, job.worker_context.receiver
    found: dict[int, Obstacles] = defaultdict(dict)
    for name, positions, keys in _by_class(job, span):
        if name in receiver.tables:
            pairs = target.referrers(receiver.tables[name], keys, _MOST_OBSTACLES)
        else:
            tables = [receiver.tables[child] for child in _routed_children(job, name) if child in receiver.tables]
            pairs = [pair for table in tables for pair in target.children(table, name, keys, _MOST_OBSTACLES)]
        per_source = name not in receiver.tables and context.app.classes[name].scope == "source"
        for index, obstacle in pairs:
            object_id = object_of(job, obstacle, at := positions[index])
            # A row means the parent of its own source, whatever key another source has.
            if not per_source or job.label(at).source in context.layout.sources_of(receiver.name, object_id.name):
                found[at][object_id] = obstacle.reason
    return dict(found)


def held_by_other_tables(job: Job, target: Target, span: Iterable[int]) -> dict[int, Outcome]:
    """Deletes of `table()` rows that a handler's rows may refer to, or those of a table that a sync does not copy.

    Which object such a row stands for is not known, so the delete names itself as what it waits for.
    """
    tables, held = job.worker_context.receiver.tables, {}
    for name, positions, keys in _by_class(job, span):
        if tables[name].mirror or any(child not in tables for child in _routed_children(job, name)):
            for index, table in target.unmapped_referrers(tables[name], keys, to_delete=True).items():
                way_out = "delete those rows, or make them refer to another"
                reason = f"is still referred to by a row of the table {table}; {way_out}"
                held[positions[index]] = blocked_by({job.batch.object_ids[positions[index]]: reason})
    return held
