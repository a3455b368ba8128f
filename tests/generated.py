"""Hypothesis strategies for annotations, the classes that have them, and values that fit."""

import datetime as dt
import enum
from collections.abc import Mapping, Sequence
from dataclasses import make_dataclass
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, Optional, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from typing_extensions import TypedDict

from restante import Topology
from restante.runtime.messages.codec import Codecs
from restante.runtime.messages.drafts import Draft
from restante.runtime.messages.frames import FrameView
from restante.runtime.messages.reading import read_messages


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def codec_of(cls, key="id", **options):
    app = Topology("values")
    app.message(key=key, **options)(cls)
    return Codecs(app)[cls]


def read_back(codec, frame, as_objects=True):
    view = FrameView(Draft(frame, (), None).stored()[0])
    return read_messages(codec, view, range(view.count), as_objects=as_objects)


def holder(annotation):
    return make_dataclass("Holder", [("id", int), ("value", annotation)])


def model(name, fields, **config):
    """A Pydantic model that takes each value as it is given, as `model_construct` does."""
    loose = {own: Annotated[annotation, pydantic.SkipValidation] for own, annotation in fields}
    return pydantic.create_model(name, __config__={"arbitrary_types_allowed": True, **config}, **loose)


def attrs_class(name, fields, **options):
    return attrs.make_class(name, {own: attrs.field(type=annotation) for own, annotation in fields}, **options)


HOLDERS = st.sampled_from(
    [
        holder,
        lambda annotation: model("Holder", [("id", int), ("value", annotation)]),
        lambda annotation: attrs_class("Holder", [("id", int), ("value", annotation)], slots=True),
    ]
)


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


class Text(str):
    pass


class Real(float):
    pass


class Instant(dt.datetime):
    pass


class Typed(NamedTuple):
    annotation: Any
    values: st.SearchStrategy


T = TypeVar("T")
Box = make_dataclass("Box", [("item", T)], bases=(Generic[T],))
OFFSETS = st.integers(-14 * 60, 14 * 60).map(lambda minutes: dt.timezone(dt.timedelta(minutes=minutes)))
ZONES = st.sampled_from([ZoneInfo("Europe/Stockholm"), ZoneInfo("Australia/Lord_Howe")])
INSTANTS = st.datetimes(dt.datetime(1970, 1, 2), dt.datetime(2100, 1, 1), timezones=st.none() | OFFSETS)
AROUND_THE_FOLD = st.datetimes(dt.datetime(2027, 10, 31, 1, 50), dt.datetime(2027, 10, 31, 3, 10), timezones=ZONES)
TEXTS = st.text('ab:,"\\{}[]\n\0é😀', max_size=5)
WHOLE = st.integers(-(2**63), 2**63 - 1)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
DECIMALS = st.builds(lambda digits, shift: Decimal(f"{digits}e{shift}"), st.integers(), st.integers(-40, 5))
JSON_DATA = st.recursive(
    st.none() | st.booleans() | WHOLE | FLOATS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=4,
)
KEYS = [
    Typed(int, WHOLE),
    Typed(str, TEXTS),
    Typed(UUID, st.uuids()),
    Typed(dt.date, st.dates()),
    Typed(Colour, st.sampled_from(Colour)),
    Typed(Size, st.sampled_from(Size)),
]
IN_JSON = [
    *KEYS,
    Typed(bool, st.booleans()),
    Typed(float, FLOATS | st.integers(-(2**53), 2**53)),
    Typed(bytes, st.binary(max_size=4)),
    Typed(Decimal, DECIMALS),
    Typed(dt.datetime, INSTANTS),
    Typed(dt.time, st.times()),
    Typed(dt.timedelta, st.timedeltas()),
    Typed(Literal["a", 1], st.sampled_from(["a", 1])),
    Typed(NewType("Sku", str), TEXTS),
    Typed(Annotated[int, msgspec.Meta(ge=0)], st.integers(0, 9)),
    Typed(int | str | None, WHOLE | TEXTS | st.none()),
    Typed(int | list[str], WHOLE | st.lists(TEXTS, max_size=2)),
    Typed(Any, JSON_DATA),
]
PLAIN_DATA = st.recursive(
    st.one_of(each.values for each in IN_JSON if each.annotation is not Colour) | st.frozensets(WHOLE, max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(WHOLE | st.dates(), inner, max_size=2)
    ),
    max_leaves=4,
)
IN_PYTHON = [
    *IN_JSON,
    Typed(int, st.integers(-(2**200), 2**200) | st.sampled_from(Size)),
    Typed(float, st.floats(allow_nan=False).map(Real) | st.integers(2**53, 2**53 + 9) | st.just(10**400)),
    Typed(str, TEXTS.map(Text)),
    Typed(Text, TEXTS.map(Text)),
    Typed(Decimal, st.integers()),
    Typed(dt.datetime, AROUND_THE_FOLD | INSTANTS.map(lambda at: Instant.combine(at, at.timetz()))),
    Typed(dt.time, st.times(timezones=OFFSETS | ZONES)),
    Typed(Rights, st.integers(0, 3).map(Rights)),
    Typed(Sequence[int], st.lists(WHOLE, max_size=2) | st.tuples(WHOLE)),
    Typed(str | dt.datetime | bytes, TEXTS | INSTANTS | st.binary(max_size=2)),
    Typed(Any, PLAIN_DATA),
]


@st.composite
def _records(draw, inner, has_models):
    parts = draw(st.lists(inner, min_size=1, max_size=3))
    fields = [(f"field_{at}", part.annotation) for at, part in enumerate(parts)]
    flag = draw(st.booleans())
    models = [
        lambda: model("Part", fields, frozen=flag, extra="allow" if flag else "forbid"),
        lambda: model("Part", fields, alias_generator=str.upper, populate_by_name=True),
    ]
    cls = draw(
        st.sampled_from(
            [
                *models * has_models,
                lambda: attrs_class("Part", fields, frozen=flag, slots=flag),
                lambda: make_dataclass("Part", fields, frozen=flag, slots=flag),
                lambda: make_dataclass("Part", fields, kw_only=flag, namespace={"__post_init__": lambda self: None}),
                lambda: msgspec.defstruct("Part", fields, rename="camel", array_like=flag, tag=True),
                lambda: msgspec.defstruct("Part", fields, frozen=flag, namespace={"__post_init__": lambda self: None}),
                lambda: NamedTuple("Part", fields),
                lambda: TypedDict("Part", dict(fields)),
            ]
        )
    )()
    given = st.fixed_dictionaries({name: part.values for (name, _), part in zip(fields, parts)})
    return Typed(cls, given.map(lambda values: cls(**values)))


def _boxed(item):
    cls = make_dataclass("Filled", [], bases=(Box[item.annotation],))
    return Typed(cls, st.builds(cls, item.values))


def _around(inner, has_models):
    def several(typed):
        return st.lists(typed.values, max_size=3)

    keys = st.sampled_from(KEYS)
    return st.one_of(
        inner.map(lambda one: Typed(Optional[one.annotation], st.none() | one.values)),  # noqa: UP045
        inner.map(lambda one: Typed(list[one.annotation], several(one))),
        inner.map(lambda one: Typed(tuple[one.annotation, ...], several(one).map(tuple))),
        inner.map(lambda one: Typed(Box[one.annotation], st.builds(Box, one.values))),
        inner.map(_boxed),
        st.builds(lambda one, kind: Typed(kind[one.annotation], several(one).map(kind)), keys, st.sampled_from(_SETS)),
        st.builds(lambda a, b: Typed(tuple[a.annotation, b.annotation], st.tuples(a.values, b.values)), inner, inner),
        st.builds(
            lambda kind, key, one: Typed(
                kind[key.annotation, one.annotation], st.dictionaries(key.values, one.values, max_size=3)
            ),
            st.sampled_from([dict, Mapping]),
            keys,
            inner,
        ),
        _records(inner, has_models),
    )


_SETS = [set, frozenset]


def annotations(leaves):
    """With Pydantic's models only among IN_PYTHON, since the tests write their JSON with msgspec."""
    return st.recursive(st.sampled_from(leaves), lambda inner: _around(inner, leaves is IN_PYTHON), max_leaves=4)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, alias="Lives")


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "hound"]
    born: dt.date | None = None


class Fish(pydantic.BaseModel):
    fins: int


_AWARE = st.datetimes(dt.datetime(1970, 1, 2), dt.datetime(2100, 1, 1), timezones=OFFSETS)
_CATS = st.builds(Cat) | st.builds(Cat, kind=st.just("cat"), Lives=WHOLE)
_DOGS = st.builds(Dog, kind=st.sampled_from(["dog", "hound"]), born=st.none() | st.dates())
_OF_PYDANTIC = [
    *KEYS,
    Typed(float, FLOATS),
    Typed(Decimal, DECIMALS),
    Typed(dt.datetime, INSTANTS),
    Typed(bytes, TEXTS.map(str.encode)),
    Typed(Any, JSON_DATA),
    Typed(pydantic.JsonValue, JSON_DATA),
    Typed(pydantic.AwareDatetime, _AWARE),
    Typed(pydantic.conint(ge=0), st.integers(0, 9)),
    Typed(pydantic.StrictInt, WHOLE),
    Typed(pydantic.EmailStr, st.just("ada@example.com")),
    Typed(pydantic.AnyUrl, st.sampled_from(["https://example.com", "ftp://ada:secret@example.com/é?a=1"])),
    Typed(pydantic.IPvAnyAddress, st.ip_addresses().map(str)),
    Typed(pydantic.RootModel[list[int]], st.lists(WHOLE, max_size=2)),
    Typed(Literal[Size.SMALL], st.just(Size.SMALL)),
    Typed(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], _CATS | _DOGS),
    Typed(Dog | Fish | None, _DOGS | st.builds(Fish, fins=WHOLE) | st.none()),
]


@st.composite
def _validating(draw, inner):
    """A Pydantic class that validates, with its input as values. Some fields have defaults, and are left out."""
    parts = draw(st.lists(inner, min_size=1, max_size=3))
    required = {f"field_{at}": part for at, part in enumerate(parts)}
    config = draw(
        st.fixed_dictionaries(
            {}, optional={"frozen": st.booleans(), "alias_generator": st.just(str.upper), "extra": st.just("forbid")}
        )
    )
    fields, spelled = [(name, part.annotation) for name, part in required.items()], config.get("alias_generator", str)
    optional = {spelled("note"): st.none() | TEXTS}
    if draw(st.booleans()):
        cls = pydantic.dataclasses.dataclass(
            type("Part", (), {"__annotations__": {**dict(fields), "note": str | None}, "note": None}), config=config
        )
    else:
        if draw(st.booleans()):
            config["extra"], optional["more"] = "allow", JSON_DATA
        cls = pydantic.create_model("Part", __config__=config, **dict(fields), note=(str | None, None))
    given = st.fixed_dictionaries({spelled(name): part.values for name, part in required.items()}, optional=optional)
    return Typed(cls, given)


def _inside_pydantic(inner):
    return st.one_of(
        inner.map(lambda one: Typed(Optional[one.annotation], st.none() | one.values)),  # noqa: UP045
        inner.map(lambda one: Typed(list[one.annotation], st.lists(one.values, max_size=2))),
        inner.map(lambda one: Typed(dict[int, one.annotation], st.dictionaries(WHOLE, one.values, max_size=2))),
        _validating(inner),
    )


PYDANTIC_ANNOTATIONS = st.recursive(st.sampled_from(_OF_PYDANTIC), _inside_pydantic, max_leaves=4)
