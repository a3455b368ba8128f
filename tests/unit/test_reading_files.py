"""`restante publish` on files as people save them."""

import enum
import io
import random
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Literal

import openpyxl
import pytest

from restante import Topology
from restante.cli.files import publish_file
from restante.runtime.files.reading import open_reader
from restante.runtime.messages.codec import Codecs
from restante.topology.errors import InvalidMessage, UsageError
from restante.topology.files import FileOptions
from tests.support import app_file, into_list, restante, status_of
from tests.unit.test_bounded import MIB, memory_below


@dataclass
class Item:
    order_id: int
    sku: str
    price: Decimal
    day: date
    note: str | None = None


ITEMS = [Item(1, "007", Decimal("1234.5"), date(2026, 4, 3), "NA"), Item(2, "Å", Decimal("0.5"), date(2026, 1, 31))]
CLEAN = "order_id,sku,price,day,note\n1,007,1234.5,2026-04-03,NA\n2,Å,0.5,2026-01-31,\n"
HEADER = ["Order ID", "SKU", "Price", "Day", "Note"]
CELLS = [[1, "007", 1234.5, date(2026, 4, 3), "NA"], [2, "Å", 0.5, datetime(2026, 1, 31)]]


def items():
    app = Topology("shop", data_dir=Path("data").absolute())
    app.message(key="order_id")(Item)
    app.source("erp")
    into_list(app, classes=[Item])
    return app


def read(data, cls=Item, name="file.csv", **options):
    app = Topology("shop")
    app.message(key=next(iter(cls.__annotations__)))(cls)
    data = data.encode() if isinstance(data, str) else data
    reader = open_reader(name, lambda: io.BytesIO(data), Codecs(app)[cls], FileOptions(**options))
    return [message for batch in reader.batches() for message in reader.messages(batch.rows)]


def column(kind, *cells, between=",", **options):
    text = f"id{between}value\n" + "".join(f'{at}{between}"{cell}"\n' for at, cell in enumerate(cells))
    return [row.value for row in read(text, make_dataclass("Row", [("id", int), ("value", kind)]), **options)]


def workbook(rows, change=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save(data := io.BytesIO())
    return data.getvalue()


SAVED = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "German": "sep=;\nOrder ID;SKU;Price;Day;Note\n1;007;1.234,50;03.04.2026;NA\n2;Å;0,5;31.01.2026;",
    "American": 'orderId,sku,price,day,note\n1.0,007,"1,234.50",4/3/2026 0:00,NA\n2,Å,.5,1/31/2026,\n',
    "title and gaps": "Items,,,,\nAs of:,May\n\n" + CLEAN.replace("NA\n", "NA\n,,,,\n \n") + "\n\n",
    "padded": CLEAN.replace(",", ", "),
    "delimiter at the end": CLEAN.replace("\n", ",\n"),
    "only after rows": CLEAN.replace("\n", ",\n").replace("note,", "note"),
    "joined files": CLEAN.replace("NA\n", "NA\norder_id,sku,price,day,note\n"),
    "other order": "note,day,price,sku,order_id\nNA,3 Apr 2026,1 234.5,007,1\n,2026/01/31,5e-1,Å,2\n",
    "xlsx": workbook(
        [["Items"], [], HEADER, CELLS[0], [], CELLS[1]], lambda sheet: sheet.parent.create_sheet("Notes", 0)
    ),
}


@pytest.mark.parametrize("name", ["file.csv", "-"])
@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_gives_what_a_clean_one_does(way, name):
    assert read(SAVED[way], name=name) == ITEMS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_an_option(encoding):
    with pytest.raises(InvalidMessage, match=r"not UTF-8.*encoding='cp1252'"):
        read(CLEAN.encode(encoding))
    assert read(CLEAN.encode(encoding), encoding=encoding) == ITEMS
    text = '[{"order_id": 2, "sku": "Å", "price": 0.5, "day": "2026-01-31"}]'
    assert read(text.encode(encoding), name="-", encoding=encoding) == ITEMS[1:]


class Size(enum.IntEnum):
    SMALL = 1


@pytest.mark.parametrize(
    ("kind", "cells", "options", "values"),
    [
        (Decimal, ["1.234", "5"], {}, [Decimal("1.234"), 5]),
        (Decimal, ["1,234", "0,5"], {"between": ";"}, [Decimal("1.234"), Decimal("0.5")]),
        (Decimal, ["1.234", "2.000,5"], {}, [1234, Decimal("2000.5")]),
        (Decimal, ["1.234"] * 5000 + ["2.000,5"], {}, [1234] * 5000 + [Decimal("2000.5")]),
        (Decimal, ["1,234"], {"decimal": "."}, [1234]),
        (Decimal, ["1,234"], {"decimal": ","}, [Decimal("1.234")]),
        (int, ["1,234", "1,234,567", "\u22125"], {}, [1234, 1234567, -5]),
        (float | None, ["0.1", "", str(2**53 + 1)], {}, [0.1, None, 2**53 + 1]),
        (date, ["03/04/2026"], {"dates": "mdy"}, [date(2026, 3, 4)]),
        (date, ["03/04/26"], {"dates": "%d/%m/%y"}, [date(2026, 4, 3)]),
        (datetime, ["2026-01-02 03:04:05Z"], {}, [datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)]),
        (datetime, ["1/13/2026 12:05 AM"], {}, [datetime(2026, 1, 13, 0, 5)]),
        (time, ["2:30 pm"], {}, [time(14, 30)]),
        (bool, ["TRUE", "no"], {}, [True, False]),
        (str, ["", " a ", "null", "a\nb"], {}, ["", " a ", "null", "a\nb"]),
        (int | str, ["007"], {}, ["007"]),
        (Size, ["1"], {}, [Size.SMALL]),
        (Literal["01", "02"], ["01"], {}, ["01"]),
        (list[int], ["[1, 2]"], {}, [[1, 2]]),
    ],
)
def test_the_type_of_the_field_decides(kind, cells, options, values):
    assert column(kind, *cells, **options) == values


@pytest.mark.parametrize(
    ("kind", "cells", "options", "says"),
    [
        (Decimal, ["1,234"], {}, "ambiguous. Give decimal=',' .* decimal='.' if it is 1234"),
        (Decimal, ["1.234"], {"between": ";"}, "ambiguous"),
        (Decimal, ["1.234", "12,5"], {}, "ambiguous"),
        (int, ["1.000"], {}, "ambiguous"),
        (Decimal, ["12.5"], {"decimal": ","}, "not a number under decimal=','"),
        (Decimal, ["1,23,4"], {}, "not a number"),
        (float, ["NaN"], {}, "not a number"),
        (int, ["1\n2"], {}, "not a number"),
        (int, ["1_0"], {}, "not a number"),
        (int, ["1.5"], {}, "Expected `int`"),
        (int, ["4.00638E+12"], {}, "rounded"),
        (int, ["1", ""], {}, "empty"),
        (date, ["03/04/2026"], {}, "ambiguous. Give dates='dmy' .* dates='mdy'"),
        (date, ["03/04/2026", "13/01/2026", "01/13/2026"], {}, "ambiguous"),
        (date, ["13/04/26"], {}, "two digits"),
        (date, ["01/13/2026"], {"dates": "dmy"}, "no day 1 in month 13"),
        (date, ["2026-01-02 10:00"], {}, "Expected `date`"),
        (bool, ["maybe"], {}, "true or false"),
    ],
)
def test_a_value_that_is_wrong_or_ambiguous_is_refused(kind, cells, options, says):
    with pytest.raises(InvalidMessage, match=says):
        column(kind, *cells, **options)


@dataclass
class Checked:
    id: int
    size: int = 5
    double: int = field(init=False)

    def __post_init__(self):
        if self.size < 0:
            raise ValueError("a size is never negative")
        self.double = 2 * self.size


def test_the_code_of_a_class_runs():
    assert [each.double for each in read("id,size\n1,2\n2,\n", Checked)] == [4, 10]
    with pytest.raises(InvalidMessage, match="never negative") as refusal:
        read("id,size\n1,2\n2,-1\n", Checked)
    assert refusal.value.position == 1


def test_columns_can_be_renamed_and_left_out():
    text = CLEAN.replace("sku", "Art.-Nr.").replace("\n", ",x\n")
    assert read(text, columns={"sku": "Art.-Nr."}, ignore_unknown=True) == ITEMS


def test_a_workbook_gives_its_cells_as_they_are_shown():
    def pad(sheet):
        sheet["B2"].number_format = "000"

    data = workbook([HEADER, [1, 7, 1.234, date(2026, 4, 3), 0.1 + 0.2]], pad)
    assert read(data) == read(data, decimal=",") == [Item(1, "007", Decimal("1.234"), date(2026, 4, 3), "0.3")]


def two_sheets():
    return workbook([HEADER, *CELLS], lambda sheet: sheet.parent.create_sheet("Old").append(HEADER))


def test_a_sheet_can_be_chosen():
    assert read(two_sheets(), sheet="Sheet") == ITEMS


def zipped():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("file.csv", CLEAN)
    return data.getvalue()


REFUSED = {
    r"line 6, column 'price': Item.price is 'x'": CLEAN + '3,"a\nb",1,2026-01-01,\n4,b,x,2026-01-01,\n',
    r"line 4: The header has 5 cells, and the row .* has 6; .* quotes": CLEAN + "3,a,1,5,2026-01-01,\n",
    r"line 4: .* has 2; add": CLEAN + "3,a",
    r"line 4: A quote": CLEAN + '3,"a,1,2026-01-01,\n4,b,1,2026-01-01,\n',
    r"line 4: Text follows a closing quote": CLEAN + '3,"a" b,1,2026-01-01,\n',
    r"line 9004: The byte 0xff is not UTF-8.*--encoding": CLEAN.encode() + b"3,a,1,2026-01-01,\n" * 9000 + b"\xff",
    r"line 1: .* column 'prize'. Did you mean 'price'.*--ignore-unknown": CLEAN.replace("price", "prize"),
    r"line 1: The header has no column 'price'": "order_id,sku\n",
    r"line 1: The columns 'sku' and 'SKU' are both": CLEAN.replace("note", "SKU"),
    r"line 1: No row names the fields": CLEAN.partition("\n")[2],
    r"line 1: .* above the header": "3,a,1,2026-01-01,\n" + CLEAN,
    r"line 2: Column 5 has the value 'NA' and no header": CLEAN.replace("note", ""),
    r"line 2, column 'Note': .* '#N/A'": workbook([HEADER, [*CELLS[1], "#N/A"]]),
    r"line 2, column 'Note': .* no saved result": workbook([HEADER, [*CELLS[1], "=1+1"]]),
    r"line 2, column 'Note': .* 15 digits": workbook([HEADER, [*CELLS[1], 1.23456789012346e17]]),
    r"sheets 'Sheet', 'Old'; give --sheet": two_sheets(),
    r"cut short": workbook([HEADER])[:-50],
    r"no xlsx workbook": zipped(),
    r"xls workbook": b"\xd0\xcf\x11\xe0",
}


@pytest.mark.parametrize("says", REFUSED)
def test_a_refusal_names_the_place_and_the_cause(says):
    data, app = REFUSED[says], items()
    (file := Path("file.csv")).write_bytes(data.encode() if isinstance(data, str) else data)
    with pytest.raises(UsageError, match=f"{says}.* Nothing was published"):
        publish_file(app, "erp", "Item", file)
    assert not status_of(app).unsettled


@pytest.mark.parametrize("option", [{"encoding": "rot13"}, {"delimiter": ";;"}, {"decimal": ";"}, {"dates": "%d/%m"}])
def test_a_wrong_option_is_refused(option):
    with pytest.raises(UsageError, match=f"{next(iter(option))}=.* is not understood"):
        items().sources["erp"].files("drop/*.csv", Item, **option)


def test_a_damaged_file_is_read_or_refused_and_never_crashes():
    luck = random.Random(1)
    for _ in range(600):
        data = SAVED[luck.choice(list(SAVED))]
        data = bytearray(data.encode() if isinstance(data, str) else data)
        for _ in range(luck.randint(1, 4)):
            at = luck.randrange(len(data))
            data[at : at + luck.randrange(3)] = luck.choice(b'" , ; \n \0 \xff - . e 99999 / : {'.split(b" "))
        with suppress(InvalidMessage):
            assert all(type(item) is Item for item in read(bytes(data)))


@pytest.mark.slow
def test_a_table_is_streamed():
    (file := Path("file.csv")).write_text(CLEAN + f"3,{'x' * 200_000},1,2026-01-01,\n" * 250)
    with memory_below(25 * MIB):
        assert publish_file(items(), "erp", "Item", file) == (252, 0)


@pytest.mark.slow
def test_the_command_takes_a_pipe_and_the_options():
    file, _ = app_file(items)
    text = "Nr;sku;price;day;other\n1;a;1.234;03/04/2026;x\n"
    options = ["--column", "order_id=Nr", "--ignore-unknown", "--decimal", ","]
    assert "--dates 'dmy'" in restante("publish", file, "erp", "Item", "-", *options, input=text, code=2)
    assert "Published 1" in restante("publish", file, "erp", "Item", "-", *options, "--dates", "dmy", input=text)
