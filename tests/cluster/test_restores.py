"""What happens after `restante restore`, when the targets have moved on."""

import shutil
from pathlib import Path

from restante import Delivery, Publisher, Topology
from tests.cluster.test_nodes import chain
from tests.servers import wait_until
from tests.support import TABLES, Customer, Invoice, app_file, restante, shop, shop_schema


def test_backups_that_are_taken_among_kills_lose_nothing():
    from bench import chaos, chaos_backups

    result = chaos_backups.run(Path.cwd(), chaos.Size(payments=10_000, kills=2, delays=0), seed=1, restores=1)
    assert result.rewrites and len(result.replayed) == 2 and all(result.replayed)


def test_a_syncs_folder_that_is_gone_is_restored_and_the_copy_becomes_equal(new_db, start):
    source, target = new_db("sqlite", shop_schema()), new_db("sqlite", shop_schema())
    sync = ("sync", source.url, target.url, "--follow", "--data", "pair")

    def is_equal():
        return sorted(source("SELECT * FROM customers")) == sorted(target("SELECT * FROM customers"))

    source("INSERT INTO customers VALUES (1, 'old'), (2, 'deleted')")
    following = start(*sync)
    wait_until(is_equal)
    restante("backup", "pair", "copy")
    for change in ("UPDATE customers SET email = 'new' WHERE id = 1", "INSERT INTO customers VALUES (3, 'brief')"):
        source(change)
        wait_until(is_equal)
    following.kill()
    shutil.rmtree("pair")
    source("DELETE FROM customers WHERE id > 1")
    assert "restante resume pair --accept" in restante("restore", "pair", "copy")
    start(*sync, until=["the folder was restored"])
    restante("resume", "pair", "--accept")
    wait_until(is_equal)


def from_tables(source_url):
    app = Topology("shop", data_dir=Path("data").absolute())
    app.message(key="id")(Customer)
    app.message(key="id", parents={"customer_id": Customer})(Invoice)
    source = app.source("db", database=source_url)
    for cls in (Customer, Invoice):
        source.table(cls, TABLES[cls])
    receiver = app.receiver("log", delivery=Delivery.AT_LEAST_ONCE, workers=1)
    for cls in (Customer, Invoice):
        receiver.handler(cls)(lambda message, ctx: print("put", message.id, ctx.redelivered, flush=True))
        receiver.handler(cls, on="delete")(lambda key, ctx: print("delete", key, flush=True))
    app.route(source, receiver)
    return app


def test_a_table_source_still_sends_the_delete_of_a_row_that_its_restored_folder_never_knew(new_db, kind):
    db = new_db(kind, shop_schema())
    file, _ = app_file(from_tables, db.url)
    restante("run", file, "--drain")
    restante("backup", file, "copy")
    db("INSERT INTO customers VALUES (7, 'brief')")
    assert "put 7" in restante("run", file, "--drain")
    restante("restore", file, "copy", "--yes")
    db("DELETE FROM customers")
    if kind == "postgres":  # SQLite's log shows a gap, which a comparison closes
        assert "has forgotten changes" in restante("run", file, "--drain", code=1)
        restante("resume", file, "--accept")
    assert "delete 7" in restante("run", file, "--drain")


def printing():
    app = shop()
    receiver = app.receiver("log", delivery=Delivery.AT_LEAST_ONCE, workers=1)
    receiver.handler(Customer)(lambda message, ctx: print("put", message.id, ctx.redelivered, flush=True))
    app.route(app.sources["erp"], receiver)
    return app


def test_calls_that_a_restore_may_repeat_say_so(start):
    file, app = app_file(printing)
    restante("publish", file, "erp", "Customer", "-", input='{"id": 1}')
    restante("backup", file, "copy")
    assert "put 1 False" in restante("run", file, "--drain")
    restante("restore", file, "copy", "--yes")
    (run := start("run", file)).wait_for("put 1 True")
    Publisher(app, "erp").publish(Customer(2))
    run.wait_for("put 2 False")


def test_the_steps_after_a_restore_name_the_node_for_each():
    file, app = app_file(chain, "nats://127.0.0.1:1", "sqlite:///branch.db", "sqlite:///office.db")
    Publisher(app, "erp").publish(Customer(1))
    restante("backup", file, "copy", "--node", "hq")
    steps = "\n".join(restante("restore", file, "copy", "--node", "hq", "--yes", "--json")["next"])
    assert "restante resume app.py --node branch --accept" in steps and "restante resend app.py --node hq" in steps
