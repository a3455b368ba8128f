"""One suite for the embedded bus and for NATS, and then what only a broker can do wrong."""

import random
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from restante import Deletion, Publisher, Topology
from tests import servers
from tests.conftest import serving
from tests.servers import wait_until
from tests.support import (
    ROOT,
    TABLES,
    Customer,
    Invoice,
    Line,
    app_file,
    restante,
    shop_schema,
    status_of,
    wait_for_count,
)


@dataclass
class Payment:
    account: int
    number: int


SCHEMA = shop_schema("CASCADE") + "CREATE TABLE charges (account int, number int)"


def chain(bus, url, office_url):
    """The head office sends to a branch, and to a receiver of its own. Each charge comes back as a follow-up."""
    app = Topology("chain", data_dir=Path("data").absolute(), bus=bus)
    for cls, parents in zip(TABLES, ({}, {"customer_id": Customer}, {"invoice_id": Invoice})):
        app.message(key="id", parents=parents)(cls)
    app.message(key="account")(Payment)
    erp, branch = app.source("erp", node="hq"), app.receiver("branch", database=url, node="branch")
    office = app.receiver("office", database=office_url, node="hq")
    for cls, table in TABLES.items():
        branch.table(cls, table)
    office.table(Customer, "customers")

    def charge(payment, ctx):
        ctx.db.execute("INSERT INTO charges VALUES (?, ?)", (payment.account, payment.number))

    branch.handler(Payment)(lambda payment, ctx: (charge(payment, ctx), ctx.publish(payment)))
    office.handler(Payment)(charge)
    app.route(erp, branch, where=lambda message: getattr(message, "email", "") != "private")
    app.route(erp, office, classes=[Customer])
    app.route(branch, office, classes=[Payment])
    return app


class Chain:
    def __init__(self, bus, new_db, start, nodes=("hq", "branch"), **options):
        self.branch, self.office = new_db("sqlite", SCHEMA), new_db("sqlite", SCHEMA)
        self.file, self.app = app_file(chain, bus, self.branch.url, self.office.url)
        self.runs = {
            node: start("run", self.file, *["--node", node] * bool(bus), **options) for node in nodes[: 2 if bus else 1]
        }
        self.out, self.paid = Publisher(self.app, "erp"), 0

    def pay(self, count):
        self.out.publish_many(Payment(n % 10, n) for n in range(self.paid, self.paid + count))
        self.paid += count

    def wait_until_paid(self, seconds=90):
        wait_until(lambda: self.office.count("charges") >= self.paid, seconds)
        for db in (self.branch, self.office):
            charged = db.column("SELECT number FROM charges ORDER BY account, rowid")
            assert charged == sorted(range(self.paid), key=lambda number: number % 10)


@pytest.fixture(params=["embedded", "nats"])
def exchange(request, new_db, start):
    return Chain(request.getfixturevalue("nats").url if request.param == "nats" else None, new_db, start)


def test_parents_come_first_and_go_last(exchange):
    messages = [
        *map(Customer, range(500)),
        *(Invoice(n, n % 500) for n in range(2000)),
        *(Line(n, n) for n in range(2000)),
    ]
    random.Random(1).shuffle(messages)
    for at in range(0, len(messages), 100):
        exchange.out.publish_many(messages[at : at + 100])
    exchange.out.publish_many([*(Invoice(n, 1) for n in range(0, 2000, 500)), Deletion(Customer, 0)])
    wait_until(lambda: [exchange.branch.count(table) for table in TABLES.values()] == [499, 2000, 2000])


def test_a_filter_and_a_large_message_with_exact_values(exchange):
    large = "".join(map(chr, range(1, 256))) * 20_000
    exchange.out.publish_many([Customer(1, "private"), Customer(2**53 + 1, large)])
    wait_until(lambda: exchange.office.count("customers") == 2 and exchange.branch.count("customers"))
    assert exchange.branch("SELECT * FROM customers") == [(2**53 + 1, large)]


def test_kills_leave_each_payment_once_and_in_order(exchange):
    luck = random.Random(2)
    for attempt in range(6):
        exchange.pay(2000)
        run = luck.choice(list(exchange.runs.values()))
        run.restart() if attempt % 2 else run.kill_one(luck)
    exchange.wait_until_paid()


def test_children_are_confirmed_while_they_wait(exchange):
    for key in range(1000):
        exchange.out.publish(Invoice(key, 1))
    wait_for_count(exchange.app.at("branch" if exchange.app.bus else None), 1000, "waiting")
    wait_until(lambda: not status_of(exchange.app.at("hq" if exchange.app.bus else None)).is_upstream_moving)
    exchange.out.publish(Customer(1))
    wait_until(lambda: exchange.branch.count("invoices") == 1000)


def test_messages_for_a_node_that_is_not_there_wait_and_say_so(nats, new_db, start):
    exchange = Chain(nats.url, new_db, start, nodes=["hq"])
    exchange.pay(10)
    exchange.runs["hq"].wait_for("Node 'branch' is not heard")
    peer = restante("status", exchange.file, "--node", "hq", "--json")["nodes"]["branch"]
    assert (peer["outgoing"], peer["heard_at"]) == (10, None) and peer["lag_seconds"] > 1
    assert "Applied 10 messages" in restante("run", exchange.file, "--node", "branch", "--drain")
    exchange.wait_until_paid()
    assert " ago" in restante("status", exchange.file, "--node", "hq")
    assert "name one with --node" in restante("status", exchange.file, code=2)


@pytest.mark.parametrize("loss", ["rolled back", "wiped"])
def test_a_broker_that_loses_data_loses_nothing_of_ours(nats, new_db, start, loss):
    exchange = Chain(nats.url, new_db, start)
    exchange.pay(60)
    exchange.wait_until_paid()
    exchange.runs["branch"].kill()
    with nats.down():
        shutil.copytree(nats.folder / "data", "backup")
    stored = sum(path.stat().st_size for path in nats.folder.rglob("*.blk"))
    exchange.pay(40)
    wait_until(lambda: sum(path.stat().st_size for path in nats.folder.rglob("*.blk")) > stored)
    with nats.down():
        shutil.rmtree(nats.folder / "data")
        if loss == "rolled back":
            shutil.copytree("backup", nats.folder / "data")
    exchange.pay(20)
    exchange.runs["branch"].start()
    exchange.wait_until_paid()


def test_a_node_whose_folder_was_lost_halts_instead_of_going_on_with_a_gap(nats, new_db, start):
    exchange = Chain(nats.url, new_db, start)
    exchange.pay(10)
    exchange.wait_until_paid()
    wait_until(lambda: not status_of(exchange.app.at("hq")).is_upstream_moving)
    exchange.runs["branch"].kill()
    shutil.rmtree("data/branch")
    exchange.runs["branch"].start()
    exchange.pay(10)
    exchange.runs["branch"].wait_for("is halted")
    restante("resume", exchange.file, "--node", "branch", "--accept")
    exchange.wait_until_paid()


def test_a_trace_crosses_nodes(collector, nats, new_db, start):
    exchange = Chain(nats.url, new_db, start)
    exchange.out.publish(Invoice(1, None))
    wait_until(lambda: exchange.branch.count("invoices"))
    assert [run.stop() for run in exchange.runs.values()] == [0, 0]
    spans = [span for _, span in collector.spans()]
    assert {span.name.split()[0] for span in spans} == {"create", "send", "route", "receive", "process", "write"}
    assert len({span.trace_id for span in spans}) == 1
    assert {span.parent_span_id for span in spans} - {span.span_id for span in spans} == {b""}


@pytest.fixture
def guarded_nats():
    """With TLS, and with the permissions that the manual shows."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem", "-out", "cert.pem"]
    subject = ["-subj", "/CN=bus", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *subject], check=True, capture_output=True)
    user = (ROOT / "docs/nodes.md").read_text().partition("```conf\n")[2].partition("```")[0]
    users = "\n".join(
        user.replace("NODE", node).replace("TOPOLOGY", "chain").replace("PASSWORD", f"hunter2{node}")
        for node in ("hq", "branch")
    )
    tls = f'tls {{ cert_file: "{Path.cwd()}/cert.pem", key_file: "{Path.cwd()}/key.pem" }}'
    Path("nats.conf").write_text(f"{tls}\nauthorization {{ users = [\n{users}] }}")
    yield from serving(servers.Nats, "-c", Path("nats.conf").absolute())


def test_credentials_and_tls_come_from_the_environment(guarded_nats, new_db, start):
    def as_node(*arguments, password="hunter2{}"):
        node = arguments[-1]
        return start(*arguments, env={"NATS_USER": node, "NATS_PASSWORD": password.format(node), "NATS_CA": "cert.pem"})

    exchange = Chain(guarded_nats.url, new_db, as_node)
    exchange.pay(10)
    exchange.wait_until_paid()
    exchange.runs["hq"].kill()
    refused = as_node("run", exchange.file, "--node", "hq", password="hunter3")
    refused.wait_for("Authorization Violation")
    assert "hunter" not in refused.output and "Violation" not in exchange.runs["branch"].output
