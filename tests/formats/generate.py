"""Writes the archives in format_1/ with release 0.1.0 (commit e4bb166), whose internals it uses.

    /path/to/that/release/.venv/bin/python -m tests.formats.generate

Run it in a checkout of the commit that last changed the archives, where the helpers that it imports fit that release.
Each archive holds what the release stored, and in notes.json what the release itself made of it in the end.
"""

import io
import json
import subprocess
import tarfile
import tempfile
from collections import Counter
from contextlib import chdir, contextmanager, suppress
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path
from unittest import mock

from restante import Deletion, Publisher
from restante.actors.driven import DrivenExchange
from restante.runtime.operations import control, resend
from restante.runtime.operations.reading import view
from restante.runtime.operations.review import Review, Selection
from restante.runtime.planning import Layout
from restante.runtime.rules import lifecycle
from restante.runtime.source import Undecodable
from restante.runtime.stages import receiving
from restante.runtime.store import lmdb_file, node
from restante.syncing.pair import Pair, topology_of
from restante.topology.databases import parse_database
from restante.web.tokens import Tokens
from tests import servers
from tests.formats import story
from tests.formats.story import Customer, Employee, Order, Payment, Price
from tests.support import Db

THEN = 1_700_000_000.0


class Crash(BaseException):
    pass


class Stepped:
    """An exchange whose workers are stopped one after another, so that messages stay where they are."""

    def __init__(self, app):
        self.driven = DrivenExchange(app, app.data_dir)
        self.driven.now, self.site = THEN, self.driven.site
        self.workers = {str(worker): worker for worker in self.driven.slots}
        self.stopped = set()

    def stop(self, *prefixes):
        self.stopped |= {name for name in self.workers if name.startswith(prefixes)}

    def stage(self, name):
        return self.driven.stages[self.workers[name]]

    def run(self, seconds=0):
        for pause in [0, *[1] * seconds]:
            self.driven.now += pause
            going = [worker for name, worker in self.workers.items() if name not in self.stopped]
            while [turn for worker in going if (turn := self.driven.step(worker)).again or turn.tell]:
                pass

    def crash(self, name):
        """After the worker's next batch, before its report."""
        self.stage(name).file_reports = mock.Mock(side_effect=Crash)
        with suppress(Crash):
            self.stage(name).step()
        assert self.stage(name).file_reports.called, name

    def has(self, receiver, state):
        with view(self.site, receiver) as seen:
            return any(counts[state] for counts in seen.ledger.summary.counts.values())

    def checkpoint(self, receiver):
        with self.site.pool(receiver).write() as txn:
            self.stage(f"deferral/{receiver}/0")._loaded[0].checkpoint(txn)

    def take_unconfirmed(self, source, feed):
        """A round of a log is stored, and its rows are still in the database."""
        while not self.stage(f"formation/{source}/0")._feeds.run(feed):
            pass


def write_exchange(source, target):
    exchange = Stepped(story.exchange(source.url, target.url))
    site, out, till = exchange.site, *map(exchange.driven.publishers.get, ("erp", "till"))
    review, token = Review(site, "an operator"), Tokens(site).of("erp")

    def failure(key):
        return next(review.failures(Selection(["crm"], "Customer", [key]), payloads=True))

    # Settled, and stuck in each way.
    source("INSERT INTO products VALUES (1, 'copied'), (2, 'copied'), (3, 'copied')")
    till.publish(Payment(1, 100), db=source.connection)
    for id_ in ("first", 2, "first"):
        out.publish(Customer(1, f"by id {id_}"), id=id_)
    story.post(site, token)
    names = {2: "b", 3: "c", 4: "bounces", 5: "private", 6: "rejected", 7: "flaky", 8: "rejected", 9: "rejected"}
    out.publish_many([*(Customer(*pair) for pair in names.items()), Customer(6, "behind"), Customer(10, "rejected")])
    out.publish_many([Order(100, 1, "1.00"), Order(101, 50, "orphaned"), Order(104, 3, "rejected")])
    out.publish_many(Customer(key, "parent") for key in range(60, 64))
    out.publish_many(Order(100 + key, key, "child") for key in range(60, 64))
    out.register(Customer, 32)
    exchange.run(200)
    review.discard(Selection(["crm"], "Customer", [8]))
    review.edit(failure(9), Customer(9, "flaky, and edited"))
    out.publish_many([Deletion(Order, 104), Deletion(Customer, 3), Customer(2, "private")])
    out.publish_many(Order(key, 51, "waits") for key in range(200, 270))
    exchange.run(1)
    for receiver in site.app.receivers:
        exchange.checkpoint(receiver)
    control.pause(site, review, ["crm"], "Price")
    out.publish_many([Order(103, 1, "needy"), Order(105, 51, "waits"), Price("tea", date(2023, 1, 1), Decimal("1.50"))])
    out.register(Customer, 31)
    exchange.run()
    bodies = {"prices/1": b'{"item": "jam", "day": "2023-01-02", "amount": 2.25}', "prices/2": b"\xff not JSON"}
    undecodable = {key: Undecodable("It cannot be read.", "prices", body, None) for key, body in bodies.items()}
    with site.node.write() as txn:
        exchange.stage("formation/erp/0")._formers.record(txn, "Price", undecodable, {})
    exchange.stop("formation/erp")

    # Open batches: with a will, with a receipt and no report, with a report, and not begun.
    exchange.stop("processing/mail", "processing/books", "processing/warehouse")
    out.publish_many([Employee(1, 2), Employee(2, 1)])
    out.publish(Customer(16, "its mail is lost"))
    exchange.run()
    with mock.patch.object(story, "_note", side_effect=Crash), suppress(Crash):
        exchange.stage("processing/mail/0").step()
    exchange.driven.restart(exchange.workers["processing/mail/0"])
    exchange.stage("processing/mail/0").step()
    while not exchange.has("warehouse", lifecycle.GROUPED):
        exchange.stage("processing/warehouse/0").step()
        exchange.run(1)
    out.publish(Customer(11, "mailed as its worker died"))
    till.publish_many([Payment(2, 200), Payment(3, 300)], db=source.connection)
    exchange.run(3)
    exchange.crash("processing/mail/0")
    exchange.crash("processing/books/0")
    exchange.stop("formation/crm")
    out.publish(Customer(12, "its mail is in the pool"))
    exchange.run()
    exchange.stop("processing")
    out.publish_many([Customer(13, "in a batch"), Customer(14, "in a batch")])
    exchange.run()
    out.publish(Order(106, 1, "in a batch"))
    exchange.run()
    exchange.stop("deferral")
    exchange.stage("processing/crm/0").step()
    exchange.crash("processing/crm/1")
    review.edit(failure(10), Customer(10, "edited by a pending order"))

    # On their way. In each place a parent's delete follows its child's, and a child follows the parent's return.
    for key, stage in zip(range(60, 64), ("deferral", "receiving", "routing", "sending")):
        exchange.stop(stage)
        for message in (Deletion(Order, 100 + key), Deletion(Customer, key), Customer(key, "back")):
            out.publish_many([message])
        out.publish(Order(300 + key, key, f"before {stage}"))
        exchange.run()
        if stage == "receiving":  # stored, and not yet acknowledged
            with site.node.read() as txn:
                lane = ("crm", "erp", "Order")
                _, shipments = receiving.load(txn, lane, node.QUEUES.entries(txn, lane), 2**20)
            for _ in range(2):
                receiving.store(site, "crm", shipments)
    out.register(Customer, 30)
    resend.resend(site, "warehouse", "Customer")
    out.publish(Customer(15, "during a resend"))
    till.publish(Payment(4, 400), db=source.connection)
    source("UPDATE products SET name = 'changed' WHERE id = 1")
    for feed in site.app.sources["till"].feed_names:
        exchange.take_unconfirmed("till", feed)
    till.publish(Payment(5, 500), id="five", db=source.connection)
    till.publish(Payment(5, 500), id="five", db=source.connection)
    till.register(Payment, 6, db=source.connection)
    source("DELETE FROM products WHERE id = 2")
    source("INSERT INTO products VALUES (4, 'logged')")
    check_coverage(exchange)
    exchange.driven.close()
    return token


def check_coverage(exchange):
    rows, site = Counter(), exchange.site
    for file in site.files.values():
        with file.read() as txn:
            rows.update({name: txn.raw.stat(db)["entries"] for name, db in txn.dbs.items()})
    assert {name for name, count in rows.items() if not count} <= {"peers", "traced", "ledger.wanted"}, rows
    for state in set(range(len(lifecycle.WORDS))) - {lifecycle.DUPLICATE}:  # those have a table
        assert any(exchange.has(receiver, state) for receiver in site.app.receivers), state


def make_exchange(new_db, kind):
    with scratch():
        source, target = new_db(kind, story.SOURCE_SCHEMA), new_db(kind, story.TARGET_SCHEMA)
        with mock.patch.object(story, "IS_BROKEN", True):
            token = write_exchange(source, target)
        files = stored(source=source, target=target)
    save(name := f"exchange-{kind}", files, {})
    results = []
    for _ in range(2):
        with scratch():
            story.unpack(name)
            databases = [story.restored(new_db, kind, each) for each in ("source", "target")]
            results.append(story.finish(*databases, token))
    # A message that is accepted only now gets another key in each run.
    for obj, calls in results[0]["calls"].items():
        for call, twin in zip(calls, results[1]["calls"][obj]):
            if call[1] != twin[1]:
                call[1] = twin[1] = None
    assert results[0] == results[1], results
    save(name, files, {"token": token, "result": results[0]})


def make_pair(new_db, kind):
    schema = """
        CREATE TABLE customers (id int PRIMARY KEY, email text UNIQUE);
        CREATE TABLE invoices (id int PRIMARY KEY, customer_id int REFERENCES customers ON DELETE CASCADE);
        CREATE TABLE notes (note text);
        INSERT INTO customers VALUES (1, 'a'), (2, 'b'), (3, 'c');
        INSERT INTO invoices VALUES (1, 1), (2, 2), (3, 3);
        INSERT INTO notes VALUES ('twice'), ('twice');
    """
    with scratch():
        source, target = new_db(kind, schema), new_db(kind)
        pair = Pair(parse_database(source.url), parse_database(target.url), data_dir=Path("data"))
        pair.create()
        pair.remember(spec := pair.spec(follows=True, workers=1))
        exchange = Stepped(topology_of(spec, pair.folder))
        exchange.run(3)
        source.script("DELETE FROM customers WHERE id = 1; INSERT INTO notes VALUES ('taken')")
        (only,) = exchange.site.app.sources.values()
        exchange.take_unconfirmed(only.name, *only.feed_names)
        source.script("UPDATE customers SET email = 'a' WHERE id = 2; DELETE FROM invoices WHERE id = 3")
        exchange.driven.close()
        notes = {"name": pair.name, "urls": [pair.source.shown, pair.target.shown]}
        save(f"pair-{kind}", stored(source=source, target=target), notes)


def make_packets():
    with scratch():
        packets = {"hq": [], "branch": []}
        hq, branch = (story.Node(name, packets, THEN) for name in packets)
        out = Publisher.within(hq.site.app, hq.site.folder, "erp", hq.site.clock)
        out.publish_many([Customer(1, "confirmed"), Order(1, 1, "confirmed")])
        for each in (hq, branch, hq):
            each.run()
        out.publish(Customer(2, "its confirmation is on the bus"))
        hq.run()
        branch.run()
        confirmations, packets["hq"] = packets["hq"], []
        out.publish_many([Deletion(Order, 1), Deletion(Customer, 1), Order(2, 3, "early")])
        out.publish(Customer(3, "in several packets " * 40))
        hq.run()
        packets["hq"] = confirmations
        files = stored()
        notes = {"packets": {to: [(sender, data.hex()) for sender, data in own] for to, own in packets.items()}}
        branch.run()
        save("nodes", files, notes | {"calls": Path("calls.jsonl").read_text().splitlines()})


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield


def stored(**databases):
    files = {str(path): path.read_bytes() for path in [*Path("data").rglob("*.lmdb"), *Path().glob("calls.jsonl")]}
    return files | {f"{name}.sql": dump(db).encode() for name, db in databases.items()}


def dump(db):
    if db.is_sqlite:
        return "\n".join(db.connection.iterdump())
    text = subprocess.check_output([servers.program("pg_dump"), "--inserts", "--no-owner", db.url], text=True)
    return "\n".join(line for line in text.splitlines() if not line.startswith("\\")) + "\n"


def save(name, files, notes):
    story.ARCHIVES.mkdir(exist_ok=True)
    with tarfile.open(story.ARCHIVES / f"{name}.tar.xz", "w:xz") as archive:
        for path, data in sorted({**files, "notes.json": json.dumps(notes, indent=1).encode()}.items()):
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def new_db(postgres, kind, script=""):
    db = Db(f"sqlite:///{tempfile.mkstemp('.db', dir='.')[1]}" if kind == "sqlite" else postgres.database())
    db.script(script)
    return db


def main():
    assert lmdb_file.FORMAT == 1, "Run this with the interpreter of release 0.1.0."
    Layout.remembers_all = property(lambda self: False, lambda self, value: None)  # as in a cluster
    with servers.Postgres("fsync=off") as postgres:
        for kind in ("sqlite", "postgres"):
            make_exchange(partial(new_db, postgres), kind)
            make_pair(partial(new_db, postgres), kind)
    make_packets()


if __name__ == "__main__":
    main()
