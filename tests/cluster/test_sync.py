"""`sync` and `verify`, on real databases and on schemas as they come."""

import datetime
import re
import shutil
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest

from tests.servers import wait_until
from tests.support import ROOT, Db, restante, shop_schema

SAMPLES = ROOT.parent / "shared" / "data"


def sample(name):
    if not (path := SAMPLES / f"{name}.sqlite").exists():
        pytest.skip(f"the sample database {name} is not beside the checkout")
    return Db(f"sqlite:///{shutil.copyfile(path, Path.cwd() / path.name)}")


def contents(db, spell=lambda value: (type(value), value)):
    """Every row of every table, read without any of the product's code."""
    names = db.column(
        "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
        if db.is_sqlite
        else "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    )
    query = "SELECT * FROM {}" if db.is_sqlite or spell is plainly else "SELECT t::text FROM {} AS t"
    quoted = {name: '"' + name.replace('"', '""') + '"' for name in names if not name.startswith("restante_")}
    return {name: Counter(tuple(map(spell, row)) for row in db(query.format(sql))) for name, sql in quoted.items()}


def plainly(value):
    if isinstance(value, str) and re.fullmatch(r"[\d-]{10} [\d:]{8}\.\d+", value):
        value = datetime.datetime.fromisoformat(value)
    if isinstance(value, datetime.date):
        return str(value)
    return Decimal(str(value + 0)) if isinstance(value, int | float) else value


def foreign_keys(db):
    if db.is_sqlite:
        assert db("PRAGMA foreign_key_check") == []
        return db.count("(SELECT DISTINCT name, id FROM sqlite_master, pragma_foreign_key_list(name))")
    return db.count("pg_constraint WHERE contype = 'f' AND convalidated AND NOT condeferrable")


@pytest.mark.parametrize("name", ["chinook", "northwind", "sakila", "hr"])
def test_a_sample_goes_from_sqlite_to_sqlite(name):
    source = sample(name)
    before = source.path.read_bytes()
    assert "with foreign keys enforced" in restante("sync", source.url, "sqlite:///copy.db", "--create")
    copy = Db("sqlite:///copy.db")
    assert contents(copy) == contents(source) and foreign_keys(copy) == foreign_keys(source) > 0
    schema = "SELECT sql FROM sqlite_master WHERE type IN ('table', 'index') ORDER BY name"
    assert copy(schema) == source(schema) and source.path.read_bytes() == before
    assert "are equal" in restante("verify", source.url, copy.url) and not Path(".restante").exists()


@pytest.mark.parametrize("name", ["chinook", "northwind", "sakila", "hr"])
def test_a_sample_goes_through_two_postgresql_databases(new_db, name):
    source, first, second = sample(name), new_db("postgres"), new_db("postgres")
    for one, other in ((source, first), (first, second)):
        restante("sync", one.url, other.url, "--create")
        assert restante("verify", one.url, other.url, "--json")["equal"]
    assert contents(second, plainly) == contents(source, plainly) and contents(second) == contents(first)
    assert foreign_keys(second) == foreign_keys(source)


AWKWARD = """
    CREATE TABLE "odd ""name""; %s ?" ("sel ect" int PRIMARY KEY, "100%" text, "$1" text);
    INSERT INTO "odd ""name""; %s ?" VALUES (1, 'x''); DROP TABLE x; --', 'é😀');
    CREATE TABLE areas (country text, code int, slug text NOT NULL UNIQUE, PRIMARY KEY (country, code));
    INSERT INTO areas VALUES ('se', 1, 'north'), ('se', 2, 'south');
    CREATE TABLE shops (id int PRIMARY KEY, country text, code int, slug text REFERENCES areas (slug),
        size int, twice int GENERATED ALWAYS AS (size * 2) STORED, boss int,
        FOREIGN KEY (country, code) REFERENCES areas);
    INSERT INTO shops (id, country, code, slug, size) VALUES (1, 'se', 1, 'south', 4), (2, 'xx', NULL, NULL, 5);
    CREATE TABLE visits (shop int REFERENCES shops, note text);
    INSERT INTO visits VALUES (1, 'a'), (1, 'a'), (1, 'A'), (NULL, NULL), (2, NULL);
    CREATE TABLE nothing_yet (id int PRIMARY KEY);
"""
PAIRS = [(one, other) for one in ("sqlite", "postgres") for other in ("sqlite", "postgres")]


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_awkward_schemas_are_copied_and_repaired(new_db, kinds):
    source, target = new_db(kinds[0], AWKWARD), new_db(kinds[1])
    for _ in range(2):
        restante("sync", source.url, target.url, "--create")
        assert contents(target, plainly) == contents(source, plainly)
    target.script("""
        DELETE FROM visits WHERE note = 'A'; INSERT INTO visits VALUES (1, 'a'), (2, 'theirs');
        INSERT INTO areas VALUES ('no', 1, 'west'); INSERT INTO shops (id, slug) VALUES (3, 'west');
        UPDATE shops SET boss = 9 WHERE id = 1; DELETE FROM "odd ""name""; %s ?";
    """)
    found = restante("verify", source.url, target.url, "--json", code=3)["tables"]
    counts = {each["table"]: (each["missing"], each["different"], each["extra"]) for each in found}
    assert [counts[name] for name in ("areas", "shops", "visits")] == [(0, 0, 1), (0, 1, 1), (1, 2, 1)]
    assert "will delete from the target: 1 row of areas" in restante(
        "verify", source.url, target.url, "--repair", code=2
    )
    assert target.count("areas") == 3
    restante("verify", source.url, target.url, "--repair", "--yes")
    assert contents(target, plainly) == contents(source, plainly)


OF_POSTGRES = """
    CREATE SCHEMA "Sales"; SET search_path = "Sales", public;
    CREATE EXTENSION citext SCHEMA public;
    CREATE TYPE mood AS ENUM ('good', 'it''s bad');
    CREATE DOMAIN code AS varchar(3) CHECK (VALUE <> '');
    CREATE TYPE pair AS (a int, b text);
    CREATE TABLE people (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, login citext UNIQUE, number serial,
        mood mood DEFAULT 'good', moods mood[], code code, pair pair, friend int REFERENCES people DEFERRABLE);
    INSERT INTO people (login, moods, code, pair)
    VALUES ('Ann', '{good,"it''s bad"}', 'abc', (1, 'x y')), ('bo', NULL, NULL, NULL);
    UPDATE people SET friend = 3 - id;
    SELECT nextval('people_number_seq');
    CREATE TABLE events (id int, day date, login citext, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
    CREATE TABLE events_old PARTITION OF events FOR VALUES FROM (MINVALUE) TO ('2027-01-01');
    CREATE TABLE events_new PARTITION OF events DEFAULT;
    ALTER TABLE events_new ADD FOREIGN KEY (login) REFERENCES people (login);
    CREATE INDEX by_login ON events (lower(login::text)) WHERE id > 0;
    INSERT INTO events VALUES (1, '2026-05-05', 'nobody'), (2, '2027-05-05', 'ANN');
"""


def test_postgresql_keeps_its_types_partitions_and_sequences(new_db):
    source, target = new_db("postgres", OF_POSTGRES), new_db("postgres")
    for _ in range(2):
        output = restante("sync", source.url, target.url, "--create", "--schema", "Sales", "--to-schema", "copy")
        assert "Not created" not in output
    target("SET search_path = copy, public")
    assert contents(target) == contents(source) and target.count("pg_indexes WHERE indexname = 'by_login'") == 1
    assert target("INSERT INTO people DEFAULT VALUES RETURNING id, number, mood") == [(3, 4, "good")]
    restante("verify", source.url, target.url, "--schema", "Sales", "--to-schema", "copy", code=3)


def test_keys_that_ignore_case_find_their_parents(new_db, kind):
    source = new_db(
        "sqlite",
        """
        CREATE TABLE tags (name TEXT COLLATE NOCASE PRIMARY KEY); INSERT INTO tags VALUES ('Red'), ('Émile');
        CREATE TABLE posts (id INTEGER PRIMARY KEY AUTOINCREMENT, tag TEXT REFERENCES TAGS, number REFERENCES posts);
        INSERT INTO posts VALUES (1, 'RED', 2), (2, 'red', NULL), (9, NULL, NULL); DELETE FROM posts WHERE id = 9;
    """,
    )
    target = new_db(kind)
    restante("sync", source.url, target.url, "--create")
    assert contents(target, plainly) == contents(source, plainly)
    restante("verify", source.url, target.url)
    assert target("INSERT INTO posts (tag) VALUES ('rEd') RETURNING id") == [(10,)]


def test_tables_can_be_chosen(new_db):
    source, target = new_db("sqlite", AWKWARD), new_db("sqlite")
    assert "refers to 'areas'" in restante("sync", source.url, target.url, "--create", "-t", "shops", code=2)
    restante("sync", source.url, target.url, "--create", "-t", "shops", "-t", "AREAS")
    assert contents(target).keys() == {"areas", "shops"}


def test_an_orphan_at_the_source_fails_and_is_explained(new_db):
    source = new_db(
        "sqlite", shop_schema() + "PRAGMA foreign_keys = OFF; INSERT INTO invoices VALUES (1, 42, 0), (2, NULL, 0)"
    )
    assert "1 failed" in restante("sync", source.url, "sqlite:///copy.db", "--create", "--data", "sync", code=3)
    assert "customers 42 does not exist at its source" in restante("why", "sync")
    assert restante("status", "sync", "--json")["receivers"]["target"]["applied"] == 1


def test_bad_input_gets_one_message_and_changes_nothing(new_db):
    source, server = new_db("sqlite", shop_schema()), new_db("postgres", shop_schema().replace(", total int", ""))
    Path("text.db").write_text("not a database, whatever its name")
    for arguments, expected in [
        (["sqlite:///absent.db", "sqlite:///new.db", "--create"], "absent.db: No such file"),
        (["sqlite:///text.db", "sqlite:///new.db", "--create"], "not a database"),
        ([source.url, "sqlite:///new.db"], "add --create"),
        ([source.url, "sqlite:///new.db", "--create", "-t", "invoice"], "Did you mean 'invoices'?"),
        ([source.url, f"sqlite:///{source.path.name}"], "the same database"),
        ([server.url, server.url.replace("postgresql:", "postgres:")], "the same database"),
        ([source.url, server.url, "--create"], "lacks the source's column 'total'"),
        ([source.url, new_db("postgres").url], "has no table 'customers'"),
        ([server.url.replace("hunter2", "hunter3"), "sqlite:///new.db", "--create"], "password authentication failed"),
        ([server.url + "x", "sqlite:///new.db", "--create"], "does not exist"),
        ([server.url.replace("hunter2", "hunter%zz"), "sqlite:///new.db"], "write it as %25"),
        ([source.url, "sqlite:///new.db", "--create", "--delete", "--keep-extra"], "takes no --keep-extra"),
        (["mysql://shop:hunter2@db/shop", "sqlite:///new.db"], "has the scheme 'mysql'"),
    ]:
        output = restante("sync", *arguments, code=2)
        assert expected in output and output.count("\n") == 1 and "hunter" not in output
    assert not Path("new.db").exists() and not Path("absent.db").exists() and not Path(".restante").exists()
    assert server.count("pg_tables WHERE schemaname = 'public'") == 3


def test_a_data_folder_keeps_the_users_own_files(new_db):
    source = new_db("sqlite", shop_schema())
    (own := Path("run/mine.sh")).parent.mkdir(0o755)
    own.touch()
    command = "sync", source.url, "sqlite:///copy.db", "--create", "--data", "."
    assert "run holds files that are not Restante's" in restante(*command, code=2)
    assert own.parent.stat().st_mode & 0o055
    own.parent.chmod(0o700)
    restante(*command)
    assert list(own.parent.iterdir()) == [own] and not Path("store").exists()


def test_a_users_table_may_have_a_name_like_restantes_own(new_db, kind):
    source = new_db(kind, "CREATE TABLE restante_menu (dish int); INSERT INTO restante_menu VALUES (1), (1)")
    assert "Copied 2 rows" in restante("sync", source.url, (target := new_db(kind)).url, "--create")
    assert target.count("restante_menu") == 2


def test_an_empty_column_of_a_type_that_sqlite_does_not_know_takes_text(new_db):
    source = new_db("sqlite", "CREATE TABLE t (id INTEGER PRIMARY KEY, a JSON, b UUID, c DECIMAL(9, 2), d MONEY)")
    source("INSERT INTO t (d) VALUES (1.5)")
    restante("sync", source.url, (target := new_db("postgres")).url, "--create")
    types = target("SELECT pg_typeof(a)::text, pg_typeof(b)::text, pg_typeof(c)::text, pg_typeof(d)::text FROM t")
    assert types == [("text", "text", "numeric", "numeric")]


def test_a_plain_sync_does_not_change_which_tables_are_followed(new_db, start):
    source = new_db("sqlite", shop_schema() + "INSERT INTO invoices VALUES (1, NULL, 0)")
    pair = source.url, (target := new_db("sqlite", shop_schema())).url
    following = start("sync", *pair, "--follow")
    wait_until(lambda: target.count("invoices"))
    following.stop()
    source("DELETE FROM invoices")
    assert "another choice of tables" in restante("sync", *pair, "--table", "customers", code=2)
    restante("sync", *pair)
    assert not target.count("invoices")
