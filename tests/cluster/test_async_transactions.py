"""`async def` handlers with a database, under random kills."""

import anyio

from restante import Publisher, Topology
from tests.cluster.test_examples import under_kills
from tests.support import Customer, app_file


def exchange(url):
    app = Topology("shop", data_dir="data")
    app.message(key="id")(Customer)
    app.route(app.source("erp"), receiver := app.receiver("wh", database=url, workers=2))

    @receiver.handler(Customer)
    async def handle(customer, ctx):
        await ctx.db.execute("INSERT INTO seen VALUES (%s)", [customer.id])
        await anyio.sleep(0.005)

    return app


def test_no_write_is_lost_or_repeated(new_db):
    db = new_db("postgres", "CREATE TABLE seen (id int)")
    _, app = app_file(exchange, db.url)
    with under_kills(6):
        Publisher(app, "erp").publish_many(map(Customer, range(600)))
    assert db.column("SELECT id FROM seen ORDER BY id") == list(range(600))
