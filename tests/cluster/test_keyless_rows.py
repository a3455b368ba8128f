"""A followed table with no key, whose rows are known by all their values."""

from contextlib import nullcontext

import pytest

from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from tests.cluster.test_consistency import driven_sync
from tests.cluster.test_follow import (
    as_messages,
)
from tests.cluster.test_sync import contents


def test_numbers_that_are_spelled_differently_or_are_nan_come_and_go(new_db, caplog):
    tables = "CREATE TABLE t (n numeric); CREATE TABLE u (n numeric PRIMARY KEY);"
    for kind in ("sqlite", "postgres"):
        source, target = new_db("postgres", tables + "INSERT INTO t VALUES (1.0), (1.00)"), new_db(kind)
        with driven_sync(source, target) as exchange:
            source("TRUNCATE t; INSERT INTO t VALUES (2), (2.0)")
            source("INSERT INTO u VALUES ('NaN'), (2)" if kind == "postgres" else "SELECT")
            exchange.drain()
        assert sorted(map(str, target.column("SELECT n FROM t"))) == ["2", "2.0"]
        assert target.count("u") == source.count("u") and "row by row" not in caplog.text


def test_a_row_with_no_key_keeps_its_trailing_spaces(new_db):
    source, target = new_db("postgres", "CREATE TABLE t (code bpchar)"), new_db("postgres")
    with driven_sync(source, target) as exchange:
        for change in ("INSERT INTO t VALUES ('a  '), ('a'), (NULL)", "DELETE FROM t WHERE octet_length(code) = 3"):
            source(change)
            exchange.drain()
            assert contents(target) == contents(source)


@pytest.mark.parametrize("is_cut", [True, False])
@pytest.mark.parametrize("source_kind", ["postgres", "logical", "sqlite"])
def test_rows_with_no_key_that_the_target_takes_for_equal_keep_their_number(new_db, source_kind, is_cut):
    source = new_db(source_kind, f"CREATE TABLE t (n {'text' if source_kind == 'sqlite' else 'numeric'})")
    target = new_db("postgres", "CREATE TABLE t (n numeric(10, 2))")
    with driven_sync(source, target) as exchange:
        for change in (
            "INSERT INTO t VALUES ('1.0'), ('1.00'), ('1.00'), ('2')",
            "DELETE FROM t WHERE CAST(n AS text) = '1.0'",
            "UPDATE t SET n = '1' WHERE CAST(n AS text) = '2'",
        ):
            source(change)
            with nullcontext() if is_cut else as_messages():
                exchange.drain()
            assert target.count("t") == source.count("t"), change


def test_a_discarded_row_with_no_key_is_not_sent_again_for_its_tables_count(new_db):
    source, target = (
        new_db("postgres", "CREATE TABLE t (n bigint)"),
        new_db("postgres", "CREATE TABLE t (n int CHECK (n > 0))"),
    )
    with driven_sync(source, target) as exchange:
        source("INSERT INTO t VALUES (-1), (1), (2)")
        assert exchange.drain().total("failed") == 1
        Review(exchange._context).discard(Selection(["target"]))
        source("DELETE FROM t WHERE n = 1")
        assert not exchange.drain().unsettled
        assert target("SELECT n FROM t") == [(2,)]


def test_and_their_number_is_mended_beside_a_discarded_row(new_db):
    source = new_db("postgres", "CREATE TABLE t (n numeric); INSERT INTO t VALUES (7), (7), (7)")
    target = new_db("postgres", "CREATE TABLE t (n numeric(10, 2) CHECK (n > 0))")
    with driven_sync(source, target) as exchange:
        for change in ("INSERT INTO t VALUES (-1)", "INSERT INTO t VALUES (7.0)"):
            source(change)
            assert exchange.drain().total("failed") == 1
        assert target.count("t") == 4
        Review(exchange._context).discard(Selection(["target"]))
        exchange.drain()
        assert not exchange.drain().unsettled and target.count("t") == 4
        source("DELETE FROM t WHERE n::text = '7.0'")
        assert not exchange.drain().unsettled and target.count("t") == 3
        source.script("BEGIN; INSERT INTO t VALUES (7.00), (-2); DELETE FROM t WHERE n::text = '7'; COMMIT")
        assert exchange.drain().total("failed") == 2  # the table is reconciled, which sends the discarded row again
        assert target("SELECT n FROM t") == [(7,)]
