"""Hypothesis strategies for annotations, the classes that have them, and values that fit."""

import datetime as dt
import enum
from collections.abc import Mapping, Sequence
from dataclasses import make_dataclass
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, Optional, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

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
def _records(draw, inner):
    parts = draw(st.lists(inner, min_size=1, max_size=3))
    fields = [(f"field_{at}", part.annotation) for at, part in enumerate(parts)]
    flag = draw(st.booleans())
    cls = draw(
        st.sampled_from(
            [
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


def _around(inner):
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
        _records(inner),
    )


_SETS = [set, frozenset]


def annotations(leaves):
    return st.recursive(st.sampled_from(leaves), _around, max_leaves=4)
