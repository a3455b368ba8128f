"""The checks that sources and receivers share for what users attach to them."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from restante.topology.classes import MessageClass
from restante.topology.databases import Database
from restante.topology.errors import TopologyError, brief

F = TypeVar("F", bound=Callable[..., Any])
Resolve = Callable[[type | str], MessageClass]


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def checked_function(role: str, function: Any, *parameters: str, may_be_async: bool = False) -> None:
    """Refuses a function that could not be called as `function(*parameters)`."""
    wanted = f"def {getattr(function, '__name__', 'function')}({', '.join(parameters)})"
    if not callable(function):
        raise TopologyError(f"{role} is {brief(function)}; give a function, `{wanted}`.")
    if not may_be_async and (is_async(function) or inspect.isasyncgenfunction(function)):
        raise TopologyError(f"{role} is `async def`, which is not supported; write `{wanted}`.")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise TopologyError(f"{role} takes {inspect.signature(function)}; write `{wanted}`.") from None


def attach_once(registry: dict[Any, Any], key: Any, value: Any, role: str) -> None:
    if key in registry:
        raise TopologyError(f"{role} is declared twice; keep one.")
    registry[key] = value


def check_table(role: str, name: object, database: Database | None) -> None:
    if database is None:
        raise TopologyError(f"{role} needs a database; add database=URL where that is declared.")
    if not isinstance(name, str) or not name:
        raise TopologyError(f"{role} is {brief(name)}; give the table's name.")
