"""What the capture from PostgreSQL's log gives, and when the slot moves."""

import select
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from restante.connectors.sql.capture.base import ADDED, REPAIR, ROWS_A_PAGE, label_of
from restante.connectors.sql.reader import CastFailed
from restante.runtime.ports.source import Forked
from tests import servers
from tests.conftest import serving
from tests.logs import tapping
from tests.servers import wait_until
from tests.support import Db

SCHEMA = "CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE bag (n int, note text);"


@pytest.fixture
def db(new_db):
    return new_db("logical", SCHEMA)


@pytest.fixture
def tap(db, new_db, stack):
    return tapping(stack, db, new_db()).start()


def added(*keys):
    return Counter(("t", ADDED, key) for key in keys)


def confirmed(db):
    return db("SELECT confirmed_flush_lsn - '0/0' FROM pg_replication_slots")[0][0]


def test_awkward_keys_come_back_as_they_are(new_db, stack):
    db = new_db(
        "logical",
        'CREATE TABLE t (n int, "na\'me" text, day date, code char(3), raw bytea, '
        'PRIMARY KEY ("na\'me", day, code, raw))',
    )
    tap, texts = tapping(stack, db, new_db()).start(), ["", "NULL", "a'b\\\"c,{}$1%", "é\n🙂"]
    for text in texts:
        db("INSERT INTO t VALUES (1, ?, '2027-02-01', 'a', '\\x005c')", text)
    assert tap.take_all() == Counter(("t", ADDED, text, "2027-02-01", "a  ", b"\0\\") for text in texts)


def test_keys_from_before_a_change_of_type_stay_text(new_db, stack):
    db = new_db("logical", "CREATE TABLE t (id text PRIMARY KEY)")
    first = tapping(stack, db, new_db()).start()
    db.script("INSERT INTO t VALUES ('1}''::int[]) x; --'); DELETE FROM t; ALTER TABLE t ALTER id TYPE int USING 0")
    first.close()
    with pytest.raises(CastFailed, match=r"invalid input syntax for type integer: \"1}'::int\[\]\) x; --\""):
        tapping(stack, db, new_db()).start().take_all()


def test_a_keyless_row_is_whole_although_its_large_value_has_not_changed(db, tap):
    db(
        "INSERT INTO bag SELECT 1, string_agg(md5(i::text), '') "
        "FROM generate_series(1, 2000) i, (VALUES (1), (2)) v (v) GROUP BY v"
    )
    db("UPDATE bag SET n = 2")
    large = db.column("SELECT note FROM bag")[0]
    assert tap.take_all() == {("bag", ADDED, 1, large): 2, ("bag", "", 1, large): 2, ("bag", ADDED, 2, large): 2}
    db("TRUNCATE bag")
    assert tap.take_all() == {("bag", "!"): 1}


def test_a_large_transaction_comes_in_batches_and_again_unless_it_is_passed(db, tap, monkeypatch):
    monkeypatch.setattr("restante.connectors.sql.postgres.backlog._BYTES_IN_MEMORY", 100_000)
    db("INSERT INTO t SELECT generate_series(1, 20000)")
    assert tap.take_all(passes=False) == added(*range(1, 20001)) == tap.take_all()
    assert max(sum(entry.rows for entry in batch.entries) for batch in tap.batches) <= ROWS_A_PAGE
    assert all(batch.may_repeat for batch in tap.batches)
    db("INSERT INTO t VALUES (0)")
    with tap.cut() as found:
        query = tap.capture.key_query(tap.tables.readable["t"].table, tap.batches[0].entries, [ADDED])
    assert found == added(0) and not tap.batches[0].may_repeat and db(query) == [(0,)]


def test_kills_and_lost_streams_inside_a_transaction_repeat_nothing(db, tap):
    db("INSERT INTO t VALUES (0)")
    db("INSERT INTO t SELECT generate_series(1, 4000)")
    found = tap.take(confirms=False)[0]
    found += tap.restart().take()[0]
    db("SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots")
    assert len(found) < 4000 and found + tap.take_until_done() == added(*range(4001))
    db("SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots")
    db("INSERT INTO t VALUES (-1)")
    assert tap.take_all() == added(-1)


def test_each_cut_has_exactly_what_its_snapshot_sees(db, tap):
    stop, total = threading.Event(), Counter()

    def write(number):
        with closing(db.connect()) as connection:
            connection.execute(f"SET synchronous_commit = {'off' if number else 'on'}")
            while not stop.wait(0.001):
                connection.execute(f"BEGIN; INSERT INTO bag VALUES ({number}); INSERT INTO bag VALUES (9)")
                connection.execute("COMMIT")

    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(write, number) for number in range(3)]
        try:
            for _ in range(100):
                wait_until(lambda: tap.capture.has_news(tap.position), every=0.001)
                with tap.cut() as found:
                    total += found
                    rows = tap.reader.run("SELECT n, count(*) FROM bag GROUP BY n")
                    assert total == {("bag", ADDED, n, None): count for n, count in rows}
        finally:
            stop.set()
    assert total and not any(writer.exception() for writer in writers)


@contextmanager
def committed_but_invisible(server, db, sql):
    """The commit waits for a standby that never comes."""

    def require(names):
        admin.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        admin.execute("SELECT pg_reload_conf()")

    def is_waiting():
        nonlocal commit
        if not commit or commit.done():  # the checkpointer has yet to hear of the setting
            commit = pool.submit(writer.execute, f"DELETE FROM t WHERE n = 99; {sql}")
        return db.count("pg_stat_activity WHERE wait_event = 'SyncRep'")

    commit = None
    db("SET synchronous_commit = local")
    with server.admin() as admin, closing(db.connect()) as writer, ThreadPoolExecutor(1) as pool:
        try:
            require("absent")
            wait_until(is_waiting)
            yield
        finally:
            require("")


def test_a_commit_that_is_not_visible_is_carried_to_a_later_read(logical, db, tap):
    with committed_but_invisible(logical, db, "INSERT INTO t VALUES (1, 99)"):
        tap.take_all()
        db("INSERT INTO t VALUES (2)")
        assert tap.take() == ({}, True)
        assert tap.take_all() == added(2) and not tap.take_all()
        assert tap.restart().take_all() == added(2) and tap.batches[0].may_repeat
    assert set(found := tap.take_all()) <= {("t", "", 1), ("t", ADDED, 1)} and found["t", ADDED, 1] == 1


def test_a_locked_table_is_put_aside_and_compared_if_a_kill_has_lost_its_keys(db, tap):
    locked = [label_of(tap.tables.readable["t"].table.bound)]
    db.script("INSERT INTO t VALUES (1); INSERT INTO bag VALUES (1)")
    assert tap.take_until_done(skipping=locked) == {("bag", ADDED, 1, None): 1}
    assert not tap.capture.is_read_up_to(tap.position, 0) and tap.take_until_done() == added(1)
    db("INSERT INTO t VALUES (2)")
    assert not tap.take_until_done(skipping=locked)
    assert tap.restart().take_until_done() == {("t", "!"): 1} and not tap.position.owed


def test_the_slot_moves_only_when_confirmed_and_also_past_other_tables(db, tap):
    before = confirmed(db)
    db("INSERT INTO t VALUES (1)")
    assert tap.take_until_done(confirms=False) == added(1) and confirmed(db) == before
    db("CREATE TABLE other AS SELECT generate_series(1, 1000)")
    end = tap.capture.last_id()
    wait_until(lambda: tap.capture.skip_idle(tap.position) and tap.capture.is_read_up_to(tap.position, end))
    assert confirmed(db) == before
    tap.capture.confirm(tap.position)
    wait_until(lambda: confirmed(db) >= end and not tap.capture.skip_idle(tap.position))
    assert tap.capture.retained_bytes() > 0


def test_news_are_announced_on_the_socket(db, tap):
    tap.take_all()
    watched = wait_until(tap.capture.watched)
    assert not tap.capture.has_news(tap.position)
    db("INSERT INTO t VALUES (1)")
    wait_until(lambda: select.select(watched, [], [], 10)[0] and tap.capture.has_news(tap.position))
    assert not tap.capture.watched() and tap.take_all() == added(1)


def test_only_the_owner_can_ask_for_a_repair(db, tap):
    label, (publication,) = (
        label_of(tap.tables.readable["t"].table.bound),
        db.column("SELECT pubname FROM pg_publication"),
    )
    tap.capture.note(label + REPAIR)
    assert tap.take_all() == {("t", REPAIR): 1}
    db("SELECT pg_logical_emit_message(true, ?, ?::text)", publication, label + REPAIR)
    assert not tap.take_all()


def test_a_slot_that_is_ahead_of_the_position_halts_the_reader(db, tap):
    db("INSERT INTO t VALUES (1)")
    tap.take_all()
    backup = tap.position.plain()
    db("INSERT INTO t VALUES (2)")
    tap.take_all()
    wait_until(lambda: confirmed(db) == tap.position.mark.lsn)
    tap.position = tap.position.of(backup)
    with pytest.raises(Forked, match="restored from a backup"):
        tap.restart().take_all()


def test_a_slot_that_is_still_held_is_waited_for(db, tap, new_db, stack):
    tap.take_all()
    successor = tapping(stack, db, new_db()).start()
    db("INSERT INTO t VALUES (1)")
    with ThreadPoolExecutor(1) as pool:
        taken = pool.submit(successor.take_all)
        wait_until(lambda: db.count("pg_stat_replication") == 2)
        tap.close()
        assert taken.result() == added(1)


def test_a_server_shuts_down_at_once_and_a_restore_of_its_files_is_noticed(new_db, stack):
    server = stack.enter_context(contextmanager(serving)(servers.LogicalPostgres, "fsync=off"))
    url, data = server.database(), server.folder / "data"

    def write(sql):
        with closing(Db(url)) as db:
            db.script(sql)
            return db

    tap = tapping(stack, write(SCHEMA), new_db()).start()
    tap.take_all()
    write("CREATE TABLE unconfirmed ()")
    server.process.send_signal(signal.SIGINT)
    began = time.monotonic()
    wait_until(lambda: tap.capture.has_news(tap.position) and server.process.poll() is not None)
    assert time.monotonic() < began + 10
    (server.folder / "data").rename(backup := server.folder / "backup")
    subprocess.run(["cp", "-a", backup, data], check=True)
    server.start()
    write("INSERT INTO t VALUES (1)")
    assert tap.restart().take_all() == added(1)
    with server.down():
        shutil.rmtree(data)
        backup.rename(data)
    write("INSERT INTO t SELECT generate_series(2, 5000)")
    with pytest.raises(Forked):
        tap.restart().take_all()
