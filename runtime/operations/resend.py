"""Sends the current state of a source's objects to one receiver, which is new or was restored."""

from itertools import islice

from restante.runtime.faults import calling
from restante.runtime.faults.text import error_line
from restante.runtime.operations.review import Review
from restante.runtime.scheduling.pool import KeyLane
from restante.runtime.stages.context import NodeContext
from restante.runtime.store import registered_keys
from restante.runtime.store.outbox import Outbox
from restante.topology.errors import RestanteError, UsageError, choices
from restante.topology.sources import Source

_KEYS_A_COMMIT = 4096


def resend(context: NodeContext, receiver: str, only: str | None = None) -> tuple[dict[str, int], list[str]]:
    """Registers every key. Returns how many by class, and the routed classes that nothing can list."""
    routes = [route for route in context.app.routes if route.source.name in context.app.sources]
    if receiver not in (reached := dict.fromkeys(route.receiver.name for route in routes)):
        raise UsageError(f"No source here has a route to {receiver!r}. {choices(receiver, reached)}")
    wanted = [(route.source, name) for route in routes if route.receiver.name == receiver for name in route.classes]
    wanted = [(source, name) for source, name in wanted if only in (None, name)]
    listed = [(source, name) for source, name in wanted if _can_list(source, name)]
    if not listed:
        raise UsageError(f"No class that goes to {receiver!r} has a snapshot; declare @source.snapshot(CLASS).")
    counts: dict[str, int] = {}
    for source, name in sorted(listed, key=lambda pair: context.layout.lineage.depth(pair[1])):
        counts[name] = counts.get(name, 0) + _register(context, source, name, receiver)
    Review(context).record("resend", [receiver], count=sum(counts.values()), objects=list(counts))
    unlisted = ((source, name) for source, name in wanted if (source, name) not in listed)
    return counts, [f"{name} of {source.name}" if name in counts else name for source, name in unlisted]


def _can_list(source: Source, name: str) -> bool:
    return name in source.snapshots or (name in source.tables and not source.tables[name].is_keyless)


def _register(context: NodeContext, source: Source, name: str, receiver: str) -> int:
    count = 0
    driver, outbox = context.open_source(source, context), Outbox(context.node, context.app, source.name)
    try:
        keys = calling.iterate({**driver.snapshots, **source.snapshots}[name])
        while page := context.codecs[name].keys(list(islice(keys, _KEYS_A_COMMIT))):
            with context.node.write() as txn:
                outbox.require_room(txn, 64 * len(page))
                lanes = registered_keys.register(txn, KeyLane(source.name, name, receiver), page, context.clock())
            for worker in set(map(context.layout.former, lanes)):
                context.folder.ring(worker)
            count += len(page)
        return count
    except BaseException as raised:
        error = calling.failure(raised)
        raise RestanteError(
            f"The snapshot of {name} failed, so the resend is incomplete: {error_line(error)}"
        ) from error
    finally:
        driver.close()
