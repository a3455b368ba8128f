"""Reads again the row of a dropped file that was kept as failed."""

from collections.abc import Mapping
from typing import Any

from restante.runtime.stages.context import NodeContext
from restante.runtime.store import unformed
from restante.runtime.store.unformed import Address, Received
from restante.topology.errors import InvalidMessage
from restante.topology.files import files_feed


def is_row(address: Address, received: Received) -> bool:
    return received.listener.startswith(f"{files_feed(address.name)} ")


def table_row(context: NodeContext, address: Address) -> Received | None:
    """What was kept of the failure, if that is a row of CSV or xlsx."""
    with context.node.read() as txn:
        received = failure.received if (failure := unformed.get(txn, address)) else None
    return received if received and is_row(address, received) and not received.body.startswith(b"{") else None


def message_of(
    context: NodeContext, address: Address, received: Received, changes: Mapping[str, str] | None = None
) -> Any:
    """By today's class and options. `changes` has other text for some fields."""
    from restante.runtime.files.reading import read_excerpt

    source, name, place = address
    options = context.app.sources[source].file_options(name, received.listener.removeprefix(f"{files_feed(name)} "))
    try:
        return read_excerpt(received.body, context.codecs[name], options, changes)
    except InvalidMessage as error:
        raise InvalidMessage(f"{place}: {error}") from None
