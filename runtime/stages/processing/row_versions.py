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
        rows = _of_rows(job, target, mapping, positions)
        for at, own in _of_messages(job, mapping, list(rows)).items():
            if is_older(own, rows[at]):
                found[at] = Outdated(row_version=rows[at])
    return found


def refuse_unwritten(job: Job, target: Target, written: Span) -> None:
    """If a trigger skips a write or changes its version, later events would be compared with one that is not so."""
    for mapping, positions in _by_table(job, written):
        if not target.has_triggers(mapping):
            continue
        rows, name = _of_rows(job, target, mapping, positions), mapping.message_class.name
        for at, own in _of_messages(job, mapping, positions).items():
            if at not in rows or is_older(rows[at], own):
                raise UnfitValue(
                    f"A trigger has skipped this write or changed its key or version, so {mapping.table} lacks this "
                    f"version of the {name}. Change the trigger, or leave such messages out with a route's where=."
                )
            if is_older(own, rows[at]):
                raise UnfitValue(
                    f"A trigger changes {mapping.table}.{mapping.version_column}, which holds the version of "
                    f"{name}. Give the version a column of its own, with columns=."
                )


def refuse_kept(job: Job, target: Target, deleted: Span) -> None:
    """A row that a trigger only marks would stay marked after a later put, but not if the two came the other way."""
    for mapping, positions in _by_table(job, deleted):
        if target.has_triggers(mapping) and target.find(mapping, [job.values[at] for at in positions]):
            raise UnfitValue(
                f"A trigger has kept this row of {mapping.table} from being deleted, which version= cannot put in "
                f"order. Change the trigger, or mark the {mapping.message_class.name} as deleted in a field of its own."
            )


def _by_table(job: Job, span: Span) -> list[tuple[TableMapping, Span]]:
    tables, object_ids = job.worker_context.receiver.tables, job.batch.object_ids
    if job.divisible:  # of one class
        return [(mapping, span)] if (mapping := tables[job.batch.name]).version_column else []
    versioned = (name for name in dict.fromkeys(object_ids[at].name for at in span) if tables[name].version_column)
    return [(tables[name], [at for at in span if object_ids[at].name == name]) for name in versioned]


def _of_messages(job: Job, mapping: TableMapping, span: Span) -> dict[int, Version]:
    """A delete may have none."""
    declared = mapping.message_class
    assert declared.version
    field, of_deletes = list(declared.fields).index(declared.version), job.versions_of_deletes
    versions = {at: of_deletes.get(at) if job.is_delete(at) else version_of(job.values[at][field]) for at in span}
    return {at: version for at, version in versions.items() if version is not None}


def _of_rows(job: Job, target: Target, mapping: TableMapping, span: Span) -> dict[int, Version]:
    declared, versions = mapping.message_class, {}
    assert declared.scale
    keys = job.context.codecs[declared.name].key_rows([job.batch.object_ids[at].key for at in span])
    for index, cell in target.versions(mapping, keys, to_delete=any(map(job.is_delete, span))).items():
        if job.is_delete(at := span[index]) and job.versions_of_deletes.get(at) is None:
            continue
        try:
            versions[at] = version_of_cell(declared.scale, cell)
        except ValueError as error:
            raise UnfitValue(
                f"Its row has {brief(cell)} in {mapping.table}.{mapping.version_column}, so it cannot be told which of "
                f"the two is newer. Mend the row or the column's type ({error}), or set the value to NULL."
            ) from None
    return versions
