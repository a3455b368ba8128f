"""Publishing inside the business transaction, and sessions inside the receiver's."""

from contextlib import closing

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from restante import DELETED, Publisher, RestanteError
from restante.runtime.scheduling.pool import FORMATION, Worker
from tests.support import Customer, Invoice, Line, app_file, into_list, restante, shop, shop_schema

FORMER = Worker(FORMATION, "erp", 0)


def with_outbox(url):
    app = shop()
    del app.sources["erp"]
    app.source("erp", database=url).former(Customer)(lambda key: Customer(key, "formed") if key else DELETED)
    return app, into_list(app)


def only_app(url):
    return with_outbox(url)[0]


@pytest.fixture(params=["driver", "connection", "session"])
def opener(request, stack):
    def opened(db):
        if request.param == "driver":
            connection = stack.enter_context(closing(db.connect()))
            setattr(connection, *(("isolation_level", "DEFERRED") if db.is_sqlite else ("autocommit", False)))
            return connection
        engine = create_engine(db.url.replace("postgresql:", "postgresql+psycopg:"))
        stack.callback(engine.dispose)
        return stack.enter_context(Session(engine) if request.param == "session" else engine.connect())

    return opened


def test_a_message_shares_the_fate_of_its_transaction(harness, new_db, kind, opener):
    app, seen = with_outbox((db := new_db(kind)).url)
    exchange, connection = harness(app), opener(db)
    out = exchange.publisher()
    for end in (connection.rollback, connection.commit, connection.rollback):
        out.publish(Invoice(1, 5), db=connection)
        out.register(Customer, 5, db=connection)
        out.publish_many([Line(1, 1)], db=connection)
        out.delete(Line, 1, db=connection)
        end()
    exchange.drain()
    assert seen == [Customer(5, "formed"), Invoice(1, 5), Line(1, 1), (Line, 1)] and db.count("restante_outbox") == 0


def test_a_late_commit_is_neither_skipped_nor_cleaned_away(harness, new_db):
    app, seen = with_outbox((db := new_db("postgres")).url)
    exchange = harness(app)
    out, driven = exchange.publisher(), exchange._exchange
    out.publish(Customer(0), db=db.connection)
    with closing(db.connect()) as late, closing(db.connect()) as undone:
        for connection, key in ((late, 1), (db.connection, 2), (undone, 3)):
            connection.execute("BEGIN")
            out.publish(Customer(key), db=connection)
        db.connection.commit()
        undone.rollback()
        driven.step(FORMER)  # it has read 0 and 2, and not yet removed them
        late.commit()
    driven.step(FORMER)
    driven.restart(FORMER)
    exchange.advance(86400 / 100)
    assert sorted(message.id for message in seen) == [0, 1, 2]


def test_a_crash_before_the_cleanup_has_one_effect(harness, new_db, kind):
    app, seen = with_outbox((db := new_db(kind)).url)
    exchange = harness(app)
    exchange.publisher().publish(Customer(1), db=db.connection)
    exchange._exchange.step(FORMER)
    assert db.count("restante_outbox") == 1
    exchange._exchange.restart(FORMER)
    exchange.drain()
    assert seen == [Customer(1)] and db.count("restante_outbox") == 0


def test_the_printed_ddl_makes_an_outbox_that_works(new_db, kind):
    file, app = app_file(only_app, (db := new_db(kind)).url)
    db.script(restante("ddl", file))
    assert db.count("restante_outbox") == 0
    with Publisher(app, "erp") as out:
        out.publish(Customer(1), id="c1", db=db.connection)
        out.publish(Customer(1), id="c1", db=db.connection)
    assert "Applied 1 message " in restante("run", file, "--drain")


def test_a_connection_to_another_database_is_refused(new_db, kind):
    with Publisher(only_app(new_db(kind).url), "erp") as out, pytest.raises(RestanteError, match="db= is"):
        out.publish(Customer(1), db=new_db(kind).connection)


class Base(DeclarativeBase):
    pass


class CustomerRow(Base):
    __tablename__ = "customers"
    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str | None]


def test_a_handlers_session_is_in_the_receivers_transaction(harness, new_db, kind):
    db, app = new_db(kind, shop_schema()), shop()
    warehouse = app.receiver("warehouse", database=db.url)
    app.route(app.sources["erp"], warehouse)

    @warehouse.handler(Customer)
    def save(customer, ctx):
        ctx.session.merge(CustomerRow(id=customer.id, email=customer.email))
        if customer.id == 2:
            ctx.session.flush()
            ctx.session.commit()
        if customer.id == 3:
            ctx.session.execute(text("SELECT nonsense"))

    exchange = harness(app)
    exchange.publish(*map(Customer, range(5)), Customer(0, "new"))
    exchange.crash_before_acknowledging()
    exchange.drain()
    assert db("SELECT * FROM customers ORDER BY id") == [(0, "new"), (1, None), (4, None)]
    assert sorted(failure.key for failure in exchange.failures()) == ["2", "3"]
