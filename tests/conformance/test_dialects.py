"""What every dialect promises of its column types, and of tables that it makes for another database's."""

from decimal import Decimal
from uuid import UUID

import pytest

from restante.connectors.opening import open_reader
from restante.connectors.sql.column_types import ColumnType, Kind
from restante.topology.databases import parse_database
from tests.conformance.subjects import databases
from tests.conformance.test_values import WIDE, into_column
from tests.support import Customer, Invoice, restante, shop_schema, table_shop

SAMPLES = {
    Kind.BOOLEAN: True,
    Kind.INTEGER: 2**63 - 1,
    Kind.FLOAT: 0.1,
    Kind.DECIMAL: "1234567.25",
    Kind.TEXT: "é'\\ ",
    Kind.PADDED_TEXT: "padded",
    Kind.CASELESS_TEXT: "Caseless",
    Kind.BYTES: bytes(range(256)),
    Kind.DATE: "2027-01-31",
    Kind.TIME: "12:00:00.123456",
    Kind.TIMESTAMP: "2027-01-31 12:00:00.123456",
    Kind.INSTANT: "2027-01-31 12:00:00+00:00",
    Kind.JSON: '{"a": [1, null]}',
    Kind.UUID: str(UUID(int=2**127)),
    Kind.OTHER: "(1,2)",
}


def with_every_type(new_db, database):
    """A database whose table `t` has a column of each neutral type, a row of samples and a row of nulls."""
    db, types = new_db(database.kind, database.types_script), database.dialect.types()
    columns = [f"c_{kind.name.lower()} {types.native(ColumnType(kind, 9))}" for kind in Kind]
    db(f"CREATE TABLE t (id bigint PRIMARY KEY, {', '.join(columns)})")
    db(f"INSERT INTO t VALUES (1{', ?' * len(Kind)})", *(SAMPLES[kind] for kind in Kind))
    db("INSERT INTO t (id) VALUES (2)")
    return db


@databases()
def test_every_neutral_type_is_read_back_as_itself_or_else_as_text(new_db, database):
    with open_reader(parse_database(with_every_type(new_db, database).url)) as reader:
        table = reader.tables()["t"]
        found = {kind: reader.portable_type(table, table.columns[f"c_{kind.name.lower()}"]).kind for kind in Kind}
    assert found == {kind: Kind.TEXT if kind in database.kept_as_text else kind for kind in Kind}


@pytest.mark.slow
@databases(argument="into")
@databases()
def test_tables_that_a_sync_creates_verify_equal_and_keep_their_constraints(new_db, database, into):
    source, target = with_every_type(new_db, database), new_db(into.kind, into.types_script)
    source.script(shop_schema() + "INSERT INTO customers VALUES (1, 'a'); INSERT INTO invoices VALUES (1, 1, 5);")
    restante("sync", source.url, target.url, "--create")
    assert restante("verify", source.url, target.url, "--json")["equal"]
    exact = "SELECT id, c_integer, c_float, c_text, c_bytes FROM t ORDER BY id"
    assert target(exact) == source(exact)
    for violation in ("customers VALUES (1, 'b')", "customers VALUES (2, 'a')", "invoices VALUES (2, 9, 0)"):
        with pytest.raises(target.connection.IntegrityError):
            target(f"INSERT INTO {violation}")


@databases()
def test_wide_numbers_survive_in_json_and_text(harness, new_db, database):
    column = database.dialect.types().native(ColumnType(Kind.JSON))
    db = new_db(database.kind, f"CREATE TABLE t (id int PRIMARY KEY, value {column})")
    into_column(harness, db, dict[str, Decimal], [{"n": WIDE}])
    assert str(WIDE) in db.column("SELECT CAST(value AS text) FROM t")[0]


@databases()
def test_keys_beyond_a_float_wake_their_own_children(harness, new_db, database):
    db = new_db(database.kind, shop_schema())
    exchange = harness(table_shop(db.url))
    exchange.publish(Invoice(1, 2**53), Invoice(2, 2**53 + 1), Customer(2**53 + 1))
    exchange.drain()
    assert db("SELECT id, customer_id FROM invoices") == [(2, 2**53 + 1)]
