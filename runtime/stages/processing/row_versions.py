"""For a class with `version=`, compares messages with their rows, which may have come to the table by another way."""

from restante.runtime.ledger.outcomes import Outcome, Outdated
from restante.runtime.messages.frames import Version
from restante.runtime.messages.scales import is_older, version_of, version_of_cell
from restante.runtime.ports.target import Target, UnfitValue
from restante.runtime.stages.processing.job import Job, Span
from restante.topology.errors import brief
from restante.topology.tables import TableMapping


def outdated(job: Job, target: Target, span: Span) -> dict[int, Outcome]:
    """The messages whose rows are newer."""
    found: dict[int, Outcome] = {}
    for mapping, positions in _by_table(job, span):
        newer = _newer_rows(job, target, mapping, positions)
        found |= {at: Outdated(row_version=version) for at, version in newer.items()}
    return found


def refuse_restamped(job: Job, target: Target, written: Span) -> None:
    """A trigger that stamps each row with the time would have the object's next events taken for old ones."""
    for mapping, positions in _by_table(job, written):
        if target.has_triggers(mapping) and _newer_rows(job, target, mapping, positions):
            raise UnfitValue(
                f"A trigger changes {mapping.table}.{mapping.version_column}, which holds the version of "
                f"{mapping.message_class.name}. Give the version a column of its own, with columns=."
            )


def _by_table(job: Job, span: Span) -> list[tuple[TableMapping, Span]]:
    tables, object_ids = job.worker_context.receiver.tables, job.batch.object_ids
    if job.divisible:  # of one class
        return [(mapping, span)] if (mapping := tables[job.batch.name]).version_column else []
    versioned = (name for name in dict.fromkeys(object_ids[at].name for at in span) if tables[name].version_column)
    return [(tables[name], [at for at in span if object_ids[at].name == name]) for name in versioned]


def _newer_rows(job: Job, target: Target, mapping: TableMapping, span: Span) -> dict[int, Version]:
    declared, values = mapping.message_class, job.values
    assert declared.version and declared.scale
    keys = job.context.codecs[declared.name].key_rows([job.batch.object_ids[at].key for at in span])
    field, newer = list(declared.fields).index(declared.version), {}
    for index, cell in target.versions(mapping, keys, to_delete=any(map(job.is_delete, span))).items():
        at = span[index]
        own = job.versions_of_deletes.get(at) if job.is_delete(at) else version_of(values[at][field])
        try:
            if own is not None and is_older(own, version := version_of_cell(declared.scale, cell)):
                newer[at] = version
        except ValueError as error:
            raise UnfitValue(
                f"Its row has {brief(cell)} in {mapping.table}.{mapping.version_column}, so it cannot be told which of "
                f"the two is newer. Mend the row or the column's type ({error}), or set the value to NULL."
            ) from None
    return newer
