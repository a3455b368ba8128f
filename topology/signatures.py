"""Holds the annotations of handlers against what they will be given: for mypy by types, and for `check` at run time."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, get_args, get_origin

from restante.topology.annotations import alternatives, resolved
from restante.topology.classes import MessageClass

if TYPE_CHECKING:  # so that a program that only publishes does not import typing_extensions
    from restante.topology.context import Context

Given = TypeVar("Given", covariant=True)
Ctx = TypeVar("Ctx", bound="Context[Any, Any]")
Result = TypeVar("Result")


class Takes(Protocol[Given]):
    """A decorator of functions whose first argument is a `Given`.

    What it returns takes anything there, so that one function can be decorated for several classes.
    """

    def __call__(self, function: Callable[[Given, Ctx], Result], /) -> Callable[[Any, Ctx], Result]: ...


def annotation_faults(role: str, function: Any, declared: MessageClass, *, is_key: bool, batch: bool) -> Iterator[str]:
    """An annotation that cannot be resolved, or that names no class, is left to the type checker."""
    name, annotation = _first_parameter(function, declared.cls)
    kinds = (declared.cls,) if not is_key else declared.field(declared.key[0], f"key= of {declared.name}").kinds
    if is_key and len(declared.key) > 1:
        kinds = (tuple,)
    wanted = " | ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
    if not (_takes_list(annotation, kinds) if batch else _takes(annotation, kinds)):
        what = ("the key of " if is_key else "") + f"each {declared.name}" + ", in a list" * batch
        shown = inspect.formatannotation(annotation, getattr(function, "__module__", None))
        yield (
            f"{role} has `{name}: {shown}`, but it is given {what}; "
            f"write `{name}: {f'list[{wanted}]' if batch else wanted}`, or correct the decorator."
        )


def _first_parameter(function: Any, cls: type) -> tuple[str, Any]:
    # A decorator may convert the message, and it copies the annotations of the function that gets the result.
    if hasattr(function, "__wrapped__"):
        return "", Any
    first = next(iter(inspect.signature(function).parameters.values()))
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    if "<locals>" in cls.__qualname__:  # it hides a global of its name from the functions beside it
        names = {**names, cls.__name__: cls}
    return first.name, Any if first.annotation is first.empty else resolved(first.annotation, names)


def _takes(annotation: Any, kinds: Sequence[Any]) -> bool:
    return any(_is_instance(kind, option) for option in alternatives(annotation) for kind in kinds)


def _takes_list(annotation: Any, kinds: Sequence[Any]) -> bool:
    return any(
        _is_instance(list, option) and _takes(next(iter(get_args(option)), Any), kinds)
        for option in alternatives(annotation)
    )


def _is_instance(kind: Any, annotation: Any) -> bool:
    """Whether a value of that kind may fit the annotation."""
    kind, cls = get_origin(kind) or kind, get_origin(annotation) or annotation
    if kind is Any or cls is Any or (kind is int and cls is float):
        return True
    try:
        return issubclass(kind, cls)
    except TypeError:  # a protocol, or no class at all; but no message is the dict that a TypedDict asks for
        return not (isinstance(cls, type) and issubclass(cls, dict))
