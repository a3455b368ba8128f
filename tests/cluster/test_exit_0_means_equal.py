"""A sync that exits 0, or shows no problem, has made the target equal, and has named what it left out."""

import random
import re
import subprocess
import threading
from contextlib import closing
from dataclasses import dataclass

import pytest

from restante import Deletion, RestanteError, Topology
from restante.testing import Harness
from tests import servers
from tests.cluster.test_follow import LIVE, follow, from_tables, keep_changing, numbers, wait_until_equal
from tests.cluster.test_migrating import do_as_told, everything
from tests.cluster.test_sync import contents
from tests.conftest import serving
from tests.servers import wait_until
from tests.support import Db, restante

ACCOUNTS = (
    "CREATE TABLE account (id int PRIMARY KEY, balance int); CREATE TABLE entry (id int PRIMARY KEY, "
    "account int REFERENCES account, amount int);"
)
POST = "UPDATE account SET balance = balance + NEW.amount WHERE id = NEW.account;"
POSTING = {
    "sqlite": f"CREATE TRIGGER post AFTER INSERT ON entry BEGIN {POST} END;",
    "postgres": f"""CREATE FUNCTION post() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {POST} RETURN NULL; END';
        CREATE TRIGGER post AFTER INSERT ON entry FOR EACH ROW EXECUTE FUNCTION post();""",
}


def problems():
    return " ".join(restante("status", "sync", "--json")["problems"])


def test_the_targets_triggers_are_refused_skipped_or_fired(new_db, kind):
    schema = ACCOUNTS + POSTING[kind]
    source = new_db(
        kind, f"{schema} INSERT INTO account VALUES (1, 0); {numbers(100)} INSERT INTO entry SELECT i, 1, 1 FROM n"
    )
    skipping, firing = new_db(kind, schema), new_db(kind, schema)
    assert "'entry' (post)" in restante("sync", source.url, skipping.url, code=2) and not skipping.count("account")
    for target, choice, balance in ((skipping, "skip", 100), (firing, "fire", 200)):
        restante("sync", source.url, target.url, "--target-triggers", choice)
        target("INSERT INTO entry VALUES (-1, 1, 5)")
        assert target("SELECT balance FROM account") == [(balance + 5,)]


def test_extra_rows_are_counted_deleted_or_kept(new_db, kind):
    rows = (
        "INSERT INTO customers (id) VALUES (1), (2); INSERT INTO invoices VALUES (1, 0, 2); "
        "INSERT INTO notes VALUES (2, 'n')"
    )
    source, target = new_db(kind, LIVE + rows), new_db(kind)
    restante("sync", source.url, target.url, "--create")
    source.script("DELETE FROM customers WHERE id = 2; UPDATE customers SET email = 'new'")
    output = restante("sync", source.url, target.url, code=3)
    assert all(f"'{table}' has 1 row that the source lacks" in output for table in ("customers", "invoices", "notes"))
    assert "Copied 1 row " in output and target.count("customers") == 2
    restante("sync", source.url, target.url, "--keep-extra")
    restante("verify", source.url, target.url, "--keep-extra")
    assert target.count("notes") == 1
    restante("sync", source.url, target.url, "--delete")
    assert contents(target) == contents(source)


@pytest.mark.parametrize("options", [[], ["--keep-extra"]], ids=str)
def test_a_follower_deletes_no_row_that_it_did_not_bring(new_db, start, options):
    source = new_db("postgres", f"{LIVE} INSERT INTO customers (id) VALUES (1), (2); INSERT INTO notes VALUES (1, 'n')")
    target = new_db("sqlite", LIVE + "INSERT INTO customers (id) VALUES (9)")
    run = start("sync", source.url, target.url, "--follow", "--data", "sync", *options)
    wait_until(lambda: target.count("notes"))
    source.script("TRUNCATE customers CASCADE; INSERT INTO customers (id) VALUES (3)")
    if options:
        wait_until(
            lambda: target.column("SELECT id FROM customers ORDER BY id") == [3, 9] and not target.count("notes")
        )
        assert not problems()
    else:
        wait_until(lambda: "'customers' has 3 rows that the source lacks" in problems())
        run.stop()
        restante("sync", source.url, target.url, "--data", "sync", "--delete")
        assert target.column("SELECT id FROM customers") == [3]


RICH = """
    CREATE EXTENSION citext; CREATE EXTENSION btree_gist; CREATE SCHEMA "Sales"; COMMENT ON SCHEMA "Sales" IS 'it''s';
    CREATE COLLATION plain (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
    CREATE TYPE mood AS ENUM ('good', 'bad'); CREATE TYPE pair AS (a int, b text COLLATE "C");
    CREATE TYPE span AS RANGE (subtype = float8, subtype_diff = float8mi);
    CREATE FUNCTION is_even(int) RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT $1 % 2 = 0';
    CREATE DOMAIN qty AS int NOT NULL DEFAULT 2 CONSTRAINT even CHECK (is_even(VALUE));
    CREATE SEQUENCE "Sales".numbers AS int INCREMENT 50 START 7 CYCLE; CREATE SEQUENCE unused;
    CREATE TABLE people (id int GENERATED ALWAYS AS IDENTITY (START -1 INCREMENT -1) PRIMARY KEY DEFERRABLE,
        number serial UNIQUE, login citext, name text COLLATE plain, mood mood[], pair pair, span span, n qty,
        twice int GENERATED ALWAYS AS (n * 2) STORED, tenant text, best int) WITH (fillfactor = 70);
    CREATE UNLOGGED TABLE "Sales".orders (id int PRIMARY KEY DEFAULT nextval('"Sales".numbers'), during int4range,
        person int REFERENCES people (number) ON DELETE SET NULL DEFERRABLE INITIALLY DEFERRED,
        EXCLUDE USING gist (person WITH =, during WITH &&), UNIQUE NULLS NOT DISTINCT (person, during));
    CREATE TABLE "Sales".offers (id int PRIMARY KEY, person int REFERENCES people (number));
    ALTER TABLE people ADD FOREIGN KEY (best) REFERENCES "Sales".offers, ALTER name SET STORAGE EXTERNAL,
        ALTER name SET STATISTICS 50, ALTER name SET (n_distinct = 5), REPLICA IDENTITY FULL,
            CLUSTER ON people_number_key;
    CREATE TABLE events (id int, day date NOT NULL DEFAULT now(), PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
    CREATE TABLE "Sales".events_all PARTITION OF events DEFAULT; CREATE INDEX by_day ON events (day) WHERE id > 0;
    CREATE TABLE cities (id int PRIMARY KEY CHECK (id > 0)); CREATE TABLE capitals (state text, PRIMARY KEY (id))
        INHERITS (cities);
    CREATE STATISTICS together ON tenant, n FROM people;
    CREATE UNIQUE INDEX by_login ON people (lower(login::text)) INCLUDE (n);
    CREATE VIEW names WITH (security_barrier) AS SELECT name FROM people; CREATE VIEW first AS SELECT *
        FROM names LIMIT 1;
    CREATE MATERIALIZED VIEW totals AS SELECT count(*) AS n FROM people; CREATE INDEX by_n ON totals (n);
    CREATE FUNCTION everyone() RETURNS SETOF first LANGUAGE sql SECURITY DEFINER BEGIN ATOMIC SELECT * FROM first; END;
    REVOKE ALL ON FUNCTION everyone FROM PUBLIC; GRANT SELECT (name), INSERT ON people TO pg_monitor;
    CREATE PROCEDURE tidy(INOUT n int DEFAULT 1) LANGUAGE plpgsql AS 'BEGIN END';
    CREATE AGGREGATE joined(text) (sfunc = textcat, stype = text, initcond = '');
    CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.tenant := ''stamped''; RETURN NEW; END';
    ALTER TABLE people ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON people FOR UPDATE USING (tenant = current_user);
    COMMENT ON TABLE people IS 'all'; COMMENT ON COLUMN people.n IS 'many'; COMMENT ON POLICY own ON people IS 'theirs';
    COMMENT ON FUNCTION is_even IS 'odd'; COMMENT ON DOMAIN qty IS 'pieces';
    COMMENT ON CONSTRAINT even ON DOMAIN qty IS 'pairs';
    INSERT INTO people (login, name) VALUES ('Ann', 'A'), ('bo', 'B'); INSERT INTO "Sales".offers VALUES (1, 2);
    UPDATE people SET best = 1; INSERT INTO "Sales".orders (person, during) VALUES (1, '[1,5)'), (2, '[1,5)');
    INSERT INTO events VALUES (1); INSERT INTO cities VALUES (1); INSERT INTO capitals VALUES (1, 's');
    CREATE TRIGGER stamp BEFORE INSERT OR UPDATE ON people FOR EACH ROW WHEN (NEW.n > 0) EXECUTE FUNCTION stamp();
    SELECT setval('unused', 40);
"""


def dump(db, *options):
    command = [servers.program("pg_dump"), "--exclude-table=restante_*", *options, db.url]
    return [line for line in subprocess.check_output(command, text=True).splitlines() if not re.match(r"\\|--|$", line)]


def test_create_gives_what_pg_dump_would(new_db):
    source, target = new_db("postgres", RICH), new_db("postgres")
    output = restante("sync", source.url, target.url, "--create", "--target-triggers", "skip")
    assert "Not created" not in output and "materialized view totals" in output
    target("REFRESH MATERIALIZED VIEW totals")
    assert dump(target, "--schema-only") == dump(source, "--schema-only")
    assert sorted(dump(target)) == sorted(dump(source))
    source.script("""DELETE FROM "Sales".orders WHERE person = 2; DELETE FROM ONLY cities; UPDATE people SET n = 4""")
    restante("sync", source.url, target.url, "--create", "--target-triggers", "skip", "--delete")
    assert sorted(dump(target)) == sorted(dump(source))
    restante("verify", source.url, target.url)


def test_all_that_is_left_out_is_named(new_db):
    views = "".join(f"CREATE VIEW view{number} AS SELECT 1;" for number in range(12))
    operator = "CREATE OPERATOR === (function = int4eq, leftarg = int, rightarg = int);"
    source = new_db("postgres", RICH + views + operator + "SELECT lo_from_bytea(0, 'x')")
    for target, options, names in [
        (new_db("postgres"), [], ["trigger stamp", "operator ===", "1 large object"]),
        (
            new_db("sqlite"),
            [],
            ["view11", "policy own", "row security of people", "function is_even", "sequence unused"],
        ),
        (
            new_db("postgres"),
            ["--schema", "public", "-t", "cities"],
            ['schema "Sales" (2 tables)', "the table capitals"],
        ),
    ]:
        output = restante("sync", source.url, target.url, "--create", *options)
        assert [name for name in names if name not in output] == [], output
        assert "1 large object" in restante("verify", source.url, target.url, *options)


def test_sequences_that_are_behind_are_found_and_repaired(new_db):
    source, target = new_db("postgres", "CREATE SEQUENCE numbers; CREATE TABLE t (id serial)"), new_db("postgres")
    restante("sync", source.url, target.url, "--create")
    source.script("SELECT nextval('t_id_seq'); ALTER SEQUENCE numbers RESTART 1000")
    assert restante("verify", source.url, target.url, "--json", code=3)["sequences"] == ["numbers", "t_id_seq"]
    restante("verify", source.url, target.url, "--repair")
    assert target("SELECT nextval('numbers'), nextval('t_id_seq')") == [(1000, 2)]


def test_values_keep_their_spelling_and_swaps_get_through(new_db, start):
    source = new_db(
        "postgres",
        """CREATE EXTENSION btree_gist;
        CREATE TABLE vat (rate numeric PRIMARY KEY); CREATE TABLE terms (span interval PRIMARY KEY);
        CREATE TABLE tickets (id int PRIMARY KEY, number int GENERATED ALWAYS AS IDENTITY);
        CREATE TABLE seats (id int PRIMARY KEY, seat int UNIQUE NULLS NOT DISTINCT, login text, during int4range,
            EXCLUDE USING gist (during WITH &&));
        CREATE UNIQUE INDEX ON seats (lower(login)) WHERE id > 0;
        INSERT INTO vat VALUES (7.50); INSERT INTO terms VALUES ('1 day'); INSERT INTO tickets VALUES (1);
        INSERT INTO seats VALUES (1, NULL, 'a', '[1,5)'), (2, 2, 'b', '[5,9)')""",
    )
    follow(start, source, target := new_db("postgres"))
    swap = (
        "UPDATE seats SET {0} = {1} WHERE id = 1; UPDATE seats SET {0} = {2} WHERE id = 2; "
        "UPDATE seats SET {0} = {3} WHERE id = 1"
    )
    for change in [
        "SELECT",
        "UPDATE vat SET rate = 7.5; UPDATE terms SET span = '24 hours'; UPDATE tickets SET number = DEFAULT",
        swap.format("seat", 9, "NULL", 2),
        swap.format("login", "'t'", "'A'", "'B'"),
        swap.format("during", "NULL", "'[1,4)'", "'[4,9)'"),
    ]:
        source.script(change)
        wait_until_equal(source, target)
    restante("verify", source.url, target.url, "--data", "sync")


@pytest.mark.parametrize("action", ["", "ON UPDATE CASCADE", "ON UPDATE RESTRICT ON DELETE CASCADE"])
def test_a_key_changes_under_many_rows_that_refer_to_a_unique_value(new_db, start, kind, action):
    source = new_db(
        kind,
        f"""CREATE TABLE country (id int PRIMARY KEY, code text NOT NULL UNIQUE); INSERT INTO country VALUES (1, 'NA');
        CREATE TABLE region (id int PRIMARY KEY, country text REFERENCES country (code) {action});
        {numbers(1500)} INSERT INTO region SELECT i, 'NA' FROM n""",
    )
    follow(start, source, target := new_db(kind))
    for change in (
        "SELECT 1",
        "UPDATE country SET id = 2",
        "BEGIN; UPDATE country SET id = 3; INSERT INTO country VALUES (2, 'NB'); COMMIT",
    ):
        source.script(change)
        wait_until_equal(source, target)


def test_a_column_that_the_target_would_compute_otherwise_is_refused(new_db, kind):
    table = "CREATE TABLE t (id int PRIMARY KEY, n int {})"
    target = new_db(kind, table.format("GENERATED ALWAYS AS (id * 2) STORED"))
    for own in ("", "GENERATED ALWAYS AS (id * 3) STORED"):
        assert "generates its column 'n'" in restante("sync", new_db(kind, table.format(own)).url, target.url, code=2)


def test_rows_that_cannot_be_copied_fail_alone_by_name(new_db, postgres):
    new_db("postgres")
    with postgres.admin() as admin:
        admin.execute(
            f"CREATE DATABASE raw{postgres.count} OWNER shop ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0"
        )
    url = f"postgresql://shop:hunter2@127.0.0.1:{postgres.port}/raw{postgres.count}"
    with closing(Db(f"{url}?client_encoding=UTF8")) as source:
        source.script(r"""CREATE TABLE t (id int PRIMARY KEY, code text, parent int);
            INSERT INTO t VALUES (1, 'é', NULL), (2, E'caf\351', NULL), (3, '007', NULL), (4, '7', NULL),
                (5, 'x', 9)""")
    target = new_db("sqlite", "CREATE TABLE t (id INTEGER PRIMARY KEY, code STRING, parent REFERENCES t)")
    output = restante("sync", url, target.url, "--data", "sync", code=3)
    assert target("SELECT id, code FROM t") == [(1, "é"), (4, 7)] and "Traceback" not in output
    assert re.search("t 2 could not be formed.*t.code", output) and re.search(
        "t 3 failed.*t.code cannot hold '007'", output
    )
    assert "t 5 failed" in output and "After the repair" in restante(
        "verify", url, target.url, "--data", "sync", "--repair", code=3
    )


def test_a_delete_that_row_security_swallows_fails(new_db):
    table = """CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);
        CREATE POLICY sees ON t FOR SELECT USING (true);
        CREATE POLICY locks ON t FOR UPDATE USING (true); ALTER TABLE t ENABLE ROW LEVEL SECURITY,
            FORCE ROW LEVEL SECURITY"""
    target, app = new_db("postgres", table), Topology("shop")
    assert "BYPASSRLS" in restante(
        "sync", new_db("sqlite", table.partition(";")[0]).url, target.url, "--delete", code=2
    )

    @app.message(key="id")
    @dataclass
    class Row:
        id: int

    receiver = app.receiver("copy", database=target.url)
    receiver.table(Row, "t")
    app.route(app.source("erp"), receiver)
    with Harness(app, raises=False) as exchange:
        exchange.publish(Deletion(Row, 1))
        assert exchange.drain().total("failed") == 1


def test_a_table_in_code_is_refused_without_its_heirs(new_db, harness):
    db = new_db("postgres", LIVE + "CREATE TABLE former () INHERITS (customers)")
    with pytest.raises(RestanteError, match="'former' inherits from 'customers'"):
        harness(from_tables(db.url, ignore=["agent"])[0])


def test_a_servers_timeouts_end_no_copy(new_db):
    source, target = (
        new_db("postgres", "CREATE TABLE t (n int); INSERT INTO t SELECT generate_series(1, 50000)"),
        new_db("postgres"),
    )
    for db in (source, target):
        for limit in ("statement_timeout", "idle_in_transaction_session_timeout", "idle_session_timeout"):
            db(f"ALTER DATABASE {db.url.rpartition('/')[2]} SET {limit} = '200ms'")
    source.script("CREATE FUNCTION slow(int) RETURNS bool LANGUAGE sql AS 'SELECT $1 > 1 OR pg_sleep(0.3) IS NOT NULL'")
    source("ALTER TABLE t ADD CHECK (slow(n))")
    assert "ERROR" not in restante("sync", source.url, target.url, "--create") and target.count("t") == 50000


def test_datetimes_with_microseconds_become_timestamps(new_db):
    rows = "('2024-05-01 10:00:00.123456', '2024-05-01 10:00:00.1234567'), ('2024-05-01 10:00:00', NULL)"
    source, target = (
        new_db("sqlite", f"CREATE TABLE t (a datetime, b datetime); INSERT INTO t VALUES {rows}"),
        new_db("postgres"),
    )
    restante("sync", source.url, target.url, "--create")
    assert target("SELECT DISTINCT pg_typeof(a)::text, pg_typeof(b)::text FROM t") == [
        ("timestamp without time zone", "text")
    ]
    restante("verify", source.url, target.url)


def test_verify_under_load_finds_just_the_rows_that_are_wrong(new_db, start, kind):
    source, target = (
        new_db(kind, f"{LIVE} {numbers(3000)} INSERT INTO customers SELECT i, 'e' || i, NULL FROM n"),
        new_db(kind),
    )
    source.script("INSERT INTO invoices VALUES (100, 0, 100), (101, 0, 101)")
    stop, pair = threading.Event(), (source.url, target.url, "--data", "sync")
    writer = threading.Thread(target=keep_changing, args=(source, random.Random(1), stop, []))
    follow(start, source, target)
    writer.start()
    try:
        restante("verify", *pair)
        target.script("UPDATE invoices SET total = 9 WHERE id = 100; DELETE FROM invoices WHERE id = 101")
        found = {
            each["table"]: each["examples"]
            for each in restante("verify", *pair, "--json", code=3)["tables"]
            if each["examples"]
        }
        assert found == {"invoices": {"different": [[100]], "missing": [[101]]}}
        assert "Repaired" in restante("verify", *pair, "--repair", "--yes")
    finally:
        stop.set()
        writer.join()
    wait_until_equal(source, target)


@pytest.fixture
def newest():
    yield from serving(servers.Pglite)


def test_postgresql_18(newest, start):
    with closing(Db(newest.url)) as db:
        db.script("""CREATE SCHEMA a; SET search_path = a;
            CREATE TABLE rooms (id int4range, valid daterange, n int, twice int GENERATED ALWAYS AS (n * 2) VIRTUAL,
                PRIMARY KEY (id, valid WITHOUT OVERLAPS));
            CREATE TABLE owners (id int PRIMARY KEY); CREATE TABLE pets (id int PRIMARY KEY,
                owner int REFERENCES owners NOT ENFORCED);
            INSERT INTO rooms VALUES ('[1,2)', '[2027-01-01,2027-03-01)', 1); INSERT INTO pets VALUES (1, 42);
            RESET search_path""")
        pair = newest.url, newest.url, "--schema", "a", "--to-schema", "b"
        run = start("sync", *pair, "--create", "--follow", "--workers", "1")
        for change in (
            "SELECT",
            "UPDATE a.rooms SET n = 5",
            "UPDATE a.rooms SET valid = '[2027-01-01,2027-02-01)'; INSERT INTO a.rooms VALUES ('[1,2)', "
            "'[2027-02-01,)', 2)",
        ):
            db.script(change)
            wait_until(
                lambda: sorted(db("SELECT t::text FROM a.rooms t")) == sorted(db("SELECT t::text FROM b.rooms t"))
            )
        wait_until(lambda: db("SELECT * FROM b.pets") == [(1, 42)])
        assert "Not created" not in run.output and db.count("pg_attribute WHERE attgenerated = 'v'") == 2
        assert db.count("pg_constraint WHERE NOT conenforced") == db.count("pg_constraint WHERE conperiod") == 2
        restante("verify", *pair)


def test_many_cycles_share_transactions_and_a_bad_one_fails_alone(new_db, kind):
    tables = "CREATE TABLE t (id int PRIMARY KEY, twin int REFERENCES t, n int {});"
    source = new_db(kind, f"{tables.format('')} {numbers(600)} INSERT INTO t SELECT i, 599 - i, i FROM n")
    target = new_db(kind, tables.format("CHECK (n <> 7)"))
    assert "2 failed" in restante("sync", source.url, target.url, code=3) and target.count("t") == 598
    assert target("SELECT sum(serial) FROM restante_receipts")[0][0] < 200


def test_two_keys_that_only_the_target_takes_for_one_lose_no_row_in_silence(new_db, start, kind):
    source = new_db("sqlite", f"CREATE TABLE t (k text {'COLLATE NOCASE' * (kind == 'postgres')} PRIMARY KEY, n int)")
    target = new_db(kind, "CREATE TABLE t (k text COLLATE NOCASE PRIMARY KEY, n int)" * (kind == "sqlite"))
    upper, lower = "Aa" if kind == "sqlite" else "Éé"
    source.script(
        "CREATE TABLE c (id INTEGER PRIMARY KEY, k text REFERENCES t ON UPDATE CASCADE); "
        f"INSERT INTO t VALUES ('{upper}', 1), ('x', 1); INSERT INTO c VALUES (1, 'x')"
    )
    follow(start, source, target)
    wait_until_equal(source, target)
    source(f"INSERT INTO t VALUES ('{lower}', 2)")
    wait_until(lambda: "in the way" in restante("why", "sync"))
    restante("verify", source.url, target.url, "--data", "sync", code=3)
    source.script("DELETE FROM t WHERE n = 2; UPDATE t SET k = 'X' WHERE k = 'x'")
    wait_until_equal(source, target)


def test_a_respelled_key_does_not_cascade_at_the_target_alone(new_db, start):
    source, target = new_db("sqlite", "CREATE TABLE t (k text COLLATE NOCASE PRIMARY KEY)"), new_db("postgres")
    source.script(
        "CREATE TABLE c (id INTEGER PRIMARY KEY, k text REFERENCES t ON UPDATE CASCADE); "
        "INSERT INTO t VALUES ('x'); INSERT INTO c VALUES (1, 'x')"
    )
    follow(start, source, target)
    wait_until(lambda: "The copy is consistent" in restante("status", "sync"))
    source("UPDATE t SET k = 'X'")
    wait_until_equal(source, target)


def test_sqlite_rows_with_a_null_key_or_behind_a_trigger_that_raises_ignore_arrive(new_db, start):
    source = new_db(
        "sqlite",
        "CREATE TABLE t (k text PRIMARY KEY); CREATE TABLE u (id INTEGER PRIMARY KEY); INSERT INTO u VALUES (0)",
    )
    follow(start, source, target := new_db("sqlite"))
    ignoring = "CREATE TRIGGER quiet AFTER INSERT ON u BEGIN SELECT RAISE(IGNORE); END; INSERT INTO u VALUES (1)"
    for change in ("SELECT 1", ignoring, "INSERT INTO u VALUES (2)", "INSERT INTO t VALUES (NULL), (NULL)"):
        source.script(change)
        wait_until_equal(source, target)


@pytest.mark.parametrize("columns", ["id INTEGER PRIMARY KEY, a int, b int", "id INTEGER, a int, b int PRIMARY KEY"])
def test_the_statements_for_a_new_key_lead_to_an_equal_copy(new_db, start, kind, columns):
    source = new_db("sqlite", "CREATE TABLE m (a int PRIMARY KEY, b int UNIQUE); INSERT INTO m VALUES (1, 1), (2, 2)")
    run = follow(start, source, target := new_db(kind))
    wait_until_equal(source, target)
    source.script(f"""BEGIN; CREATE TABLE n ({columns}); INSERT INTO n SELECT a + 5, * FROM m;
        INSERT INTO n VALUES (9, 1, 9);
        DROP TABLE m; ALTER TABLE n RENAME TO m; COMMIT""")
    wait_until(lambda: do_as_told(target) and everything(target) == everything(source), every=0.3)
    assert "Traceback" not in run.output


def test_keep_extra_keeps_just_the_others_rows_through_changes_of_key_and_columns(new_db, start):
    tables = "CREATE TABLE {} (id int {}, n int NOT NULL); INSERT INTO {} VALUES (1, 2), (2, 3), (3, 10);"
    keys = {"retyped": "PRIMARY KEY", "moved": "PRIMARY KEY", "remade": "PRIMARY KEY", "wider": "", "narrower": ""}
    source, target = (
        new_db("postgres", "".join(tables.format(name, key, name) for name, key in keys.items())),
        new_db("postgres"),
    )
    pair = source.url, target.url, "--create", "--data", "sync"
    run = start("sync", *pair, "--follow", "--keep-extra")
    wait_until_equal(source, target)
    run.stop()
    for name in keys:
        target(f"INSERT INTO {name} VALUES (50, 1)")
    for db in (source, target):
        db.script("ALTER TABLE moved DROP CONSTRAINT moved_pkey, ADD PRIMARY KEY (n); ALTER TABLE narrower DROP n")
    target("DROP TABLE remade")
    source.script("ALTER TABLE retyped ALTER id TYPE text; ALTER TABLE wider ADD c int; UPDATE wider SET c = id")
    for name in keys:
        source.script(f"ALTER TABLE {name} DISABLE TRIGGER USER; DELETE FROM {name} WHERE id = '2'")
    restante("sync", *pair)
    found = {name: sorted(target.column(f"SELECT id::int FROM {name}")) for name in keys}
    assert found == {name: [1, 3, 50] for name in keys} | {"remade": [1, 3]}
    restante("verify", source.url, target.url, "--data", "sync")


def test_a_sqlite_file_that_is_replaced_is_noticed(new_db, start):
    source, other = (
        new_db("sqlite", f"CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES ({key})") for key in (1, 2)
    )
    run = follow(start, source, target := new_db("sqlite"))
    wait_until_equal(source, target)
    run.stop()
    source.close(), other.close()
    other.path.replace(source.path)
    assert "restored from a backup" in restante("sync", source.url, target.url, "--data", "sync", code=1)
    restante("resume", "sync", "--accept")
    restante("sync", source.url, target.url, "--data", "sync")
    assert target("SELECT * FROM t") == [(2,)]


def test_a_check_that_old_rows_break_is_named_and_a_table_without_columns_refused(new_db, kind):
    source = new_db(
        "postgres",
        "CREATE TABLE t (n int); INSERT INTO t VALUES (0); ALTER TABLE t ADD CONSTRAINT up CHECK (n > 0) NOT VALID",
    )
    assert "constraint up" in restante("sync", source.url, (target := new_db(kind)).url, "--create")
    source("CREATE TABLE nothing ()")
    assert "has no columns" in restante("sync", source.url, target.url, "--create", code=2)
