"""A follower carries, makes good or names each migration at either end."""

import pytest

from restante.cli import apps
from restante.cli.sync_run import SyncRun
from restante.connectors.sql.postgres import cloning
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from restante.runtime.operations.status import StatusReader
from restante.runtime.scheduling.pool import FORMATION, Worker
from restante.syncing import carrying
from restante.syncing.pair import Pair
from restante.topology.databases import parse_database
from tests.cluster.test_exit_0_means_equal import problems
from tests.cluster.test_follow import LIVE, PAIRS, follow, from_tables, wait_until_equal
from tests.cluster.test_migrating import do_as_told, everything
from tests.cluster.test_sync import contents
from tests.conformance.test_sparing_the_source import log_of
from tests.servers import wait_until
from tests.support import Customer, Invoice, followed_spec, restante

UNSEEN = """
    CREATE TYPE mood AS ENUM ('good'); CREATE TYPE pair AS (a int, b int);
    CREATE TABLE t (id int PRIMARY KEY, n int, mood mood DEFAULT 'good', state text) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF t FOR VALUES
        FROM (10) TO (20);
    CREATE TABLE u (id int PRIMARY KEY, n int); CREATE TABLE other (id int PRIMARY KEY);
    INSERT INTO t (id, n) VALUES (1, 1), (2, 2), (11, 3); INSERT INTO u VALUES (1, 1), (2, 2);
"""


@pytest.mark.parametrize("kind", ["postgres", "logical"])
def test_each_change_that_fires_no_trigger_is_made_good(new_db, start, kind):
    source, target, tables = new_db(kind, UNSEEN), new_db("postgres"), "pg_tables WHERE tablename !~ '^restante_'"
    follow(start, source, target)
    for migration in [
        "ALTER TABLE t ALTER n TYPE int USING n * 100",
        "ALTER TABLE t ALTER n TYPE numeric USING n / 3.0",
        "ALTER TABLE t DROP state, ADD state text DEFAULT 'new'",
        "ALTER TYPE mood RENAME VALUE 'good' TO 'fine'",
        "ALTER TABLE u DISABLE TRIGGER USER; DELETE FROM u WHERE id = 1; ALTER TABLE u ENABLE TRIGGER USER",
        "CREATE TABLE v (id int PRIMARY KEY, n int); INSERT INTO v VALUES (5, 5); DROP TABLE u; "
        "ALTER TABLE v RENAME TO u",
        "CREATE TABLE top PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t (id) VALUES (21)",
        "ALTER TABLE other ADD u int REFERENCES u; INSERT INTO other VALUES (1, 5); CREATE TABLE new AS SELECT 1 AS n",
    ]:
        source.script(migration)
        wait_until(lambda: target.count(tables) == source.count(tables))
        wait_until_equal(source, target)
    source("DROP TABLE high")
    wait_until(lambda: not target.count("high"))
    assert target.count("pg_constraint WHERE contype = 'f'") == 1 and not problems()


def test_a_sqlite_replace_through_an_expression_and_a_rebuild_are_made_good(new_db, start):
    table = "CREATE TABLE {} (id INTEGER PRIMARY KEY, login text)"
    source = new_db(
        "sqlite", table.format("u") + "; CREATE UNIQUE INDEX one ON u (lower(login)); INSERT INTO u VALUES (1, 'a')"
    )
    follow(start, source, target := new_db("sqlite"))
    for change in [
        "SELECT 1",
        "REPLACE INTO u VALUES (2, 'A'), (3, 'b')",
        f"BEGIN; {table.format('v')}; INSERT INTO v VALUES (3, 'c'); DROP TABLE u; ALTER TABLE v RENAME TO u; COMMIT",
        "DELETE FROM u",
    ]:
        source.script(change)
        wait_until_equal(source, target)


def test_what_is_not_carried_is_named_with_its_statement_and_the_rest_flows(new_db, start):
    schema = (
        "CREATE TABLE t (id int PRIMARY KEY, n int, old text); CREATE TABLE gone (id int); CREATE TABLE flows (id int);"
    )
    source, target = new_db("postgres", schema), new_db("postgres", schema)
    start("sync", source.url, target.url, "--follow", "--data", "sync")
    source.script("""ALTER TABLE t ALTER n TYPE bigint, DROP old; INSERT INTO t VALUES (1, 1e12); DROP TABLE gone;
        CREATE TABLE new (id serial PRIMARY KEY); INSERT INTO new DEFAULT VALUES; INSERT INTO flows VALUES (1)""")
    wait_until(lambda: target.count("flows") and restante("status", "sync", "--json")["receivers"]["target"]["failed"])
    assert target.count("gone") == 0 and target.count("t WHERE old IS NULL") == 0
    for problem in (told := restante("status", "sync", "--json")["problems"]):
        target.script(problem.partition("Run at the target:")[2])
    wait_until_equal(source, target)
    assert len(told) == 4
    wait_until(lambda: not problems())


STRICT = """
    CREATE TABLE parent (id int PRIMARY KEY);
    CREATE TABLE {name} (id int PRIMARY KEY, parent int {key}, code int {unique}, n int CHECK (n > {least}), m int);
"""


@pytest.mark.parametrize("kinds", PAIRS, ids=str)
def test_constraints_that_the_source_drops_are_named_with_their_statements(new_db, start, kinds):
    schema = STRICT.format(name="t", key="REFERENCES parent ON DELETE CASCADE", unique="UNIQUE", least=0)
    source = new_db(kinds[0], f"{schema} INSERT INTO parent VALUES (1); INSERT INTO t VALUES (1, 1, 1, 1, 1)")
    follow(start, source, target := new_db(kinds[1]))
    wait_until_equal(source, target)
    loose = STRICT.format(name="new", key="", unique="", least=-5).partition(";")[2]
    source.script(f"""BEGIN; {loose} INSERT INTO new SELECT * FROM t; DROP TABLE t; ALTER TABLE new RENAME TO t;
        DELETE FROM parent; INSERT INTO t VALUES (2, 7, 1, -1, 1); COMMIT""")
    lost = ["unique key on (code)", "foreign key to parent on (parent)", "check on (n)"]
    wait_until(lambda: all(f"has lost its {each}" in problems() for each in lost))
    assert target.count("t") == 1
    wait_until(lambda: do_as_told(target) and everything(target) == everything(source), every=0.3)


def test_so_are_a_dropped_index_a_domains_rules_and_a_composites_attributes(new_db, start):
    source = new_db(
        "postgres",
        """CREATE DOMAIN small AS int NOT NULL CHECK (VALUE < 9); CREATE TYPE pair AS (a int, b int);
        CREATE TABLE t (id int PRIMARY KEY, n small, login text, CONSTRAINT kept CHECK (id > 0));
        CREATE UNIQUE INDEX one ON t (lower(login)) WHERE id > 0; CREATE TABLE u (id int PRIMARY KEY, pair pair);
        INSERT INTO t VALUES (1, 1, 'a'); INSERT INTO u VALUES (1, '(1,2)')""",
    )
    follow(start, source, target := new_db("postgres"))
    wait_until_equal(source, target)
    target("ALTER TABLE t ADD CONSTRAINT own CHECK (login <> '')")
    source.script("""DROP INDEX one; ALTER DOMAIN small DROP NOT NULL; ALTER DOMAIN small DROP CONSTRAINT small_check;
        ALTER TYPE pair DROP ATTRIBUTE a, ADD ATTRIBUTE c int; ALTER TABLE t ALTER id TYPE bigint;
        INSERT INTO t VALUES (2, NULL, 'A'), (3, 10, 'a'); INSERT INTO u VALUES (2, '(3,4)')""")
    wait_until(lambda: problems().count("Run at the target") == 4)
    wait_until(lambda: do_as_told(target) and everything(target) == everything(source), every=0.3)
    assert target("SELECT (pair).b, (pair).c FROM u ORDER BY id") == [(2, None), (3, 4)]
    assert target.count("pg_constraint WHERE conname IN ('kept', 'own')") == 2


def test_no_delete_cascades_into_a_table_that_is_not_copied(new_db, start, kind):
    source, target = new_db(kind, f"{LIVE} INSERT INTO customers (id) VALUES (1), (2)"), new_db(kind, LIVE)
    start("sync", source.url, target.url, "--follow", "--data", "sync", "--exclude", "notes")
    wait_until(lambda: target.count("customers") == 2)
    target("INSERT INTO notes VALUES (1, 'theirs')")
    source("DELETE FROM customers")
    wait_until(lambda: "still referred to by a row of the table" in restante("why", "sync"), every=0.3)
    assert target.count("notes") == 1 and target.column("SELECT id FROM customers") == [1]
    target("DELETE FROM notes")
    wait_until(lambda: not target.count("customers"))


def run_in_order(target):
    for problem in restante("status", "sync", "--json")["problems"]:
        target.script(problem.partition("Run at the target:")[2])


def test_what_is_done_to_the_target_while_the_sync_is_stopped_is_made_good(new_db, start):
    schema = "CREATE TYPE pair AS (a text, b int); CREATE TABLE t (id int PRIMARY KEY, pair pair, note text);"
    source = new_db("postgres", schema + "INSERT INTO t VALUES (1, '(x,7)', 'n')")
    run = follow(start, source, target := new_db("postgres"))
    wait_until_equal(source, target)
    source("ALTER TYPE pair RENAME ATTRIBUTE a TO c")
    wait_until(lambda: 'RENAME ATTRIBUTE "a" TO "c"' in problems())
    run.stop()
    for change in [
        "ALTER TYPE pair DROP ATTRIBUTE a, DROP ATTRIBUTE b, ADD ATTRIBUTE c text, ADD ATTRIBUTE b int",
        "ALTER TABLE t DROP note, ADD note text",
        """CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.note = 1; RETURN NEW; END';
        CREATE TRIGGER mark BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION mark(); UPDATE t SET id = id""",
    ]:
        target.script(change)
        restante("sync", source.url, target.url, "--data", "sync", "--target-triggers", "skip")
        assert everything(target) == everything(source)


def test_the_statements_work_in_the_order_given(new_db, start):
    source = new_db(
        "postgres",
        """CREATE DOMAIN up AS int CHECK (VALUE > 0);
        CREATE TABLE p (id int PRIMARY KEY, code int UNIQUE, n int CHECK (n > 0), digits text, ups up[]);
        CREATE TABLE r (id int PRIMARY KEY, code int REFERENCES p (code), n int) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF r DEFAULT; ALTER TABLE low ADD UNIQUE (n);
        INSERT INTO p VALUES (1, 1, 1, '5'); INSERT INTO r VALUES (1, 1, 1)""",
    )
    run = follow(start, source, target := new_db("postgres"))
    wait_until_equal(source, target)
    assert target.count("pg_constraint WHERE conname = 'up_check'")
    source.script("""ALTER TABLE r DROP code; ALTER TABLE low DROP CONSTRAINT low_n_key; INSERT INTO r VALUES (2, 1);
        ALTER TABLE p DROP code, DROP CONSTRAINT p_n_check, ALTER n TYPE bool USING n > 0,
            ALTER digits TYPE int USING digits::int, ADD twice int GENERATED ALWAYS AS (id * 2) STORED""")
    wait_until(lambda: "Carried over" in run.output and problems().count("Run at the target") == 7)
    run_in_order(target)
    wait_until(lambda: not problems() and everything(target) == everything(source), every=0.3)


@pytest.mark.parametrize("column", ["int REFERENCES p", "int UNIQUE", "int CHECK (old > 0)", "int"])
def test_a_column_that_sqlite_cannot_just_drop_gets_a_statement_that_works(new_db, start, column):
    source = new_db(
        "postgres",
        f"""CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE t (id int PRIMARY KEY, old {column});
        CREATE INDEX by_old ON t (old); INSERT INTO t VALUES (1)""",
    )
    target = new_db("sqlite")
    start("sync", source.url, target.url, "--create", "--follow", "--data", "sync", "--keep-extra")
    wait_until_equal(source, target)
    source("ALTER TABLE t DROP old")
    wait_until(lambda: "has gone" in problems())
    assert ("erases others' rows" in problems()) == (column != "int")
    run_in_order(target)
    wait_until(lambda: not problems() and everything(target) == everything(source), every=0.3)


def test_a_column_that_goes_while_its_table_is_being_made_is_named(new_db, tmp_path, monkeypatch):
    source, target = new_db("sqlite", "CREATE TABLE first (id int)"), new_db("sqlite")
    pair, carry = (
        Pair(parse_database(source.url), parse_database(target.url), data_dir=tmp_path / "sync"),
        carrying.carry,
    )
    pair.remember(followed_spec(pair, 1, creates=True))
    source("CREATE TABLE t (id int PRIMARY KEY, brief text NOT NULL)")
    monkeypatch.setattr(carrying, "carry", lambda *a, **k: (carry(*a, **k), source("ALTER TABLE t DROP brief"))[0])
    (problem,) = followed_spec(pair, 1, creates=True).problems
    assert "t.brief has gone" in problem


def test_a_table_that_an_operator_makes_just_as_the_source_loses_it_is_named(new_db, tmp_path, kind):
    source, target = (new_db(kind, "CREATE TABLE first (id int)") for _ in range(2))
    pair = Pair(parse_database(source.url), parse_database(target.url), data_dir=tmp_path / "sync")
    pair.remember(followed_spec(pair, 1))
    source("CREATE TABLE brief (id int PRIMARY KEY)")
    pair.remember(spec := followed_spec(pair, 1))
    target.script(spec.problems[0].partition("Run at the target:")[2])
    source("DROP TABLE brief")
    (problem,) = followed_spec(pair, 1).problems
    assert "'brief' has gone" in problem


def test_a_table_that_comes_while_another_is_being_made_is_made_too(new_db, tmp_path, monkeypatch):
    source, target = new_db("sqlite", "CREATE TABLE first (id int)"), new_db("sqlite")
    pair = Pair(parse_database(source.url), parse_database(target.url), data_dir=tmp_path / "sync")
    pair.remember(followed_spec(pair, 1, creates=True))
    source("CREATE TABLE second (id int)")
    carry, third = carrying.carry, "CREATE TABLE IF NOT EXISTS third (id int)"
    monkeypatch.setattr(carrying, "carry", lambda *a, **k: (carry(*a, **k), source(third))[0])
    spec = followed_spec(pair, 1, creates=True)
    assert not spec.problems and spec.tables.keys() == everything(target).keys() == {"first", "second", "third"}


def test_a_table_that_is_renamed_while_it_is_being_made_is_made_under_its_last_name(new_db, monkeypatch):
    source, target = new_db("postgres", "CREATE TABLE first (id int)"), new_db("postgres")
    script = cloning.script
    monkeypatch.setattr(
        cloning, "script", lambda *a: (source("ALTER TABLE IF EXISTS first RENAME TO last"), script(*a))[1]
    )
    pair = Pair(parse_database(source.url), parse_database(target.url))
    with pair.surveying(follows=False) as survey:
        assert (
            SyncRun(pair)._first_plan(survey, create=True).spec.tables.keys() == everything(target).keys() == {"last"}
        )


def test_a_row_that_a_passing_trigger_has_changed_is_made_good(new_db, start):
    source = new_db("sqlite", "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)")
    follow(start, source, target := new_db("sqlite"))
    wait_until_equal(source, target)
    target.script("CREATE TRIGGER mark AFTER UPDATE ON t BEGIN UPDATE t SET n = 7; END; UPDATE t SET n = 1")
    wait_until(lambda: "(mark)" in problems())
    target("DROP TRIGGER mark")
    wait_until_equal(source, target)


def test_a_table_that_is_dropped_and_made_again_at_the_target_is_filled_and_keeps_its_own_rows(new_db, start, kind):
    table = "CREATE TABLE {} (id int PRIMARY KEY);"
    source, target = new_db(kind, table.format("early") + "INSERT INTO early VALUES (1)"), new_db(kind)
    follow(start, source, target)
    source.script(table.format("late") + "INSERT INTO late VALUES (1)")
    wait_until(lambda: everything(target) == everything(source))
    for name in ("late", "early"):
        target.script(f"BEGIN; DROP TABLE {name}; {table.format(name)} INSERT INTO {name} VALUES (9); COMMIT")
        wait_until(lambda name=name: (1,) in target(f"SELECT id FROM {name}"))
        wait_until(lambda name=name: f"{name!r} has 1 row that the source lacks" in problems())


def test_a_foreign_key_that_has_gone_along_with_a_renamed_parent_is_named(new_db, start, kind):
    schema = "CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY, p int REFERENCES p)"
    source = new_db(kind, schema)
    follow(start, source, target := new_db(kind))
    target("ALTER TABLE p RENAME TO old")
    source.script("INSERT INTO p VALUES (1); INSERT INTO c VALUES (1, 1)")
    wait_until(lambda: "now has a foreign key to old" in problems())
    run_in_order(target)
    wait_until(lambda: not problems() and target.count("c"))


def test_a_row_that_failed_is_tried_again_when_the_target_is_altered(new_db, start):
    source = new_db(
        "postgres",
        "CREATE TABLE t (id int PRIMARY KEY, a text, b int); INSERT INTO t VALUES (1, 'long', 1), (2, '', -1)",
    )
    target = new_db("postgres", "CREATE TABLE t (id int PRIMARY KEY, a varchar(2), b int CONSTRAINT up CHECK (b > 0))")
    run = start("sync", source.url, target.url, "--follow", "--data", "sync")
    wait_until(lambda: restante("status", "sync", "--json")["receivers"]["target"]["failed"] == 2)
    for count, remedy in enumerate(["DROP CONSTRAINT up", "ALTER a TYPE text"], 1):
        target(f"ALTER TABLE t {remedy}")
        wait_until(lambda count=count: target.count("t") == count)
    assert "Traceback" not in run.output


def test_handlers_hear_just_what_a_migration_has_changed(new_db, harness, kind):
    db = new_db(kind, LIVE + "INSERT INTO customers (id) VALUES (1), (2), (3); INSERT INTO invoices VALUES (1, 5, 1)")
    app, seen = from_tables(db.url, ignore=["agent"])
    exchange = harness(app)
    exchange.drain()
    listing = "SELECT 'DROP TRIGGER ' || name FROM sqlite_master WHERE type = 'trigger'"
    unhook = (
        db.column(listing)
        if db.is_sqlite
        else [f"ALTER TABLE {name} DISABLE TRIGGER USER" for name in ("customers", "invoices")]
    )
    db.script(
        f"BEGIN; {'; '.join(unhook)}; DELETE FROM customers WHERE id = 1; UPDATE customers SET email = 'e' "
        "WHERE id = 2; COMMIT"
    )
    seen.clear()
    exchange.drain()
    assert sorted(seen, key=lambda each: type(each) is tuple) == [Customer(2, "e"), (Invoice, 1), (Customer, 1)]


def test_a_running_source_finds_a_write_that_has_passed_sqlites_triggers(new_db, harness, monkeypatch):
    db = new_db("sqlite", LIVE + "INSERT INTO customers (id) VALUES (1)")
    app, seen = from_tables(db.url, ignore=["agent"])
    (exchange := harness(app)).drain()
    db("CREATE TEMP TRIGGER hush AFTER UPDATE ON customers BEGIN SELECT RAISE(IGNORE); END")
    db("UPDATE customers SET email = 'e'")
    monkeypatch.setattr("restante.connectors.sql.capture.staleness._SWEEP_SECONDS", 0)
    wait_until(lambda: exchange.advance(1) or seen == [Customer(1), Customer(1, "e")])


def test_a_source_that_has_halted_is_never_shown_as_well_while_it_tries_again(new_db, harness):
    db = new_db("sqlite", LIVE)
    (exchange := harness(from_tables(db.url, ignore=["agent"])[0])).drain()
    db("INSERT INTO customers (id) VALUES (1)")
    exchange.drain()
    db.script(f"UPDATE {log_of(db)} SET nonce = 0; INSERT INTO customers (id) VALUES (2)")
    shown, driven = [], exchange._exchange
    for _ in range(20):
        driven.now += 60
        driven.step(Worker(FORMATION, "erp", 0))
        shown.append(bool(StatusReader(driven.context.app).read().problems))
    assert shown == sorted(shown) and shown[-1]


def test_a_table_that_is_copied_and_then_attached_gives_way_first(new_db, start):
    source = new_db("postgres", UNSEEN + "CREATE TABLE top (LIKE t); INSERT INTO top (id) VALUES (25)")
    follow(start, source, target := new_db("postgres"))
    wait_until(lambda: target.count("top"))
    source("ALTER TABLE t ATTACH PARTITION top FOR VALUES FROM (20) TO (30)")
    wait_until(lambda: problems().startswith("The source's table 'top' is now in 't'"))
    target(problems().partition("Run at the target: ")[2].partition(";")[0])
    wait_until(lambda: not problems() and target.count("t") == 4)


def test_partitions_are_detached_split_and_carved_out_of_the_default(new_db, start):
    source = new_db("postgres", UNSEEN + "CREATE TABLE rest PARTITION OF t DEFAULT; INSERT INTO t (id) VALUES (25)")
    follow(start, source, target := new_db("postgres"))
    part = "CREATE TABLE {} PARTITION OF t FOR VALUES FROM ({}) TO ({});"
    for changes in [
        [
            "ALTER TABLE t DETACH PARTITION low",
            "UPDATE low SET n = 9",
            "SELECT pg_sleep(0.1)",
            "ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (10)",
        ],
        ["ALTER TABLE t DETACH PARTITION low"],
        [
            f"DROP TABLE high; {part.format('a', 10, 15)} {part.format('b', 15, 20)} INSERT INTO t (id) VALUES "
            "(12), (17)"
        ],
        [f"DELETE FROM rest; {part.format('c', 20, 30)} INSERT INTO t (id) VALUES (25), (35)"],
    ]:
        wait_until(lambda: do_as_told(target) and everything(target) == everything(source), every=0.3)
        for change in changes:
            source.script(change)
    wait_until(lambda: do_as_told(target) and contents(target) == contents(source), every=0.3)


def test_an_operator_goes_on_reading_while_a_migration_drops_the_backlog(new_db, start):
    source = new_db("sqlite", "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)")
    follow(start, source, target := new_db("sqlite", "CREATE TABLE t (id int PRIMARY KEY, n int CHECK (n > 0))"))
    wait_until_equal(source, target)
    source("INSERT INTO t VALUES (2, -1)")
    context = apps.open_context("sync", None)

    def failed():
        return [each.id for each in Review(context).failures(Selection(["target"]))]

    before = wait_until(failed)
    source.script("BEGIN; ALTER TABLE t ADD COLUMN m int; UPDATE t SET n = 2 WHERE id = 2; COMMIT")
    wait_until(lambda: failed() != before)
    wait_until_equal(source, target)
    assert not failed() and "prune" in [action["did"] for action in Review(context).actions(9)]
