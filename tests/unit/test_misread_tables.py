"""Tables that could be taken for something else are read right, or refused."""

from dataclasses import dataclass, make_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated

import pydantic
import pytest

from restante.runtime.messages.documents import Malformed
from restante.topology.errors import InvalidMessage
from tests.unit.test_reading_files import read, workbook


@dataclass
class Part:
    sku: str
    long_name: str
    note: str = ""


def model(kind):
    return pydantic.create_model("Row", id=(int, ...), value=(kind, ...))


@pytest.mark.parametrize("kind", [datetime, date, time, timedelta, datetime | None, pydantic.AwareDatetime])
@pytest.mark.parametrize("cell", ["46418.5", "202701311230", "86400", "0"])
def test_a_number_is_no_time_in_a_model(kind, cell):
    with pytest.raises(InvalidMessage, match=f"Row.value is '{cell}': Expected"):
        read(f"id,value\n1,{cell}\n", model(kind))


def test_a_validator_of_the_field_may_read_a_number_as_a_time():
    serial = pydantic.BeforeValidator(lambda text: datetime(1899, 12, 30) + timedelta(float(text)))
    assert read("id,value\n1,46418.5\n", model(Annotated[datetime, serial]))[0].value == datetime(2027, 1, 31, 12)


@pytest.mark.parametrize("header", ["sku,long_name", '"sku","long_name"', "SKU,Long name"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_joined_files_each_have_a_byte_order_mark(header, encoding):
    data = b"".join(text.encode(encoding) for text in ("sku,long_name\na,1\n", f"{header}\nb,2\n", "c,3\n"))
    assert read(data, Part, encoding=encoding) == [Part("a", "1"), Part("b", "2"), Part("c", "3")]


@pytest.mark.parametrize("header", ["long_name,sku", "Long Name,SKU", "sku,note", "note,sku,long_name"])
def test_another_header_refuses_the_file(header):
    text = f"sku,long_name\na,1\n{header}\n2,b\n"
    for data in (text, workbook([line.split(",") for line in text.splitlines()])):
        with pytest.raises(Malformed, match=r"The row is a header.* on line 1") as refusal:
            read(data, Part)
        assert refusal.value.line == 3


def test_a_value_may_be_the_name_of_a_field():
    assert read("sku,long_name\nnote,1\n", Part) == [Part("note", "1")]


def formatted(kind, value, layout):
    data = workbook([["id", "value"], [1, value]], lambda sheet: setattr(sheet["B2"], "number_format", layout))
    return read(data, make_dataclass("Row", [("id", int), ("value", kind)]))[0].value


@pytest.mark.parametrize(
    ("value", "layout", "text"),
    [
        (12345678, "00000-0000", "01234-5678"),
        (12345678, r"00000\-0000", "01234-5678"),
        (1.1, "0.00", "1.10"),
        (-0.5, "0.0#", "-0.5"),
        (7, '"A-"000', "A-007"),
        (12345, '"A-"000', "A-12345"),
        (5551234567, "(###) ###-####", "(555) 123-4567"),
        (100, '#,##0.00" kg";[Red]-0', "100.00 kg"),
        (0, "000", "000"),
        (7, "@", "7"),
    ],
)
def test_a_text_field_gets_a_number_as_it_is_shown(value, layout, text):
    assert formatted(str, value, layout) == text
    assert formatted(Decimal, value, layout) == Decimal(str(value))


@pytest.mark.parametrize(
    ("value", "layout"), [(1.25, "0.0"), (1234, "#,##0"), (0.5, "0%"), (-7, "0;(0)"), (7, "[<5]0;000"), (0, "#")]
)
def test_a_number_whose_text_is_not_certain_is_refused(value, layout):
    with pytest.raises(InvalidMessage, match=r"Row.value .* its format .* Enter it as text"):
        formatted(str, value, layout)


@pytest.mark.parametrize("delimiter", ["\t", ",", ", "])
@pytest.mark.parametrize(
    "rows", ['c|"Big box|\nd|x|\ne|pipe 3"|\n', 'c|x|"Big box\ne|x|pipe 3"\n', 'c|"Big box|\n\nd|x\ne|x|pipe 3"\n']
)
def test_stray_quotes_do_not_merge_rows(delimiter, rows):
    with pytest.raises(Malformed, match="look like rows") as refusal:
        read(f"sku|long_name|note\na|b|c\n{rows}".replace("|", delimiter), Part)
    assert refusal.value.line == 3


@pytest.mark.parametrize("cell", ["a\nb", "Main St 1\nSpringfield, IL", "a,b\nc,d", "[\n1,\n2,\n3\n]", "a\n"])
def test_a_cell_may_have_several_lines(cell):
    assert read(f'sku,long_name\na,"{cell}"\n', Part) == [Part("a", cell)]


def merged(rows, *ranges):
    return workbook(rows, lambda sheet: list(map(sheet.merge_cells, ranges)))


@pytest.mark.parametrize(
    ("cells", "field", "position"), [("C2:C3", "note", 1), ("B3:C3", "note", 1), ("A2:A3", "sku", 1)]
)
def test_a_merged_cell_is_not_taken_for_an_empty_one(cells, field, position):
    rows = [["sku", "long_name", "note"], ["a", "x", "n"], ["b", "y", "m"]]
    with pytest.raises(InvalidMessage, match=f"Part.{field} .* merged cells {cells}") as refusal:
        read(merged(rows, cells), Part)
    assert refusal.value.position == position


def test_merged_cells_that_only_lay_a_sheet_out_are_read():
    rows = [["Parts"], ["sku", "long_name", None, "note"], [], ["a", "x"], [], ["b", "y", None, "n"], ["c", "z"]]
    ranges = ["A1:F1", "A2:A3", "B2:C3", "D2:D3", "A4:A5", "B4:C5", "D4:D5", "B6:C6", "D7:D9"]
    assert read(merged(rows, *ranges), Part) == [Part("a", "x"), Part("b", "y", "n"), Part("c", "z")]


def test_a_name_that_is_merged_over_two_rows_of_a_header_names_its_column():
    rows = [["Part", None, "Note"], ["SKU", "Long name"], ["a", "x", "n"]]
    assert read(merged(rows, "A1:B1", "C1:C2"), Part, ignore_unknown=True) == [Part("a", "x", "n")]


@pytest.mark.parametrize("header", ["price", "Price"])
def test_an_alias_goes_before_another_fields_own_name(header):
    fields = {"gross": (int, pydantic.Field(0, alias="price")), "price": (int, pydantic.Field(0, alias="net"))}
    (row,) = read(f"id,{header}\n1,12\n", pydantic.create_model("Row", id=(int, ...), **fields))
    assert (row.gross, row.price) == (12, 0)
