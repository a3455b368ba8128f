"""Each database's column types, to and from the neutral ones; and the comparison that stands on them."""

from contextlib import closing

import pytest

from restante.connectors.opening import open_reader
from restante.connectors.sql import comparison
from restante.connectors.sql.column_types import ColumnType, Kind
from restante.connectors.sql.postgres.column_types import TYPES as POSTGRES
from restante.connectors.sql.schema import Column
from restante.connectors.sql.spelling import speller
from restante.connectors.sql.sqlite.column_types import TYPES as SQLITE
from restante.topology.databases import parse_database


def portable_kinds(db):
    with open_reader(parse_database(db.url)) as reader:
        table = reader.tables()["t"]
        return [reader.portable_type(table, column).kind for column in table.columns.values()]


def test_sqlite_keeps_a_declared_type_only_if_every_value_fits_it(new_db):
    db = new_db("sqlite", "CREATE TABLE t (a DATE, b DATE, c INT, d INT, e BOOLEAN)")
    db("INSERT INTO t VALUES ('2020-01-31', '2020-01-31 10:00:00', 1, 'one', 2)")
    assert portable_kinds(db) == [Kind.DATE, Kind.TIMESTAMP, Kind.INTEGER, Kind.TEXT, Kind.DECIMAL]


@pytest.mark.parametrize(("precision", "native"), [(15, "NUMERIC"), (16, "TEXT"), (None, "TEXT")])
def test_a_decimal_that_a_float_would_round_becomes_text_in_sqlite(precision, native):
    assert SQLITE.native(ColumnType(Kind.DECIMAL, precision)) == native


def test_an_enforced_type_decides_how_values_are_compared():
    number, text = Column("a", "NUMERIC"), Column("a", "text", base="text")
    assert speller(number, SQLITE, Column("a", "DECIMAL"), SQLITE) is None
    loosely, strictly = speller(Column("a", "TEXT"), SQLITE, number, SQLITE), speller(text, POSTGRES, number, SQLITE)
    assert loosely("1.50") == loosely(1.5)
    assert strictly("1.50") != strictly(1.5)


def test_a_comparison_that_spills_to_a_file_finds_the_same_differences(monkeypatch):
    monkeypatch.setattr(comparison, "_BYTES_IN_MEMORY", 50_000)
    with closing(comparison.Comparison(is_keyless=False)) as compared:
        for start in range(0, 1000, 100):
            keys = range(start, start + 100)
            compared.add(comparison.SOURCE, [(str(key), key == 500, (key,)) for key in keys])
            compared.add(comparison.TARGET, [(str(key + 1), False, (key + 1,)) for key in keys])
        pages = list(compared.differences())
    assert len(pages) > 1
    found = {(each.kind, each.name) for page in pages for each in page}
    assert found == {("missing", "0"), ("different", "500"), ("extra", "1000")}
