"""The topologies behind the archives, and how each is finished. The old release runs this file as well as today's."""

import json
import os
import subprocess
import sys
import tarfile
from collections import defaultdict
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

import anyio
import httpx

from restante import Defer, Deletion, Delivery, MissingParent, Publisher, Reject, Retry, Topology
from restante.actors import wiring
from restante.runtime.processes.heartbeat import Heartbeat
from tests.support import web_application

ARCHIVES = Path(__file__).with_name("format_1")
IS_BROKEN = False  # the generator sets it while it writes, so that messages get stuck
SOURCE_SCHEMA = "CREATE TABLE products (id bigint PRIMARY KEY, name text)"
TARGET_SCHEMA = """
    CREATE TABLE customers (id bigint PRIMARY KEY, name text);
    CREATE TABLE orders (id bigint PRIMARY KEY, customer_id bigint REFERENCES customers ON DELETE CASCADE, total text);
    CREATE TABLE employees (id bigint PRIMARY KEY, boss bigint REFERENCES employees DEFERRABLE INITIALLY DEFERRED);
    CREATE TABLE products (id bigint PRIMARY KEY, name text);
    CREATE TABLE charges (payment bigint, cents bigint);
"""
TARGET_TABLES = ("customers", "orders", "employees", "products", "charges")


@dataclass
class Customer:
    id: int
    name: str


@dataclass
class Order:
    id: int
    customer_id: int
    total: str


@dataclass
class Employee:
    id: int
    boss: int


@dataclass
class Price:
    item: str
    day: date
    amount: Decimal


@dataclass
class Mail:
    id: int
    text: str


@dataclass
class Payment:
    id: int
    cents: int


@dataclass
class Product:
    id: int
    name: str


def _note(obj, what, ctx):
    with open("calls.jsonl", "a") as calls:
        calls.write(json.dumps([obj, what, ctx.idempotency_key, ctx.redelivered]) + "\n")


def _stumble(text):
    if IS_BROKEN and "rejected" in text:
        raise Reject("not yet")
    if IS_BROKEN and "flaky" in text:
        raise TimeoutError("not yet")
    if IS_BROKEN and "needy" in text:
        raise MissingParent(Customer, 52)


def exchange(source_url, target_url):
    app = Topology("story", data_dir=Path("data").absolute())
    app.message(key="id")(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Order)
    app.message(key="id", parents={"boss": "Employee"})(Employee)
    app.message(key=("item", "day"))(Price)
    for cls in (Mail, Payment, Product):
        app.message(key="id")(cls)
    erp, till = app.source("erp"), app.source("till", database=source_url)
    patience = {"retry": Retry(attempts=3, pauses=(3600,)), "defer": Defer(attempts=2, pauses=(60,))}
    crm = app.receiver("crm", delivery=Delivery.EFFECTIVELY_ONCE, workers=2, **patience)
    mail = app.receiver("mail", delivery=Delivery.AT_MOST_ONCE, workers=1)
    warehouse = app.receiver("warehouse", database=target_url, workers=1, **patience)
    books = app.receiver("books", database=target_url, workers=1)

    @erp.former(Customer)
    def form(key):
        _stumble({31: "flaky", 32: "rejected"}.get(key, ""))
        return Customer(key, "formed")

    erp.snapshot(Customer)(lambda: [33])
    till.former(Payment)(lambda key: Payment(key, 1))
    till.table(Product, "products")

    @erp.feed(every=3600)
    def pages(cursor):
        if cursor is None:
            yield [Customer(40, "first page")], {"day": date(2023, 1, 1)}
        elif cursor == {"day": date(2023, 1, 1)} and not IS_BROKEN:
            yield [Customer(41, "second page")], {"day": date(2023, 1, 2)}

    @crm.handler(Customer)
    def save_customer(customer, ctx):
        _stumble(customer.name)
        _note(f"Customer {customer.id}", customer.name, ctx)
        ctx.remember(f"crm-{customer.id}")
        ctx.publish(Mail(customer.id, customer.name))

    @crm.handler(Order)
    def save_order(order, ctx):
        _stumble(order.total)
        _note(f"Order {order.id}", f"{order.total} for {ctx.lookup(Customer, order.customer_id)}", ctx)

    @mail.handler(Mail)
    def send(message, ctx):
        if message.text == "bounces":
            raise ConnectionError("no such address")
        _note(f"Mail {message.id}", message.text, ctx)

    @books.handler(Payment)
    def charge(payment, ctx):
        ctx.db.execute(f"INSERT INTO charges VALUES ({payment.id}, {payment.cents})")

    crm.handler(Price)(lambda price, ctx: _note(f"Price {price.item} {price.day}", str(price.amount), ctx))
    for cls in (Customer, Order):
        crm.handler(cls, on="delete")(lambda key, ctx, cls=cls: _note(f"{cls.__name__} {key}", "deleted", ctx))
    for cls, table in ((Customer, "customers"), (Order, "orders"), (Employee, "employees")):
        warehouse.table(cls, table)
    books.table(Product, "products")
    app.route(erp, crm)
    app.route(erp, warehouse, where=lambda message: getattr(message, "name", "") != "private")
    app.route(crm, mail)
    app.route(till, books)
    return app


def post(context, token):
    """The same request every time. Returns the answer."""

    async def request():
        transport = httpx.ASGITransport(web_application(context))
        headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": "request-1"}
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as client:
            body = {"content": b'[{"id": 20, "name": "posted"}]', "headers": {"Content-Type": "application/json"}}
            return (await client.post("/sources/erp/Customer", **body)).json()

    return anyio.run(request)


def command(*arguments):
    """What the command line of this interpreter's release prints. Exit code 3 only says that something has failed."""
    program = Path(sys.executable).with_name("restante")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=150)
    assert done.returncode in (0, 3), done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def finish(source, target, token, *retry_options):
    """Mends all that is stuck, drains a real cluster, and returns what can be seen of the result."""
    Path("app.py").write_text(
        f"import sys\nsys.path.insert(0, {str(Path(__file__).parents[2])!r})\nfrom tests.formats import story\n"
        f"app = story.exchange({source.url!r}, {target.url!r})\n"
    )
    app, seen = exchange(source.url, target.url), {"before": _counts()}
    with Publisher(app, "erp") as out:
        seen["is new"] = [out.publish(Customer(1, "again"), id=id_) for id_ in ("first", 2)]
        out.publish_many([Customer(50, "late"), Customer(51, "late"), Customer(52, "late"), Deletion(Order, 100)])
    seen["posted again"] = post(wiring.prepared_context(app), token)
    command("resume", "app.py")
    command("errors", "app.py", "retry", "--all", *retry_options)
    command("run", "app.py", "--drain")
    calls = defaultdict(list)
    for obj, *call in map(json.loads, Path("calls.jsonl").read_text().splitlines()):
        calls[obj].append(call)
    return seen | {
        "after": _counts(),
        "calls": dict(calls),
        "tables": {table: sorted(map(list, target(f"SELECT * FROM {table}"))) for table in TARGET_TABLES},
        "outbox rows": source.count("restante_outbox"),
    }


def _counts():
    status = command("status", "app.py", "--json")
    for counts in status["receivers"].values():  # whether a version is skipped is a matter of timing
        counts["applied"] += counts.pop("superseded")
    ends = {**status["receivers"], **{f"source {name}": counts for name, counts in status["sources"].items()}}
    return {name: {state: count for state, count in counts.items() if count} for name, counts in ends.items()}


def nodes():
    app = Topology("nodes", data_dir=Path("data").absolute(), bus="nats://127.0.0.1:1")
    app.message(key="id")(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Order)
    branch = app.receiver("branch", delivery=Delivery.EFFECTIVELY_ONCE, workers=1, node="branch")
    for cls in (Customer, Order):
        branch.handler(cls)(lambda message, ctx, cls=cls: _note(f"{cls.__name__} {message.id}", repr(message), ctx))
        branch.handler(cls, on="delete")(lambda key, ctx, cls=cls: _note(f"{cls.__name__} {key}", "deleted", ctx))
    app.route(app.source("erp", node="hq"), branch)
    return app


class Wire:
    """A bus whose packets stay in lists, by the node that they are for."""

    largest, problem = 400, ""

    def __init__(self, packets, node):
        self._packets, self._node = packets, node

    def send(self, node, packet, *, is_kept):
        self._packets[node].append((self._node, packet))

    def take(self):
        taken, self._packets[self._node] = self._packets[self._node], []
        return taken

    def acknowledge(self):
        pass

    close = reset = acknowledge


class Node:
    """One node's stages in this thread, on a clock that stands still."""

    def __init__(self, name, packets, now):
        self.context = context = wiring.context_of(nodes().at(name))
        context.clock, context.is_driven, context.open_bus = lambda: now, True, lambda app: Wire(packets, name)
        context.folder.prepare()
        wiring.prepare(context)
        self._stages = [wiring.build_stage(context, worker, Heartbeat()) for worker in context.layout.workers]

    def run(self):
        while [turn for stage in self._stages if (turn := stage.step()).again or turn.to_wake]:
            pass


def unpack(name):
    """Into the current folder. Returns what the generator noted."""
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        for member in archive:
            os.makedirs(Path(member.name).parent, 0o700, exist_ok=True)
            Path(member.name).write_bytes(archive.extractfile(member).read())
    return json.loads(Path("notes.json").read_text())


def restored(new_db, kind, name):
    """A database of the archive that was unpacked."""
    dump = Path(f"{name}.sql").read_text()
    if kind == "sqlite":
        return new_db(kind, f"PRAGMA foreign_keys = OFF; {dump} PRAGMA foreign_keys = ON;")
    return new_db(kind, f"{dump} RESET ALL;")
