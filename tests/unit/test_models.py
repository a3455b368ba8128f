"""Pydantic's and attrs' classes as messages."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import json
import subprocess
import sys
import threading
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, PrivateAttr, RootModel, SecretStr, create_model
from pydantic.alias_generators import to_camel

from restante import InvalidMessage, Topology, TopologyError
from restante.runtime.messages.json_messages import JsonReader
from restante.topology.validation import validate
from restante.web.schemas import Schemas
from tests.generated import Cat, Colour, Dog, Fish, codec_of, holder, read_back
from tests.support import into_list

CALLS = []


class Camel(BaseModel, alias_generator=to_camel):
    pass


class Item(Camel):
    unit_cents: int = Field(gt=0)
    note: str = ""

    @pydantic.model_validator(mode="after")
    def counted(self):
        CALLS.append("item")
        return self


class Order(Camel):
    order_id: int
    total: Decimal
    items: list[Item] = Field(default_factory=list)
    token: SecretStr | None = None
    _trail: tuple[str, ...] = PrivateAttr(())

    @pydantic.field_validator("total")
    @classmethod
    def doubled(cls, value):
        CALLS.append("total")
        return value * 2

    def model_post_init(self, context):
        self._trail += ("made",)

    @pydantic.computed_field
    @cached_property
    def item_count(self) -> int:
        return len(self.items)


@pytest.fixture(autouse=True)
def no_calls_yet():
    CALLS.clear()


def arrived(message, key="id"):
    codec = codec_of(type(message), key)
    (read,) = read_back(codec, codec.frame([message]))
    return read


def from_json(cls, text, key="id", **options):
    (message,) = JsonReader(codec_of(cls, key), **options).messages([text.encode()])
    return message


def with_value(annotation, default=..., **config):
    return create_model("Holder", __config__=config, id=int, value=(annotation, default))


def exchange_of(*classes, key="id", **options):
    app = Topology("shop", data_dir=Path("data").absolute())
    for cls in classes:
        app.message(key=key)(cls)
    app.source("erp", **options)
    return app


def test_validators_run_where_the_message_is_made_and_never_again(harness):
    seen = into_list(app := exchange_of(Order, key="order_id"), classes=[Order])
    app.sources["erp"].former(Order)(lambda key: Order(orderId=key, total=2))
    exchange, order = harness(app), Order(orderId=1, total=5, items=[{"unitCents": 3}], token="hunter2")
    assert order.item_count == 1
    exchange.publish(order)
    exchange.drain()
    exchange.publisher().register(Order, 2)
    exchange.drain()
    assert CALLS == ["total", "item", "total"] and seen[0] == order and seen[1].total == 4
    assert seen[0]._trail == ("made",) and seen[0].item_count == 1
    assert seen[0].items[0].model_fields_set == {"unit_cents"} and seen[1].model_fields_set == {"order_id", "total"}


def test_json_is_validated_once_and_its_numbers_stay_exact():
    text = '{"orderId": "1", "total": 0.1000000000000000000001, "items": [{"unitCents": 3}], "itemCount": 7}'
    order = arrived(from_json(Order, text, "order_id"), "order_id")
    assert CALLS == ["total", "item"] and order.total == Decimal("0.2000000000000000000002")
    assert order.order_id == order.item_count == 1 and order.model_fields_set == {"order_id", "total", "items"}


@pytest.mark.parametrize(
    ("fields", "text", "field"),
    [
        ({"total": "x"}, "Order.total is refused: Input should be a valid decimal.", "total"),
        (
            {"items": [{"unitCents": 0}]},
            "Order.items[0].unitCents is refused: Input should be greater than 0.",
            "items",
        ),
        ({"items": [{}]}, "Order.items[0].unitCents is missing; add it.", "items"),
        ({"items": [{"unitCents": 1, "not": ""}]}, "Order.items[0] has no field 'not'. Did you mean 'note'?", "items"),
        ({"order_id": 2}, "Order has no field 'order_id'. Did you mean 'orderId'?", "order_id"),
        ({"token": 123456}, "Order.token is refused: Input should be a valid string.", "token"),
    ],
)
def test_what_a_model_refuses_is_an_invalid_message_that_names_the_field(fields, text, field):
    with pytest.raises(InvalidMessage) as raised:
        from_json(Order, json.dumps({"orderId": 1, "total": 1, **fields}), "order_id")
    assert (str(raised.value), raised.value.field) == (text, field)


class Wide(BaseModel):
    fins: int
    scales: int


class Initialised(Fish):
    def __init__(self, **fields):
        super().__init__(**fields)


class Enveloped(BaseModel):
    fins: int

    @pydantic.model_validator(mode="before")
    @classmethod
    def unwrapped(cls, given):
        return given.get("data", given)


@pytest.mark.parametrize(
    ("annotation", "value", "text"),
    [
        (pydantic.PositiveInt, "-1", "Holder.value is -1: Input should be greater than 0."),
        (pydantic.EmailStr, '"ada"', "Holder.value is 'ada': value is not a valid email"),
        (pydantic.AwareDatetime, '"2027-01-01T00:00:00"', "should have timezone"),
        (dt.datetime, '"2027-01-01T00:00:00.1234567Z"', "six digits"),
        (pydantic.StrictInt, '"7"', "valid integer"),
        (int, "1.2345678901234567e18", "Expected `int`"),
        (Enveloped, '{"fins": 1e999999999}', "exponent is too large"),
        (Enveloped, '{"data": {"fins": 1, "tail": 1}}', "Holder.value.tail"),
        (Initialised, '{"fins": 1, "tail": 1}', "has no field 'tail'"),
        (Enveloped, "7", "AttributeError"),
        (Fish | Wide, '{"fins": 1, "scales": "many"}', "scales"),
        (Fish, '{"fins": 1, "fins": 2}', "given twice"),
        (Any, "[" * 200 + "]" * 200, "levels deep"),
        (dict[Decimal, str], '{"1": "a", "1.0": "b"}', "given twice"),
        (Annotated[Cat | Dog, Field(discriminator="kind")], '{"kind": "cow"}', "expected tags"),
    ],
)
def test_input_that_does_not_fit_or_would_lose_something_is_refused(annotation, value, text):
    with pytest.raises(InvalidMessage, match=text):
        from_json(with_value(annotation), f'{{"id": 1, "value": {value}}}')


@dataclasses.dataclass
class Plain:
    unit_price: Decimal = Decimal(0)


@pytest.mark.parametrize(
    ("cls", "text", "value"),
    [
        (with_value(dt.datetime), '"value": 86400', dt.datetime(1970, 1, 2, tzinfo=dt.UTC)),
        (with_value(int, Field(validation_alias=AliasChoices("a", "b"))), '"b": 2', 2),
        (with_value(int, Field(validation_alias=AliasPath("a", 1))), '"a": [1, 2]', 2),
        (with_value(int, Field(alias="a"), populate_by_name=True), '"value": 2', 2),
        (with_value(int, Field(default_factory=lambda given: given["id"] + 1), extra="ignore"), '"other": 7', 2),
        (with_value(Annotated[list[int], pydantic.BeforeValidator(str.split)]), '"value": "1 2"', [1, 2]),
        (with_value(Enveloped), '"value": {"data": {"fins": 2}}', Enveloped(fins=2)),
        (with_value(pydantic.Json[list[int]]), '"value": "[1]"', [1]),
        (with_value(pydantic.Base64Bytes), '"value": "/w=="', b"\xff"),
        (with_value(Colour, use_enum_values=True), '"value": "red"', "red"),
        (with_value(Literal[Colour.RED]), '"value": "red"', Colour.RED),
        (with_value(Plain, alias_generator=to_camel), '"value": {"unitPrice": 1.10}', Plain(Decimal("1.10"))),
        (with_value(set[dt.date], strict=True), '"value": ["2027-01-31"]', {dt.date(2027, 1, 31)}),
        (with_value(tuple[Colour, Fish], strict=True), '"value": ["red", {"fins": 1}]', (Colour.RED, Fish(fins=1))),
        (with_value(dict[UUID, bytes], strict=True), f'"value": {{"{UUID(int=1)}": "a"}}', {UUID(int=1): b"a"}),
    ],
)
def test_a_model_reads_json_by_its_own_rules(cls, text, value):
    assert arrived(from_json(cls, f'{{"id": 1, {text}}}')).value == value


def test_unknown_and_repeated_fields():
    cls = with_value(Fish, Field(alias="a"), populate_by_name=True, extra="forbid")
    assert from_json(cls, '{"id": 1, "b": 1, "a": {"fins": 1, "c": 1}}', ignore_unknown=True).value == Fish(fins=1)
    with pytest.raises(InvalidMessage, match="'value' of Holder is also given as 'a'"):
        from_json(cls, '{"id": 1, "value": {"fins": 1}, "a": {"fins": 2}}')


T = TypeVar("T")


def test_a_wrap_validator_cannot_swallow_an_unknown_field():
    def lenient(value, handler):
        with suppress(pydantic.ValidationError):
            return handler(value)

    cls = with_value(Annotated[Plain | None, pydantic.WrapValidator(lenient)])
    assert from_json(cls, '{"id": 1, "value": 7}').value is None
    with pytest.raises(InvalidMessage, match="value has no field 'zip'"):
        from_json(cls, '{"id": 1, "value": {"zip": "0150"}}')


class Page(BaseModel, Generic[T]):
    items: list[T]


class Tree(BaseModel):
    children: "list[Tree | Leaf]" = []


class Leaf(BaseModel):
    pass


class Nest(RootModel):
    root: "list[Nest]"


class Open(BaseModel, extra="allow", frozen=True):
    __pydantic_extra__: dict[str, Fish]
    id: int = 0


@pydantic.dataclasses.dataclass(frozen=True, slots=True)
class Point:
    id: Annotated[int, pydantic.AfterValidator(lambda value: value + 1)]
    tags: list[str] = Field(default_factory=list, alias="Tags")


def _by_fields(given):
    return "dog" if "kind" in given else "fish"


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (pydantic.HttpUrl, "https://example.com"),
        (pydantic.PostgresDsn, "postgresql://ada:secret@one,two/db"),
        (pydantic.NameEmail, "Ada <ada@example.com>"),
        (pydantic.NameEmail, '"Byron, Ada" <ada@example.com>'),
        (pydantic.SecretBytes, b"\xff"),
        (pydantic.Secret[dt.date], "2027-01-31"),
        (pydantic.ByteSize, "1 KiB"),
        (pydantic.PastDate, "2000-01-01"),
        (pydantic.DirectoryPath, "."),
        (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
        (pydantic.condecimal(max_digits=4), "1.50"),
        (pydantic.constr(to_upper=True), "a"),
        (pydantic.IPvAnyNetwork, "10.0.0.0/8"),
        (ipaddress.IPv6Address, "::1"),
        (Page[Fish], {"items": [{"fins": 1}]}),
        (Tree, {"children": [Leaf(), {"children": [Tree()]}]}),
        (Nest, [[], [[]]]),
        (RootModel[dict[str, Fish]] | None, {"a": {"fins": 1}}),
        (Open, {"more": {"fins": 1}}),
        (Point, {"id": 1, "Tags": ["a"]}),
        (
            Annotated[
                Annotated[Dog, pydantic.Tag("dog")] | Annotated[Fish, pydantic.Tag("fish")],
                pydantic.Discriminator(_by_fields),
            ],
            {"fins": 1},
        ),
    ],
)
def test_pydantics_types_arrive_equal_pass_the_check_and_have_a_schema(annotation, value):
    message = (cls := with_value(annotation))(id=1, value=value)
    assert (read := arrived(message)) == message and type(read.value) is type(message.value)
    assert read.model_dump(exclude_unset=True) == message.model_dump(exclude_unset=True)
    inside = holder(annotation)(1, message.value)
    assert arrived(inside) == inside
    for each in (cls, type(inside)):
        into_list(app := exchange_of(each), classes=[each])
        validate(app)
        assert (schemas := Schemas()).message(codec_of(each)) == {"$ref": "#/components/schemas/Holder"}
        assert list(schemas.components["Holder"]["properties"]) == ["id", "value"]


def test_a_pydantic_dataclass_and_an_open_model_are_messages():
    assert arrived(from_json(Point, '{"id": 1, "Tags": ["a"]}')) == Point(1, ["a"])
    assert arrived(message := from_json(Open, '{"more": {"fins": 1}}')) == message
    assert arrived(message).model_fields_set == {"more"} and message.more == Fish(fins=1)


class Locked(BaseModel):
    id: int
    _lock: Any = PrivateAttr(default_factory=threading.Lock)


class Shark(Fish):
    teeth: int = 1


def _changed(message, **attributes):
    vars(message).update(attributes)
    return message


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (Locked(id=1), r"Locked\._lock .* would not arrive"),
        (with_value(Fish)(id=1, value=Shark(fins=1)), r"Holder\.value .* would arrive as a Fish"),
        (with_value(Any)(id=1, value=Fish(fins=1)), r"Holder\.value .* Declare its type"),
        (with_value(str, None)(id=1), r"Holder\.value is None"),
        (with_value(int).model_construct(id=1), r"Holder\.value has no value"),
        (with_value(int, extra="allow")(id=1, value=1, more=object()), r"Holder\.more"),
        (with_value(int, extra="allow")(id=1, value=1, more="\ud800"), "surrogate"),
        (with_value(RootModel[int | None] | None)(id=1, value=RootModel[int | None](None)), "would arrive as None"),
        (with_value(Colour, Colour.RED, use_enum_values=True)(id=1), "validate_default"),
        (_changed(with_value(int)(id=1, value=1), stray=1), r"Holder\.stray"),
        (_changed(with_value(SecretStr)(id=1, value=""), value="hunter2"), r"Holder\.value is \*+: Expected"),
    ],
)
def test_what_would_not_arrive_equal_is_refused_by_name(message, text):
    with pytest.raises(InvalidMessage, match=text):
        codec_of(type(message)).frame([message])


def test_classes_that_cannot_work_are_refused():
    with pytest.raises(TopologyError, match="Nest is a RootModel"):
        exchange_of(Nest, key="root")
    for annotation, text in [(threading.Thread, "Holder.value is a Thread"), ("Nowhere", "Nowhere")]:
        cls = with_value(annotation, arbitrary_types_allowed=True)
        into_list(app := exchange_of(cls), classes=[cls])
        with pytest.raises(TopologyError, match=text):
            validate(app)


class Way(enum.Enum):
    CARD = "card"


@attrs.frozen
class ByCard:
    way: Literal[Way.CARD]
    number: str


@attrs.frozen
class ByBank:
    way: Literal["bank"]


@attrs.frozen(cache_hash=True)
class Payment:
    id: int = attrs.field(validator=attrs.validators.gt(0))
    cents: int = attrs.field(converter=lambda euros: euros * 100)
    by: ByCard | ByBank
    _reference: str = attrs.Factory(lambda self: f"P{self.id}", takes_self=True)

    @cached_property
    def euros(self):
        return self.cents // 100


def test_an_attrs_class_is_converted_once_and_its_unions_are_tagged_by_literals():
    payment = Payment(1, 2, ByCard(Way.CARD, "4242"))
    assert payment.euros == 2 and {payment} == {arrived(payment)} and arrived(payment).euros == 2
    assert from_json(Payment, '{"id": 1, "cents": 2, "by": {"way": "card", "number": "4242"}}') == payment
    named = from_json(Payment, '{"id": 1, "cents": 2, "by": {"way": "bank"}, "reference": "R"}', ignore_unknown=True)
    assert named == Payment(1, 2, ByBank("bank"), "R")
    for text, error in [('0, "by": {"way": "bank"}', "'id' must be > 0"), ('1, "by": {}', "'way' as one of 'card'")]:
        with pytest.raises(InvalidMessage, match=error):
            from_json(Payment, f'{{"cents": 2, "id": {text}}}')
    into_list(app := exchange_of(Payment), classes=[Payment])
    validate(app)
    (schemas := Schemas()).message(codec_of(Payment))
    assert len(schemas.components["Payment"]["properties"]["by"]["anyOf"]) == 2


def test_two_classes_of_one_name_keep_their_own_schemas():
    schemas = Schemas()
    references = [schemas.message(codec_of(cls))["$ref"] for cls in (with_value(int), holder(str))]
    types = [schemas.components[each.rpartition("/")[2]]["properties"]["value"]["type"] for each in references]
    assert types == ["integer", "string"]


def test_msgpack_is_read_like_json():
    reader = JsonReader(codec_of(cls := with_value(bytes, Field(alias="a"))), is_msgpack=True)
    assert reader.messages([msgspec.msgpack.encode({"id": 1, "a": b"\xff"})]) == [cls(id=1, a=b"\xff")]


@pytest.mark.slow
def test_neither_library_is_needed():
    program = """
import sys
sys.modules.update(pydantic=None, attr=None, attrs=None)
import restante.cli.main, restante.web.openapi
from restante.testing import Harness
from tests.support import Customer, into_list, shop
seen = into_list(app := shop())
with Harness(app) as exchange:
    exchange.publish(Customer(1))
    exchange.drain()
print(seen)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert done.stdout == "[Customer(id=1, email=None)]\n", done.stderr
