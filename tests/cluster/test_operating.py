"""The command line, with the cluster running and stopped."""

import json
from pathlib import Path

import pytest

from restante import Publisher, Reject
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.review import Review
from restante.runtime.operations.root_causes import root_causes
from tests.servers import wait_until
from tests.support import (
    Customer,
    Invoice,
    Line,
    app_file,
    into_list,
    restante,
    shop,
    shop_schema,
    status_of,
    table_shop,
    wait_for_count,
)

MARKUP = "<img src=x onerror=alert(1)>\x1b[31m[bold]"


def picky():
    def check(message):
        if getattr(message, "email", None) and not Path("mended").exists():
            raise Reject(f"no such region: {message.email}")

    into_list(app := shop(), before=check)
    return app


def one_failed_customer():
    file, app = app_file(picky)
    with Publisher(app, "erp") as out:
        out.publish_many([Customer(1, MARKUP), Invoice(-1, 42)])
        out.publish_many([*(Invoice(n, 1) for n in range(100)), *(Line(n, n // 10) for n in range(1000))])
    return file, app


@pytest.mark.parametrize("is_running", [True, False])
def test_one_retry_releases_all_that_a_failed_customer_holds(start, is_running):
    file, app = one_failed_customer()
    assert "1,101 waiting, 1 failed" in restante("run", file, "--drain", code=3)
    if is_running:
        start("run", file)
    causes = restante("why", file)
    assert causes.index("It holds 1,100 messages") < causes.index("Customer 42 has never arrived and holds 1 message.")
    assert "\x1b" not in causes and "[bold]" in causes
    chain = restante("why", file, "Line", 15).splitlines()
    assert [line.split(" has ")[0].strip() for line in chain[:3]] == [
        "warehouse: Line 15 waits for Invoice 1.",
        "Invoice 1 waits for Customer 1.",
        "Customer 1",
    ]
    assert all(part in restante("errors", file, "show", "Customer", 1) for part in ("Traceback", '"id": 1', "History"))
    restante("status", file, "--check", code=3)

    Path("mended").touch()
    assert "Retrying 1 message" in restante(*chain[-1].split("restante ")[1].split())
    if not is_running:
        restante("run", file, "--drain", code=3)
    wait_for_count(app, 1101)
    assert restante("status", file, "--json")["receivers"]["warehouse"]["waiting"] == 1
    restante("status", file, "--check", code=0 if is_running else 1)
    restante("status", file, "--max-age", 0, code=3)
    (action,) = restante("errors", file, "log", "--json")["actions"]
    assert (action["did"], action["objects"]) == ("retry", ["Customer 1"])


def test_failed_messages_are_edited_and_discarded_singly_and_in_bulk():
    file, app = app_file(picky)
    with Publisher(app, "erp") as out:
        out.publish_many(Customer(n, "north" if n < 3 else "south") for n in range(6))
    restante("run", file, "--drain", code=3)
    assert "Say what to discard" in restante("errors", file, "discard", code=2)
    assert restante("errors", file, "discard", "--error", "SOUTH", "--json") == {"discard": 3}
    assert "cannot change the key" in restante("errors", file, "edit", "Customer", 0, "--set", "id=9", code=2)
    restante("errors", file, "edit", "Customer", 0, "--set", "email=null")
    restante("errors", file, "edit", "Customer", 1, "--file", "-", input='{"id": 1}')
    restante("run", file, "--drain", code=3)
    assert [each["key"] for each in restante("errors", file, "list", "--json")["errors"]] == ["2"]
    counts = restante("status", file, "--json")["receivers"]["warehouse"]
    assert (counts["applied"], counts["discarded"], counts["failed"]) == (2, 3, 1)


def test_a_retry_in_bulk_keeps_to_its_rate(harness):
    exchange = harness(picky())
    exchange.publisher().publish_many(Customer(n, "north") for n in range(300))
    exchange.drain()
    Path("mended").touch()
    Review(exchange._context).retry(Selection(["warehouse"], "Customer"), rate=10)
    exchange.advance(10)
    assert exchange.counts()["applied"] == pytest.approx(100, abs=2)
    exchange.advance(21)
    assert exchange.counts() == {"applied": 300}


def test_a_paused_class_is_stored_and_outlasts_a_restart(start):
    file, app = app_file(picky)
    run = start("run", file)
    restante("pause", file, "--class", "Invoice")
    run.restart()
    with Publisher(app, "erp") as out:
        out.publish_many([Invoice(1, None), Customer(1)])
    wait_for_count(app, 1)
    assert "is queued, but paused" in restante("why", file, "Invoice", 1)
    restante("resume", file)
    wait_for_count(app, 2)


def test_status_can_be_watched(start):
    file, _ = one_failed_customer()
    watch = start("status", file, "--watch", until=["per second"])
    wait_until(lambda: watch.output.count("shop is not running") > 1)


def test_check_and_graph():
    file, _ = app_file(picky)
    assert restante("check", file) == "shop is valid: 3 message classes, 1 source, 1 receiver, 1 route.\n"
    assert 's0 -->|"Customer, Invoice, Line"| r0' in restante("graph", file)
    assert restante("graph", file, "--json")["classes"]["Line"]["parents"] == ["Invoice"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (
            "from restante import Topology\napp = Topology('x')\napp.source(3)",
            "app.py, line 3: The name of a source is 3",
        ),
        ("import restante\n1 / 0", "app.py, line 2: ZeroDivisionError"),
        ("def (", "app.py, line 1: SyntaxError"),
        ("", "holds 0 topologies"),
        ("from restante import Topology\na, b = Topology('a'), Topology('b')", "as in app.py:a"),
    ],
)
def test_a_wrong_file_gets_one_line(text, says):
    Path("app.py").write_text(text)
    assert says in restante("run", "app.py", code=2)


ROWS = [{"id": 2**53 + 1, "email": "Å\u2028"}, {"id": 2}]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize(
    "data",
    [LINES.encode(), json.dumps(ROWS, indent=2).encode(), f"\ufeff{LINES}\n\n".replace("\n", "\r\n").encode()],
    ids=["lines", "array", "from Windows"],
)
def test_publish_reads_a_file_as_people_save_it(new_db, data):
    file, _ = app_file(table_shop, (db := new_db("sqlite", shop_schema())).url)
    Path("rows.json").write_bytes(data)
    assert restante("publish", file, "erp", "Customer", "rows.json") == "Published 2 Customer messages.\n"
    restante("run", file, "--drain")
    assert db("SELECT * FROM customers ORDER BY id") == [(2, None), (2**53 + 1, "Å\u2028")]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        (b'{"id": "x"}', "Customer.id is 'x'"),
        (b'{"id": 1, "emial": ""}', "Did you mean 'email'"),
        (b'{"email": ""}', "'id' of Customer is missing"),
        (b'{"id": 1, "id": 2}', "given twice"),
        (b'{"id": 1,}', "not JSON"),
        (b'{"id": 1, "email": "\xc5"}', "not UTF-8"),
    ],
)
def test_publish_names_the_bad_line_and_publishes_nothing(line, says):
    file, app = app_file(picky)
    Path("rows.json").write_bytes(b'{"id": 1}\n' * 5000 + line)
    output = restante("publish", file, "erp", "Customer", "rows.json", code=2)
    assert "line 5001" in output and says in output and not status_of(app).unsettled


def test_an_option_that_a_command_would_ignore_is_refused():
    file, _ = one_failed_customer()
    restante("run", file, "--drain", code=3)
    assert "`errors discard` takes no --limit" in restante("errors", file, "discard", "--all", "--limit", 1, code=2)
    assert "takes no --data" in restante("uninstall", file, "--data", "elsewhere", code=2)
    assert restante("status", file, "--json")["receivers"]["warehouse"]["failed"] == 1


@pytest.mark.parametrize(
    ("orphans", "exact", "is_sampled"), [(5500, False, False), (7000, False, True), (7000, True, False)]
)
def test_root_causes_say_whether_they_are_from_a_sample(harness, orphans, exact, is_sampled):
    into_list(app := shop())
    exchange = harness(app)
    exchange.publisher().publish_many(Invoice(n, n) for n in range(orphans))
    exchange.drain()
    causes = root_causes(exchange._context, ["warehouse"], exact=exact)
    assert causes.is_sampled == is_sampled == (causes.total < orphans)


def test_why_asks_a_syncs_target_for_a_row_whatever_the_type_of_its_key(start, new_db, kind):
    tables = "CREATE TABLE numbered (id int PRIMARY KEY); CREATE TABLE named (id text PRIMARY KEY);"
    source = new_db("sqlite", tables + "INSERT INTO numbered VALUES (1234); INSERT INTO named VALUES ('1234')")
    target = new_db(kind, tables)
    start("sync", source.url, target.url, "--follow", "--data", "sync")
    wait_until(lambda: target.count("numbered") and target.count("named"))

    def state(table, key, **env):
        (finding,) = restante("why", "sync", table, key, "--json", env=env)["findings"]
        return finding["state"], "could not be asked" in finding["text"]

    for table in ("numbered", "named"):
        found = [state(table, key, PGPASSWORD="hunter2") for key in (1234, 5678, "abcd")]
        assert found == [("applied", False), ("absent", False), ("absent", False)]
    assert state("named", 1234) == (("applied", False) if kind == "sqlite" else ("unknown", True))
