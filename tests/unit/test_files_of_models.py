"""Tables whose classes are Pydantic models or attrs classes."""

from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Literal

import attrs
import pydantic
import pytest

from restante.topology.errors import InvalidMessage
from tests.unit.test_reading_files import column, read, workbook

LEFT_TO_RIGHT = pydantic.Field(union_mode="left_to_right")
TEXT = "Nr;SKU;Price;Day;Size\n1;007;1.234,50;31.01.2026;\n2;a;0,5;01.02.2026;3\n"


class Model(pydantic.BaseModel):
    id: int = pydantic.Field(alias="nr")
    sku: str
    price: Decimal = pydantic.Field(gt=0)
    day: date
    size: int = 5

    @pydantic.field_validator("sku")
    @classmethod
    def marked(cls, sku):
        return f"{sku}!"


class Strict(Model):
    model_config = pydantic.ConfigDict(strict=True)
    id: int = pydantic.Field(alias="nr")


@attrs.define
class Defined:
    id: int = attrs.field(alias="nr")
    sku: str = attrs.field(converter=lambda sku: f"{sku}!")
    price: Decimal = attrs.field(validator=attrs.validators.gt(0))
    day: date
    size: int = 5


@pytest.mark.parametrize("cls", [Model, Strict, Defined])
def test_aliases_name_columns_and_validators_run_once(cls):
    assert [(each.id, each.sku, each.price, each.day, each.size) for each in read(TEXT, cls)] == [
        (1, "007!", Decimal("1234.50"), date(2026, 1, 31), 5),
        (2, "a!", Decimal("0.5"), date(2026, 2, 1), 3),
    ]
    with pytest.raises(InvalidMessage, match="price") as refusal:
        read(TEXT.replace("0,5", "-1"), cls)
    assert refusal.value.position == 1


def german(value):
    return Decimal(value.strip(" €").replace(".", "").replace(",", ".")) if isinstance(value, str) else value


class OwnFormat(pydantic.BaseModel):
    id: int
    price: Annotated[Decimal, pydantic.BeforeValidator(german)]
    day: Annotated[date, pydantic.BeforeValidator(lambda text: datetime.strptime(text, "%m/%d/%Y").date())]
    active: Annotated[bool, pydantic.BeforeValidator(lambda text: text == "Y")]


class OwnRows(pydantic.BaseModel):
    id: int
    active: bool

    @pydantic.model_validator(mode="before")
    @classmethod
    def from_row(cls, row):
        return row | {"active": row["active"] == "Y"}


class Lenient(Model):
    tags: list[int] | None = None

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def dash_is_none(cls, value):
        return None if value == "-" else value


def test_a_before_validator_gets_the_text_of_its_cell():
    (made,) = read("id;price;day;active\n1;12,50 €;03/04/2027;Y\n", OwnFormat)
    assert (made.price, made.day, made.active) == (Decimal("12.50"), date(2027, 3, 4), True)
    assert [each.active for each in read("id,active\n1,Y\n2,N\n", OwnRows)] == [True, False]


def test_a_before_validator_gets_a_workbooks_number_as_one():
    book = workbook([["id", "price", "day", "active"], [1, 12.5, "03/04/2027", "Y"], [2, "12,5", "03/04/2027", "N"]])
    assert [each.price for each in read(book, OwnFormat, "file.xlsx")] == [Decimal("12.5")] * 2


def test_text_that_a_validator_hands_on_is_read_as_any_cell():
    text = "Nr;SKU;Price;Day;Size;Tags\n1;a;1.234,50;31.01.2026;1.000;[1]\n2;b;1.234;01.02.2026;3;-\n"
    assert [(each.price, each.day, each.size, each.tags) for each in read(text, Lenient)] == [
        (Decimal("1234.50"), date(2026, 1, 31), 1000, [1]),
        (Decimal(1234), date(2026, 2, 1), 3, None),
    ]
    with pytest.raises(InvalidMessage, match=r"price.*ambiguous") as refusal:
        read("Nr;SKU;Price;Day\n1;a;1;31.01.2026\n2;a;1,234;31.01.2026\n", Lenient)
    assert refusal.value.position == 1


@pytest.mark.parametrize(
    ("kind", "converter", "cell", "value"),
    [
        (Decimal, german, "12,50", Decimal("12.50")),
        (Decimal, lambda value: round(value, 1), "12,54", Decimal("12.5")),
        (bool, bool, "no", False),
        (Decimal, lambda value: german(str(value)), "12,50", None),
        (bool, lambda value: value == "Y", "Y", None),
        (date, date.fromisoformat, "2027-01-31", None),
    ],
)
def test_a_converter_must_not_make_something_else_of_the_text(kind, converter, cell, value):
    fields = {"id": attrs.field(), "value": attrs.field(converter=converter)}
    cls = attrs.define(type("Row", (), {"__annotations__": {"id": int, "value": kind}, **fields}))
    if value is None:
        with pytest.raises(InvalidMessage, match=r"Row\.value .* its converter makes"):
            read(f"id;value\n1;{cell}\n", cls)
    else:
        assert read(f"id;value\n1;{cell}\n", cls)[0].value == value


def without_unit(text):
    return text.strip(" €")


def or_none(value, handler):
    with suppress(pydantic.ValidationError):
        return handler(value)


def cell(kind, validator, text, *, strict=False, **options):
    config = pydantic.ConfigDict(strict=strict)
    cls = pydantic.create_model("Row", __config__=config, id=(int, ...), value=(Annotated[kind, validator], ...))
    return read(f"id;value\n1;{text}\n", cls, **options)[0].value


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("validator", [pydantic.BeforeValidator(without_unit), pydantic.WrapValidator(or_none)])
def test_the_files_notation_holds_beneath_a_validator(validator, strict):
    unit = " €" * isinstance(validator, pydantic.BeforeValidator)
    for kind, text, options, value in [
        (Decimal, f"1.500{unit}", {"decimal": ","}, "1500"),
        (Decimal, f"1.234,50{unit}", {}, "1234.50"),
        (int, f"2.000{unit}", {"decimal": ","}, "2000"),
        (date, "31.01.2027", {}, "2027-01-31"),
        (datetime, "202701311430", {"dates": "%Y%m%d%H%M"}, "2027-01-31 14:30:00"),
    ]:
        assert str(cell(kind, validator, text, strict=strict, **options)) == value
    with pytest.raises(InvalidMessage, match="ambiguous"):
        cell(date, validator, "03/04/2027", strict=strict)


def test_a_number_beside_a_word_is_read_by_the_files_notation():
    kind, cells, values = Decimal | Literal["POA"], ("9,90", "POA", "1.500"), [Decimal("9.90"), "POA", 1500]
    assert column(kind, *cells, decimal=",") == values
    assert column(Annotated[int | str, "note"], "007") == column(Literal["007"] | None, "007") == ["007"]
    for note in (pydantic.Field(), pydantic.BeforeValidator(without_unit)):
        assert [cell(kind, note, text, decimal=",") for text in cells] == values


def values(kind, text, **options):
    cls = pydantic.create_model("Row", id=(int, ...), value=(kind, ...))
    return [each.value for each in read(text, cls, **options)]


def before(kind, function):
    return Annotated[kind, pydantic.BeforeValidator(function)]


def test_cells_with_a_unit_or_beside_words_show_the_files_notation():
    text = "id\tvalue\n1\t1.234 €\n2\t1.234,50 €\n"
    assert values(before(Decimal, without_unit), text) == [1234, Decimal("1234.50")]
    with pytest.raises(InvalidMessage, match="ambiguous"):
        values(before(Decimal, without_unit), text.replace("1.234,50", "0,5"))
    days = "id;value\n1;03.04.2027\n2;31.01.2027\n3;open\n"
    assert values(date | Literal["open"], days) == [date(2027, 4, 3), date(2027, 1, 31), "open"]


@pytest.mark.parametrize(
    ("kind", "cells", "made"),
    [
        (before(Decimal, lambda text: f"-{text[:-1]}"), ["1.234-", "0,5-"], [-1234, Decimal("-0.5")]),
        (before(Decimal, lambda text: text.replace(" ", "")), ["1 234,50"], [Decimal("1234.50")]),
        (before(Decimal, lambda text: text.strip(" EUR")) | Literal["n/a"], ["1.234 EUR", "n/a"], [1234, "n/a"]),
        (Annotated[Decimal | str, LEFT_TO_RIGHT], ["1.234", "0,5", "n/a"], [1234, Decimal("0.5"), "n/a"]),
        (Annotated[Decimal | str, LEFT_TO_RIGHT] | None, ["1.234", ""], [1234, None]),
        (Annotated[str | Decimal, pydantic.Field(union_mode="left_to_right")], ["1.234"], ["1.234"]),
    ],
)
def test_the_files_notation_holds_for_a_moved_sign_and_inside_a_union(kind, cells, made):
    assert values(kind, "id;value\n" + "".join(f"1;{text}\n" for text in cells), decimal=",") == made


def test_a_number_with_two_readings_is_refused_inside_a_list():
    text, split = "id;value\n1;1.234 2.000\n", str.split
    with pytest.raises(InvalidMessage, match=r"1\.234 in it is ambiguous"):
        values(before(list[Decimal], split), text, decimal=",")
    assert values(before(list[Decimal], split), text, decimal=".") == [[Decimal("1.234"), 2]]
    assert values(before(list[str], split), text) == [["1.234", "2.000"]]


def test_a_part_of_another_fields_cell_is_read_by_the_options():
    class Split(pydantic.BaseModel):
        id: int
        raw: str
        value: Decimal = Decimal(0)

        @pydantic.model_validator(mode="before")
        @classmethod
        def split(cls, row):
            return row | {"value": row["raw"].split()[0]}

    text = 'id,raw\n1,"9,90 EUR"\n2,1.234 EUR\n'
    assert [each.value for each in read(text, Split, decimal=",")] == [Decimal("9.90"), 1234]
    with pytest.raises(InvalidMessage, match="ambiguous"):
        read(text, Split)
    with pytest.raises(InvalidMessage, match="validator gets only the columns that have a field"):
        read("id,raw,debit\n1,2,3\n", Split)


def test_only_a_bad_value_is_left_to_a_lenient_validator_and_rewritten_text_to_pydantic():
    assert cell(Decimal | None, pydantic.WrapValidator(or_none), "n/a") is None
    with pytest.raises(InvalidMessage, match="value is '46418'"):
        cell(datetime, pydantic.BeforeValidator(without_unit), "46418")
    to_point = pydantic.BeforeValidator(lambda text: text.replace(",", "."))
    assert cell(Decimal, to_point, "1,500", decimal=",") == Decimal("1.5")


def test_validators_run_once_in_a_recursive_model_and_in_a_dataclass():
    calls = []
    counted = Annotated[
        Decimal, pydantic.BeforeValidator(lambda text: calls.append(text) or text), pydantic.Field(gt=0)
    ]

    class Tree(pydantic.BaseModel):
        id: int
        value: counted
        below: list["Tree"] = []

        @pydantic.model_validator(mode="after")
        def whole(self):
            return self

    @pydantic.dataclasses.dataclass
    class Flat:
        id: int
        value: counted

    assert [read("id;value\n1;9,90\n", cls)[0].value for cls in (Tree, Flat)] == [Decimal("9.90")] * 2
    assert calls == ["9,90"] * 2


def test_an_init_of_its_own_beside_a_before_validator_is_refused():
    class Initialised(Lenient):
        id: int = pydantic.Field(alias="nr")

        def __init__(self, **given):
            super().__init__(**given)

    with pytest.raises(InvalidMessage, match="an __init__ of its own"):
        read(TEXT, Initialised)
