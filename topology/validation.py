"""Checks that need the whole topology. Each declaration has already checked its own arguments."""

import datetime
import enum
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from restante.topology.adapters import Field
from restante.topology.annotations import DERIVABLE
from restante.topology.app import Topology
from restante.topology.classes import MessageClass
from restante.topology.errors import TopologyError
from restante.topology.field_types import is_beyond_msgspec, is_pydantic
from restante.topology.receivers import Receiver
from restante.topology.signatures import annotation_faults
from restante.topology.sources import Source
from restante.topology.tables import TableMapping

_KEY_KINDS = (int, str, bytes, float, Decimal, UUID, datetime.date, datetime.time, enum.Enum)


def validate(app: Topology) -> None:
    """Raises one TopologyError that lists every fault."""
    app = app.whole
    faults: list[str] = []
    checks = [_class_faults(app, each) for each in app.classes.values()]
    checks += [_receiver_faults(app, each) for each in app.receivers.values()]
    checks += [_source_faults(app, each) for each in app.sources.values()]
    for check in [*checks, _route_faults(app)]:
        try:
            faults.extend(check)
        except TopologyError as error:
            faults.append(str(error))
    if faults:
        raise TopologyError("\n".join(dict.fromkeys(faults)))


def _shown(kinds: tuple[Any, ...]) -> str:
    return " | ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)


def _is_derived(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, DERIVABLE)


def _is_custom(annotation: Any) -> bool:
    """Raises TypeError for a type that could not be read back."""
    if annotation is object or _is_derived(annotation) or is_beyond_msgspec(annotation):
        return False
    return isinstance(msgspec.inspect.type_info(annotation), msgspec.inspect.CustomType)


def _can_be_key(field: Field) -> bool:
    return all(kind is Any or (isinstance(kind, type) and issubclass(kind, _KEY_KINDS)) for kind in field.kinds)


def _class_faults(app: Topology, each: MessageClass) -> Iterator[str]:
    for field in each.fields.values():
        try:
            is_ours = is_pydantic(each.cls) or is_beyond_msgspec(field.annotation)
            custom = any(map(_is_custom, field.kinds if is_ours else [field.annotation]))
        except (TypeError, NameError) as error:
            yield f"{each.name}.{field.attribute} has a type that cannot be read back: {error}."
        else:
            if custom and (is_ours or not all(kind is object or _is_derived(kind) for kind in field.kinds)):
                yield f"{each.name}.{field.attribute} is a {_shown(field.kinds)}; use a plain type or a dataclass."
    if each.upgrades and (gaps := set(range(min(each.upgrades), each.revision)) - each.upgrades.keys()):
        yield f"{each.name} has no upgrade from revision {min(gaps)}; add @app.upgrade({each.name}, {min(gaps)})."
    for attribute in each.key:
        if not _can_be_key(field := each.field(attribute, f"key= of {each.name}")):
            yield f"The key field {each.name}.{attribute} is a {_shown(field.kinds)}; use a number, text, UUID or date."
    if each.scale and each.version in each.key:
        yield f"{each.name}.{each.version} is in both key= and version=, so no object has two versions; remove one."
    for link in each.links:
        parent = app.message_class(link.parent)
        own = [each.field(attribute, f"parents= of {each.name}") for attribute in link.fields]
        if len(own) == 1 and own[0].is_collection and len(parent.key) > 1:
            continue  # a list of composite keys
        if len(own) != len(parent.key):
            yield (
                f"{each.name} refers to {parent.name} by {link.fields}, but that key is {parent.key}; "
                "name one field for each part, in that order."
            )
            continue
        for field, attribute in zip(own, parent.key):
            mine, theirs = field.item_kinds, parent.field(attribute, f"key= of {parent.name}").kinds
            if Any not in (*mine, *theirs) and not set(mine) & set(theirs):
                yield (
                    f"{each.name}.{field.attribute} holds {_shown(mine)} but {parent.name}.{attribute} holds "
                    f"{_shown(theirs)}, so the parent would never be found; give both one type."
                )


def _receiver_faults(app: Topology, receiver: Receiver) -> Iterator[str]:
    owner = f"Receiver {receiver.name!r}"
    if not any(route.receiver is receiver for route in app.routes):
        yield f"{owner} has no route; add app.route(source, receiver)."
    if not receiver.handled:
        yield f"{owner} has no handler and no table; declare one."
    if receiver.concurrency and receiver.database:
        yield f"{owner} has concurrency=, but a transaction takes one call at a time; use workers= instead."
    elif receiver.concurrency and not receiver.is_concurrent:
        yield f"{owner} has concurrency= but no `async def` handler for single messages; use workers= instead."
    if receiver.concurrency and receiver.concurrency < receiver.workers:
        yield f"{owner} has more workers than concurrency=; raise that, or leave workers= out."
    if receiver.rate and receiver.tables:
        yield f"{owner} has rate=, which counts handlers' calls, and a table; give the table a receiver of its own."
    for name, finder in receiver.finders.items():
        role = f"exists({name}) at receiver {receiver.name!r}"
        yield from annotation_faults(role, finder, app.classes[name], is_key=True, batch=False)
    for (name, on), handler in receiver.handlers.items():
        role = f"The {'delete ' * (on == 'delete')}handler of {name} at receiver {receiver.name!r}"
        yield from annotation_faults(
            role, handler.function, app.classes[name], is_key=on == "delete", batch=handler.batch
        )
        if handler.policy.delivery is None:
            yield (
                f"{owner} has no database, so it must name its promise: delivery=Delivery.AT_LEAST_ONCE (a crash may "
                "repeat a call), AT_MOST_ONCE (may lose one) or EFFECTIVELY_ONCE (you pass on ctx.idempotency_key)."
            )
        if name in receiver.tables:
            yield f"{owner} has both a table and a handler for {name}; keep one."
    for mapping in receiver.tables.values():
        yield from _mapping_faults(mapping)


def _mapping_faults(mapping: TableMapping) -> Iterator[str]:
    for attribute in mapping.renamed:
        mapping.message_class.field(attribute, f"columns= of the table {mapping.table!r}")
    if len(set(mapping.columns)) < len(mapping.columns):
        yield f"Two fields of {mapping.message_class.name} have one column of {mapping.table!r}; correct columns=."


def _route_faults(app: Topology) -> Iterator[str]:
    if not app.routes:
        yield f"The topology {app.name!r} has no route; add app.route(source, receiver)."
    senders: dict[tuple[str, str], list[str]] = {}
    for route in app.routes:
        role = f"The route from {route.source.name!r} to {route.receiver.name!r}"
        for name in route.classes:
            senders.setdefault((route.receiver.name, name), []).append(route.source.name)
            if name not in route.receiver.handled:
                yield f"{role} carries {name}, which has no handler or table there; add one or take it out of classes=."
        for name in route.priority.keys() - set(route.classes):
            yield f"{role} gives a priority to {name}, which it does not carry; remove it."
    for (receiver, name), sources in senders.items():
        if len(set(sources)) < len(sources):
            yield f"Two routes carry {name} from one source to {receiver!r}; join them, with `or` in where=."
        elif len(sources) > 1 and app.classes[name].scope is None:
            yield (
                f"{name} reaches {receiver!r} from {' and '.join(map(repr, sources[:2]))}. Limit a route's classes=, "
                "or give the class scope='source' (keys are per source) or scope='shared' (one key space)."
            )
        elif len(sources) > 1 and app.classes[name].scope == "source" and name in app.receivers[receiver].tables:
            yield (
                f"{name} has scope='source', so two sources could overwrite each other's rows at {receiver!r}. Use a "
                "handler with ctx.source, or put the source in the key and use scope='shared'."
            )
        elif app.classes[name].version and name in app.receivers[receiver].tables:
            first, *others = (
                each.where for each in app.routes if each.receiver.name == receiver and name in each.classes
            )
            if any(where != first for where in others):
                yield (
                    f"{name} has version=, and its routes to {receiver!r} filter differently, so its rows would depend "
                    "on which source came first. Give each route the same function as where=."
                )


def _source_faults(app: Topology, source: Source) -> Iterator[str]:
    owner = f"Source {source.name!r}"
    if not any(route.source is source for route in app.routes):
        yield f"{owner} has no route; add app.route(source, receiver)."
    if source.has_follow_ups and source.node != app.receivers[source.name].node:
        yield f"{owner} takes the follow-ups of the receiver of that name; give both one node=."
    for name in source.formers.keys() & source.tables.keys():
        yield f"{owner} has both a table and a former for {name}; keep one."
    for mapping in source.tables.values():
        yield from _mapping_faults(mapping)
        if mapping.message_class.version:
            yield (
                f"{owner} follows a table for {mapping.message_class.name}, which has version=, but a deleted row has "
                "no version. Remove version=, since a table's changes come in order; or use a former."
            )
    for name in [*source.formed, *(listener.name for listener in source.listeners.values() if listener.name)]:
        if not app.routes_of(source.name, name):
            yield f"{owner} takes in {name}, but no route carries it; add a route or a handler."
    for name in source.webhooks:
        if len(owners := [each.name for each in app.sources.values() if name in each.decoders]) > 1:
            yield f"The {name} is declared at both {owners[0]!r} and {owners[1]!r}; give each a path of its own."
    for name in source.drops:
        if not app.routes_of(source.name, name):
            yield f"{owner} reads files of {name}, but no route carries it; add a route or a handler."
    for name in source.snapshots:
        if name not in source.formed:
            yield f"{owner} has a snapshot of {name}, which lists keys, but no former to build them; declare one."
        if app.classes[name].once:
            yield f"{owner} has a snapshot of {name}, but once=True forbids sending that again; remove one."
    for listener in source.listeners.values():
        if listener.id_field is not None:
            app.classes[listener.name].field(listener.id_field, f"id= of the listener on {listener.queue!r}")
