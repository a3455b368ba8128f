"""A followed copy whose rows refer to unique values, which change and are swapped."""

import os
from unittest import mock

import pytest

from restante.connectors.sql.capture.steering import Steering
from tests.cluster.test_consistency import ENTANGLED, PAIRS, driven_sync, transact
from tests.cluster.test_follow import (
    BY_VALUE,
    CHANGES_BY_VALUE,
    MORE_BY_VALUE,
    MORE_CHANGES_BY_VALUE,
    stepped,
)
from tests.cluster.test_sync import contents, foreign_keys, plainly
from tests.servers import wait_until
from tests.support import restante


@pytest.mark.parametrize("is_followed", [True, False], ids=["beside a failed row", "one-off"])
def test_a_row_that_a_cascade_gives_another_key_is_still_deleted_when_rows_go_one_by_one(new_db, start, is_followed):
    schema = (BY_VALUE + MORE_BY_VALUE).format("ON UPDATE CASCADE") + "CREATE TABLE t (n int PRIMARY KEY {});"
    rows = "INSERT INTO countries VALUES (1, 'a', NULL); INSERT INTO rates VALUES ('a', 1), ('a', 2)"
    source, target = new_db("sqlite", schema.format("") + rows), new_db("sqlite", schema.format("CHECK (n > 0)"))
    pair = source.url, target.url, "--data", "sync", "--delete"
    if is_followed:
        start("sync", *pair, "--follow")
        source("INSERT INTO t VALUES (0)")
        wait_until(lambda: "1 failed" in restante("status", "sync"))
    else:
        restante("sync", *pair)
    transact(source, ["DELETE FROM rates WHERE year = 1", "UPDATE countries SET code = 'b'"])
    if is_followed:
        wait_until(lambda: target("SELECT * FROM rates") == [("b", 2)])
    else:
        restante("sync", *pair)
    assert target("SELECT * FROM rates") == [("b", 2)]


@pytest.mark.parametrize("kinds", [PAIRS[0], PAIRS[2]], ids="-".join)
def test_two_rows_swap_a_unique_reference_in_one_cut(new_db, caplog, kinds):
    rows = "INSERT INTO people (id) VALUES (1), (2); INSERT INTO badges VALUES (1, 1), (2, 2)"
    source, target = new_db(kinds[0], ENTANGLED.format(reference="") + rows), new_db(kinds[1])
    with driven_sync(source, target) as exchange:
        moves = [f"UPDATE badges SET person = {person} WHERE id = {key}" for key, person in ((1, 3), (2, 1), (1, 2))]
        transact(source, ["INSERT INTO people (id) VALUES (3)", *moves, "DELETE FROM people WHERE id = 3"])
        exchange.drain()
    assert target("SELECT * FROM badges ORDER BY id") == [(1, 2), (2, 1)] and "row by row" not in caplog.text
    assert foreign_keys(target) == foreign_keys(source)


GRANDCHILDREN = """
    CREATE TABLE visas (id int PRIMARY KEY, code text REFERENCES countries (code));
    CREATE TABLE fees (id int PRIMARY KEY, code text, year int, FOREIGN KEY (code, year) REFERENCES rates {0});
"""
CHANGES_OF_GRANDCHILDREN = [
    *["INSERT INTO fees SELECT {a}, code, year FROM rates WHERE code = 'c{b}' LIMIT 1"] * 2,
    "INSERT INTO visas VALUES ({a}, 'c{b}')",
    "DELETE FROM fees WHERE id = {a}",
    """BEGIN; UPDATE visas SET code = NULL WHERE code = 'c{a}'; UPDATE countries SET code = 'c{b}' WHERE code = 'c{a}';
    UPDATE visas SET code = 'c{b}' WHERE code IS NULL; COMMIT""",
]


def test_a_value_changes_under_children_and_grandchildren_whose_keys_have_it(new_db, tmp_path, kind):
    schema = (BY_VALUE + MORE_BY_VALUE + GRANDCHILDREN).format("ON UPDATE CASCADE")
    changes = CHANGES_BY_VALUE + MORE_CHANGES_BY_VALUE * 2 + CHANGES_OF_GRANDCHILDREN
    for seed in range(int(os.environ.get("SEEDS", 6))):
        stepped(new_db(kind, schema), new_db(kind), seed, tmp_path / "unused", changes)
    source, target = new_db(kind, schema), new_db(kind)
    source.script("""INSERT INTO countries VALUES (1, 'c1', 'n'); INSERT INTO rates VALUES ('c1', 1);
        INSERT INTO fees VALUES (1, 'c1', 1); INSERT INTO visas VALUES (1, 'c1'); INSERT INTO flags VALUES ('c1', 1)""")
    with driven_sync(source, target) as exchange, mock.patch.object(Steering, "_as_messages", side_effect=Exception):
        source.script(CHANGES_OF_GRANDCHILDREN[-1].format(a=1, b=2))
        exchange.drain()
    assert contents(target, plainly) == contents(source, plainly)
