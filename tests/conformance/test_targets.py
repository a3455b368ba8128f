"""What the port `Target` promises, for every database."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from threading import Barrier

import pytest
from sqlalchemy import text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from restante import Reject
from restante.actors.wiring import context_of
from restante.connectors.opening import open_target
from restante.connectors.sql.guard import TransactionGone
from restante.runtime.ports.target import Change, Fault
from tests.conformance.subjects import databases
from tests.support import Customer, shop, shop_schema, table_shop

SCHEMA = """
    CREATE TABLE partners (id bigint PRIMARY KEY, partner_id bigint NOT NULL REFERENCES partners (id));
    CREATE TABLE notes (customer_id bigint REFERENCES customers (id));
    INSERT INTO customers VALUES (1, 'a'), (2, 'b'), (3, 'c');
"""
CUSTOMERS = [(1, "a"), (2, "b"), (3, "c")]
RECEIPT = ("ledger", "warehouse", 0)
with_row_locks = databases(lambda adapter: not adapter.dialect.has_one_writer)


@dataclass
class Partner:
    id: int
    partner_id: int


class Warehouse:
    """A receiver with a handler, and with a mapping for each table but `notes`."""

    def __init__(self, db, url):
        self.db, app = db, table_shop(url)
        app.message(key="id", parents={"partner_id": "Partner"})(Partner)
        self._receiver, self._context = app.receivers["warehouse"], context_of(app)
        self._receiver.table(Partner, "partners")
        self._receiver.handler(Customer, on="delete")(lambda key, ctx: None)
        self._context.folder.prepare()
        self.customers, self.invoices, self.lines, self.partners = self._receiver.tables.values()

    def open(self):
        return closing(open_target(self._receiver, self._context))

    def committed(self, table="customers"):
        return self.db(f"SELECT * FROM {table} ORDER BY id")


@pytest.fixture
def warehouse(new_db, database):
    return Warehouse(db := new_db(database.kind, shop_schema() + SCHEMA), db.url)


@pytest.fixture
def target(warehouse):
    with warehouse.open() as target:
        yield target


@contextmanager
def call(target):
    """One savepoint, whose writes are kept."""
    target.savepoint()
    yield
    target.release()


@contextmanager
def transaction(target):
    """One call, committed."""
    target.begin(nullcontext)
    with call(target):
        yield
    target.commit()


def upsert(target, mapping, *rows):
    target.upsert(mapping, list(rows), keep_order=False)


def fault_of(target, action, *arguments):
    """Runs a call that must fail, and undoes it."""
    target.savepoint()
    with pytest.raises(Exception) as caught:
        action(*arguments)
    fault = target.fault(caught.value)
    target.undo()
    return fault


@databases()
@pytest.mark.parametrize("count", [1, 1000])
def test_rows_are_inserted_updated_found_and_deleted_in_bulk(warehouse, target, count):
    customers, keys = warehouse.customers, range(10, 10 + 2 * count)
    for prefix, some in (("old", keys[:count]), ("new", keys)):
        with transaction(target):
            upsert(target, customers, *((key, f"{prefix} {key}") for key in reversed(some)))
        assert warehouse.committed() == [*CUSTOMERS, *((key, f"{prefix} {key}") for key in some)]
    with transaction(target):
        target.delete(customers, [(key,) for key in (*keys[::2], -1)])
        assert sorted(target.find(customers, [(key,) for key in keys])) == list(range(1, len(keys), 2))
    assert warehouse.committed() == [*CUSTOMERS, *((key, f"new {key}") for key in keys[1::2])]


@databases()
def test_undo_takes_back_one_call_and_rollback_all(warehouse, target):
    target.rollback()  # is allowed before the first transaction
    for end, kept in ((target.rollback, []), (target.commit, [(4, None), (6, None)])):
        target.begin(nullcontext)
        for key, finish in ((4, target.release), (5, target.undo), (6, target.release)):
            target.savepoint()
            upsert(target, warehouse.customers, (key, None))
            finish()
        assert target.is_intact() and warehouse.committed() == CUSTOMERS
        end()
        assert not target.is_intact() and warehouse.committed() == CUSTOMERS + kept


@databases()
def test_a_receipt_shares_the_fate_of_its_rows(warehouse, target):
    def receipts(ledger="ledger"):
        with warehouse.open() as other:
            other.begin_reading()
            return other.read_receipts(ledger, "warehouse")

    assert receipts() == {}
    for end in (target.rollback, target.commit):
        target.begin(nullcontext)
        assert target.lock_receipt(RECEIPT) == (0, b"")
        with call(target):
            upsert(target, warehouse.customers, (4, "d"))
        target.write_receipt(RECEIPT, 2**40, b"\0\xff")
        assert receipts() == {} and warehouse.committed() == CUSTOMERS
        end()
    assert receipts() == {0: (2**40, b"\0\xff")} and warehouse.committed() == [*CUSTOMERS, (4, "d")]
    assert receipts("another") == {}
    target.begin(nullcontext)
    assert target.lock_receipt(RECEIPT) == (2**40, b"\0\xff")
    assert target.lock_receipt(("ledger", "warehouse", 1)) == (0, b"")


@databases()
def test_locking_a_receipt_waits_for_the_transaction_that_writes_it(warehouse, target):
    def successor():
        with warehouse.open() as other:
            other.begin(nullcontext)
            return other.lock_receipt(RECEIPT)

    for serial in (1, 2):  # the first inserts the receipt, and the second updates it
        target.begin(nullcontext)
        target.lock_receipt(RECEIPT)
        target.write_receipt(RECEIPT, serial, b"reports")
        with ThreadPoolExecutor() as threads:
            wait([found := threads.submit(successor)], timeout=0.2)  # only a target that does not wait ends this early
            target.commit()
            assert found.result() == (serial, b"reports")


@databases()
def test_each_fault_of_a_row_is_told_apart_and_the_transaction_goes_on(warehouse, target):
    target.begin(nullcontext)
    with call(target):
        upsert(target, warehouse.invoices, (1, 1, 0))
    assert fault_of(target, upsert, target, warehouse.customers, (4, "a")) is Fault.UNIQUE
    assert fault_of(target, upsert, target, warehouse.invoices, (2, 9, 0)) is Fault.REFERENCE
    assert fault_of(target, target.delete, warehouse.customers, [(1,)]) is Fault.REFERENCE
    assert fault_of(target, upsert, target, warehouse.lines, (1, None)) is Fault.REFUSED
    assert fault_of(target, upsert, target, warehouse.invoices, (2, 1, 2**63 + 1)) is Fault.REFUSED
    target.commit()
    assert warehouse.committed("invoices") == [(1, 1, 0)] and warehouse.committed() == CUSTOMERS


@databases()
def test_an_error_from_elsewhere_is_no_fault_of_the_target(warehouse, target):
    with pytest.raises(warehouse.db.connection.IntegrityError) as caught:
        warehouse.db("INSERT INTO customers VALUES (4, 'a')")
    target.begin(nullcontext)
    assert target.fault(caught.value) is target.fault(ConnectionError()) is Fault.OTHER


@databases()
def test_a_database_that_cannot_be_opened_is_an_outage(warehouse):
    with Warehouse(warehouse.db, f"{warehouse.db.url}_missing").open() as target:
        with pytest.raises(Exception) as caught:
            target.begin(nullcontext)
        assert target.fault(caught.value) is Fault.OUTAGE
        target.rollback()


@with_row_locks
def test_a_row_that_another_transaction_holds_is_named_and_not_waited_for(warehouse, target):
    warehouse.db("BEGIN")
    warehouse.db("UPDATE customers SET email = 'held' WHERE id = 2")
    target.begin(nullcontext)
    target.limit_waits(0.01)
    assert fault_of(target, upsert, target, warehouse.customers, (2, "new")) is Fault.LOCKED
    assert not target.is_table_locked()
    for to_delete in (False, True):
        assert target.locked(warehouse.customers, [(9,), (1,), (2,)], to_delete=to_delete) == [2]


@with_row_locks
def test_one_side_of_a_deadlock_gets_a_conflict(warehouse):
    both_hold_a_row = Barrier(2, timeout=60)

    def write(first, second):
        with warehouse.open() as target:
            try:
                with transaction(target):
                    upsert(target, warehouse.customers, (first, None))
                    both_hold_a_row.wait()
                    upsert(target, warehouse.customers, (second, None))
            except Exception as error:
                return target.fault(error)

    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(write, (1, 2), (2, 1))) == {None, Fault.CONFLICT}


@databases()
def test_the_rows_that_refer_to_a_row_are_named(warehouse, target):
    warehouse.db.script("INSERT INTO invoices VALUES (7, 3, 0), (8, 3, 0), (9, 1, 0); INSERT INTO notes VALUES (2)")
    customers, keys = warehouse.customers, [(2,), (3,)]
    with transaction(target):
        for found in (target.referrers(customers, keys, 5), target.children(warehouse.invoices, "Customer", keys, 5)):
            named = sorted((at, obstacle.mapping.table, *obstacle.key) for at, obstacle in found)
            assert named == [(1, "invoices", 7), (1, "invoices", 8)]
        assert len(target.referrers(customers, [(3,)], 1)) == 1
        ((at, table),) = target.unmapped_referrers(customers, keys, to_delete=True).items()
        assert at == 0 and "notes" in table
        assert not target.is_referred_to_by_value(customers)


@databases()
def test_the_holder_of_a_unique_value_is_named_and_gives_way_for_a_swap(warehouse, target):
    customers = warehouse.customers
    with transaction(target):
        assert target.holders(customers, (1, "a")) == target.holders(customers, (1, "free")) == []
        (holder,) = target.holders(customers, (1, "b"))
        assert (holder.mapping.table, *holder.key, *holder.columns) == ("customers", 2, "email")
        target.vacate(holder)
        target.upsert_together([Change(customers, (1, "b"))])
        target.upsert_together([Change(customers, (2, "a"))])
    assert warehouse.committed() == [(1, "b"), (2, "a"), (3, "c")]


@databases()
def test_a_cycle_is_applied_and_deleted_together(warehouse, target):
    partners, rows = warehouse.partners, [(1, 2), (2, 1)]
    target.begin(nullcontext)
    assert fault_of(target, upsert, target, partners, rows[0]) is Fault.REFERENCE
    target.rollback()
    with transaction(target):
        target.upsert_together([Change(partners, row) for row in rows])
    assert warehouse.committed("partners") == rows
    with transaction(target):
        target.upsert_together([])  # a group's upserts come first, even if it has none, and put off the checks
        target.delete_together([Change(partners, (key,)) for key, _ in rows])
    assert warehouse.committed("partners") == []


@databases()
def test_a_handlers_connection_refuses_to_end_the_transaction(warehouse, target):
    target.begin(nullcontext)
    with call(target):
        target.db.execute("INSERT INTO customers VALUES (4, 'd')")
    db = target.db
    for end in (db.commit, db.rollback, db.close, db.__enter__):
        target.savepoint()
        with pytest.raises(Reject, match=r"ctx\.db refuses"):
            end()
        target.undo()
        assert target.is_intact() and warehouse.committed() == CUSTOMERS
    target.commit()
    assert warehouse.committed() == [*CUSTOMERS, (4, "d")]


@databases()
@pytest.mark.parametrize("statement", ["COMMIT", "/* quietly */ commit", "ROLLBACK"])
def test_a_statement_that_ends_the_transaction_fails_its_call_and_commits_nothing(warehouse, target, statement):
    target.begin(nullcontext)
    with pytest.raises((Reject, TransactionGone, warehouse.db.connection.Error)), call(target):
        target.db.execute("INSERT INTO customers VALUES (4, 'd')")
        target.db.execute(statement)
    target.rollback()
    assert warehouse.committed() == CUSTOMERS


class Base(DeclarativeBase):
    pass


class CustomerRow(Base):
    __tablename__ = "customers"
    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str | None]


@databases()
def test_a_handlers_session_is_in_the_receivers_transaction(harness, new_db, database):
    db, app = new_db(database.kind, shop_schema()), shop()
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
