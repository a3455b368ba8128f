"""Restante keeps business systems in step: parents first, nothing lost, nothing repeated.

Names load on first use, so that a program that only publishes never imports the cluster.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from restante.actors.cluster import Cluster as Cluster
    from restante.runtime.publishing.async_publisher import AsyncPublisher as AsyncPublisher
    from restante.runtime.publishing.publisher import Publisher as Publisher
    from restante.topology.app import Topology as Topology
    from restante.topology.classes import DELETED as DELETED
    from restante.topology.classes import Deletion as Deletion
    from restante.topology.classes import Ref as Ref
    from restante.topology.context import Context as Context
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

_MODULES = {
    "actors.cluster": "Cluster",
    "runtime.publishing.async_publisher": "AsyncPublisher",
    "runtime.publishing.publisher": "Publisher",
    "topology.app": "Topology",
    "topology.classes": "DELETED Deletion Ref",
    "topology.context": "Context",
    "topology.errors": "InvalidMessage MissingParent Reject RestanteError StoreFull TopologyError Unavailable",
    "topology.policies": "Defer Delivery Retry",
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
