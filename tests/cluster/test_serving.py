"""What `--http` serves beside the console's page: who may ask, health checks and metrics. And `run --reload`."""

import os
import pty
import re
import subprocess
from pathlib import Path
from urllib.parse import unquote

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from restante import Publisher, StoreFull
from tests.browser import HEADERS, TOKEN, WITH_TOKEN
from tests.cluster.test_operating import one_failed_customer, picky
from tests.servers import free_port, wait_until
from tests.support import (
    RESTANTE,
    ROOT,
    Customer,
    app_file,
    into_tables,
    is_gone,
    restante,
    shop,
    shop_schema,
    status_of,
    url_of,
    wait_for_count,
)


@pytest.fixture
def client_of(stack):
    return lambda run, **options: stack.enter_context(httpx.Client(base_url=url_of(run), trust_env=False, **options))


def test_nothing_is_told_or_done_without_the_token_and_no_log_gets_it(start, client_of):
    file, app = one_failed_customer()
    client = client_of(run := start("run", file, "--http", 0))
    wait_for_count(app, 1, "failed")
    token = restante("token", file).strip()
    assert url_of(run).startswith("http://127.0.0.1:") and token not in run.output
    sources = {"Authorization": f"Bearer {restante('token', file, 'erp').strip()}"}
    for headers in ({}, {"Authorization": "Bearer"}, {"Cookie": f"token={token}"}, sources):
        for path in ("/api/failures", "/metrics"):
            assert client.get(path, headers=headers, params={"token": token}).status_code == 401
        assert client.post("/api/propose", headers=headers, json={}).status_code == 401
    preflight = client.options(
        "/api/decide", headers={"Origin": "http://example.com", "Access-Control-Request-Method": "POST"}
    )
    assert not any(name.startswith("access-control") for name in preflight.headers)
    assert "frame-ancestors 'none'" in client.get("/").headers["Content-Security-Policy"]
    assert (client.get("/health").status_code, client.get("/ready").status_code) == (200, 200)
    assert client.get("/api/failures", headers={"Authorization": f"Bearer {token}"}).status_code == 200
    restante("token", file, "--renew")
    assert client.get("/api/failures", headers={"Authorization": f"Bearer {token}"}).status_code == 401
    assert status_of(app).total("failed") == 1
    assert "cannot be used" in restante("run", file, "--http", url_of(run).rpartition(":")[2], code=2)


def test_a_person_at_a_terminal_gets_a_link_with_the_token():
    screen, terminal = pty.openpty()
    environment = os.environ | {"RESTANTE_CONSOLE_TOKEN": f"{TOKEN}\n"}  # as a secret's file often ends
    subprocess.run([RESTANTE, "run", app_file(picky)[0], "--http", "0", "--drain"], stdout=terminal, env=environment)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert unquote(re.search(r"/#token=([\w%.~-]+)\r\n", shown.read(4096).decode())[1]) == TOKEN


def small_shop(url):
    return into_tables(shop(max_bytes=2**20), url)


def test_it_is_ready_while_a_target_is_away_and_not_when_it_is_full(start, client_of, new_db):
    file, app = app_file(small_shop, (db := new_db("sqlite", shop_schema())).url)
    client, out = client_of(start("run", file, "--http", 0)), Publisher(app, "erp")
    db.close()
    os.rename(db.path, "aside.db")
    out.publish(Customer(0))
    wait_until(lambda: status_of(app).problems)
    assert client.get("/ready").status_code == 200

    keys = iter(range(1, 10**6))

    def is_refused_for_room():
        try:
            out.publish(Customer(key := next(keys), f"{key}{os.urandom(15_000).hex()}"))
        except StoreFull:
            return client.get("/ready").json() == {"ready": False, "reason": "The store or its disk is full."}

    wait_until(is_refused_for_room)
    os.rename("aside.db", db.path)
    wait_until(lambda: client.get("/ready").status_code == 200)


def test_prometheus_scrapes_one_process_and_each_alert_names_a_metric(start, client_of):
    file, app = one_failed_customer()
    run = start("run", file, "--http", 0, env=WITH_TOKEN | {"OTEL_METRICS_EXPORTER": "prometheus"})
    wait_for_count(app, 1101, "waiting")
    restante("pause", file, "--class", "Line")
    families = list(text_string_to_metric_families(client_of(run, headers=HEADERS).get("/metrics").text))
    values = {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}
    assert values["restante_unsettled", "Customer", "failed", "warehouse"] == 1
    assert values["restante_unsettled", "Line", "waiting", "warehouse"] == 1000
    assert values["restante_settled_total", "Line", "applied", "warehouse"] == 0
    assert [values["restante_receiver_stopped", reason, "warehouse"] for reason in ("paused", "halted")] == [1, 0]
    assert values["restante_oldest_age_seconds", "Customer", "warehouse"] > 0 == values["restante_problems",]
    assert not any(value for key, value in values.items() if key[0] == "restante_restarts_total")
    named = set(re.findall(r"\brestante_[a-z_]+", (ROOT / "docs/telemetry.md").read_text()))
    assert len(named) > 5 and named <= {family.name + "_total" * (family.type == "counter") for family in families}


APP = """
from dataclasses import dataclass
from restante import Delivery, Topology
import words

app = Topology("shop")
Note = app.message(key="id")(dataclass(type("Note", (), {"__annotations__": {"id": int}})))
printer = app.receiver("printer", delivery=Delivery.AT_LEAST_ONCE)
printer.handler(Note)(lambda note, ctx: print(words.WORD, note.id, flush=True))
app.route(app.source("erp"), printer)
"""


def test_reload_follows_an_imported_file_and_outlasts_a_mistake(start):
    Path("app.py").write_text(APP)
    (words := Path("words.py")).write_text("WORD = 'old'")
    run = start("run", "app.py", "--reload", "--http", free_port(), env={"PYTHONDONTWRITEBYTECODE": ""})
    stamp = words.stat().st_mtime_ns
    words.write_text("WORD = 'new'")
    os.utime(words, ns=(stamp, stamp))  # as an edit within the same second has it
    wait_until(lambda: run.output.count("is running") >= 2)
    restante("publish", "app.py", "erp", "Note", "-", input='{"id": 1}')
    run.wait_for("new 1")
    words.write_text("WORD = ")
    run.wait_for("Waiting for a change")
    assert "words.py, line 1" in run.output
    words.write_text("WORD = 'mended'")
    restante("publish", "app.py", "erp", "Note", "-", input='{"id": 2}')
    run.wait_for("mended 2")
    others = run.descendants()
    assert run.stop() == 0 and wait_until(lambda: all(map(is_gone, others)))
    assert "takes no --drain" in restante("run", "app.py", "--reload", "--drain", code=2)
