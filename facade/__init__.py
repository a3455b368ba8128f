"""Restante keeps business systems in step: parents first, nothing lost, nothing repeated.

Names load on first use, so that a program that only publishes never imports the cluster.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from restante.actors.cluster import Cluster as Cluster
    from restante.runtime.messages.json_values import from_json as from_json
    from restante.runtime.messages.json_values import parse_json as parse_json
    from restante.runtime.publishing.async_publisher import AsyncPublisher as AsyncPublisher
    from restante.runtime.publishing.publisher import Publisher as Publisher
    from restante.topology.app import Topology as Topology
    from restante.topology.classes import DELETED as DELETED
    from restante.topology.classes import Deletion as Deletion
    from restante.topology.classes import Ref as Ref
    from restante.topology.context import Context as Context
    from restante.topology.decoders import Headers as Headers
    from restante.topology.errors import InvalidMessage as InvalidMessage
    from restante.topology.errors import MissingParent as MissingParent
    from restante.topology.errors import Reject as Reject
    from restante.topology.errors import RestanteError as RestanteError
    from restante.topology.errors import StoreFull as StoreFull
    from restante.topology.errors import TopologyError as TopologyError
    from restante.topology.errors import Unavailable as Unavailable
    from restante.topology.policies import Defer as Defer
    from restante.topology.policies import Delivery as Delivery
    from restante.topology.policies import Retry as Retry
    from restante.web.webhooks import Webhooks as Webhooks

_MODULES = {
    "actors.cluster": "Cluster",
    "runtime.messages.json_values": "from_json parse_json",
    "runtime.publishing.async_publisher": "AsyncPublisher",
    "runtime.publishing.publisher": "Publisher",
    "topology.app": "Topology",
    "topology.classes": "DELETED Deletion Ref",
    "topology.context": "Context",
    "topology.decoders": "Headers",
    "topology.errors": "InvalidMessage MissingParent Reject RestanteError StoreFull TopologyError Unavailable",
    "topology.policies": "Defer Delivery Retry",
    "web.webhooks": "Webhooks",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'restante' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"restante.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
