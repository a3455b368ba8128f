"""Reads annotations as type checkers do: aliases are followed, and a generic base gets its subclass's arguments."""

import datetime
import enum
import functools
import operator
import re
import types
import typing
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Annotated, Any, TypeVar, get_args, get_origin

DERIVABLE = (str, int, float, bytes, Decimal, datetime.datetime)  # a field may be declared as a subclass of these
UNIONS = (typing.Union, types.UnionType)
_QUALIFIERS = (typing.Final, typing.Required, typing.NotRequired)
Bindings = Mapping[Any, Any]  # by type variable
# Pydantic's names for types that only it checks. The values that it makes have the plain type.
_STAND_INS: dict[str, Any] = {
    "EmailStr": str,
    **dict.fromkeys(("AwareDatetime", "NaiveDatetime", "PastDatetime", "FutureDatetime"), datetime.datetime),
    **dict.fromkeys(("PastDate", "FutureDate"), datetime.date),
    **dict.fromkeys(("Json", "JsonValue"), Any),
}
_TEXTUAL = {"_BaseUrl", "_BaseMultiHostUrl", "Url", "MultiHostUrl", "IPvAnyAddress", "IPvAnyInterface", "IPvAnyNetwork"}


def _pydantic_name(kind: Any) -> str:
    is_named = isinstance(kind, type) or type(kind).__name__ == "TypeAliasType"
    return kind.__name__ if is_named and kind.__module__.startswith(("pydantic.", "pydantic_core")) else ""


def is_secret(annotation: Any) -> bool:
    cls = get_origin(annotation) or annotation
    return isinstance(cls, type) and "_SecretBase" in map(_pydantic_name, cls.__mro__)


def holds_json(annotation: Any) -> bool:
    """Whether it is parsed JSON, so that text in it is a JSON string and not a document."""
    if get_origin(annotation) in (Annotated, *UNIONS):
        return any(holds_json(part) or holds_json(type(part)) for part in get_args(annotation))
    return _pydantic_name(annotation) in ("Json", "JsonValue")


def secret_type(annotation: Any) -> Any:
    """The type of what one of Pydantic's secrets holds."""
    held = [kind for bindings in _bindings_by_class(annotation).values() for kind in bindings.values()]
    return held[0] if held else Any


def text_parser(cls: Any) -> Callable[[str], Any] | None:
    """For a URL, an address or a path: the function that makes one from its `str`."""
    if not isinstance(cls, type):
        return None
    if _pydantic_name(cls) == "NameEmail":
        from pydantic import TypeAdapter

        return TypeAdapter(cls).validate_python
    is_standard = cls.__module__.partition(".")[0] in ("ipaddress", "pathlib")
    is_listed = _TEXTUAL.intersection(map(_pydantic_name, cls.__mro__)) or _pydantic_name(cls) == "PaymentCardNumber"
    return cls if is_standard or is_listed else None


def text_of(value: Any) -> str:
    """What `text_parser` reads back. A NameEmail's `str` has no quotes, which a name with a comma needs."""
    if _pydantic_name(type(value)) != "NameEmail" or not re.search(r"[(),.:;<>@[\]]", value.name):
        return str(value)
    return f'"{value.name}" <{value.email}>'


def unwrapped(annotation: Any) -> Any:
    """The type that an alias, a NewType, a qualifier or a free type variable stands for."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    alias = origin or annotation
    if (name := _pydantic_name(alias)) in _STAND_INS:
        return _STAND_INS[name]
    if type(alias).__name__ == "TypeAliasType":  # typing_extensions has one of its own
        return unwrapped(_bound(alias.__value__, dict(zip(alias.__type_params__, arguments))))
    if isinstance(annotation, typing.NewType):
        return unwrapped(annotation.__supertype__)
    if isinstance(annotation, TypeVar):
        return unwrapped(annotation.__bound__ or Any)
    if origin in _QUALIFIERS:
        return unwrapped(arguments[0])
    return {None: types.NoneType, typing.Final: Any}[annotation] if annotation in (None, typing.Final) else annotation


def options(annotation: Any) -> list[Any]:
    """The members of a union, through any aliases; or the one type."""
    annotation = unwrapped(annotation)
    if get_origin(annotation) in UNIONS:
        return [option for member in get_args(annotation) for option in options(member)]
    return [annotation]


def alternatives(annotation: Any, *, with_literals: bool = True) -> tuple[Any, ...]:
    """The types that a value may have, other than None."""
    kinds: list[Any] = []
    for option in options(annotation):
        if get_origin(option) is Annotated:
            kinds += alternatives(get_args(option)[0], with_literals=with_literals)
        elif get_origin(option) is not typing.Literal:
            kinds.append(option)
        elif with_literals:
            kinds += dict.fromkeys(map(type, get_args(option)))
    return tuple(kind for kind in kinds if kind is not types.NoneType)


def literal_values(annotation: Any) -> list[Any]:
    """The values of a Literal, with a member of an enum as its value. Empty for any other annotation."""
    while get_origin(annotation := unwrapped(annotation)) is Annotated:
        annotation = get_args(annotation)[0]
    listed = get_args(annotation) if get_origin(annotation) is typing.Literal else ()
    return [value.value if isinstance(value, enum.Enum) else value for value in listed]


def _bound(annotation: Any, bindings: Bindings) -> Any:
    """The annotation with its type variables replaced."""
    if isinstance(annotation, TypeVar):
        return bindings.get(annotation, annotation)
    if get_origin(annotation) is types.UnionType:
        return functools.reduce(operator.or_, (_bound(member, bindings) for member in get_args(annotation)))
    if get_origin(annotation) and (variables := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(bindings.get(variable, variable) for variable in variables)]
    return annotation


def _bindings_by_class(annotation: Any) -> dict[type, Bindings]:
    """For the class and each of its ancestors, what that one's type variables stand for."""
    cls = get_origin(annotation) or annotation
    own = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation)))
    found: dict[type, Bindings] = {cls: own}
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if isinstance(origin := get_origin(base) or base, type) and origin is not typing.Generic:
            for ancestor, bindings in _bindings_by_class(_bound(base, own)).items():
                found[ancestor] = found.get(ancestor) or bindings
    return found


def resolved(annotation: Any, names: dict[str, Any]) -> Any:
    """One annotation, with the names in its strings looked up. Any if that fails, as for a name that only mypy sees."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any


def hints_of(annotation: Any) -> dict[str, Any]:
    """The annotations of a class, or of `Class[arguments]`. Raises NameError for one that cannot be resolved."""
    cls = get_origin(annotation) or annotation
    by_class = _bindings_by_class(annotation)
    hints = typing.get_type_hints(cls, include_extras=True)
    # A TypedDict has its bases' annotations as its own, and does not have those bases in its MRO.
    owners = list(reversed(by_class)) if issubclass(cls, dict) else cls.__mro__
    for name, hint in hints.items():
        owner = next(each for each in owners if name in getattr(each, "__annotations__", ()))
        hints[name] = _bound(hint, by_class.get(owner, {}))
    return hints
