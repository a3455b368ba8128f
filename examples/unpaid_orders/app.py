"""An order that is not paid in time is cancelled. Its receiver schedules that, and a payment calls it off."""

import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from restante import Context, Topology

DATABASE = Path(__file__).with_name("billing.db")
TIME_TO_PAY = timedelta(seconds=2)  # half an hour, in a real shop
app = Topology("unpaid_orders")


@app.message(key="id")
@dataclass
class Order:
    id: int


@app.message(key="order_id", parents={"order_id": Order})
@dataclass
class Payment:
    order_id: int


@app.message(key="order_id")
@dataclass
class Deadline:
    order_id: int


billing = app.receiver("billing", database=f"sqlite:///{DATABASE}")
app.route(app.source("shop"), billing)
app.route(billing, billing, classes=[Deadline])


def note(ctx: Context, order_id: int, event: str) -> None:
    ctx.db.execute("INSERT INTO events VALUES (?, ?, ?)", (order_id, event, time.time()))


def close(ctx: Context, order_id: int, state: str) -> bool:
    """A payment can cross its order's deadline, so only the first of the two may change the order."""
    sql = "UPDATE orders SET state = ? WHERE id = ? AND state = 'open'"
    return ctx.db.execute(sql, (state, order_id)).rowcount == 1


@billing.handler(Order)
def place(order: Order, ctx: Context) -> None:
    ctx.db.execute("INSERT INTO orders VALUES (?, 'open')", (order.id,))
    note(ctx, order.id, "placed")
    ctx.publish(Deadline(order.id), after=TIME_TO_PAY)


@billing.handler(Payment)
def pay(payment: Payment, ctx: Context) -> None:
    note(ctx, payment.order_id, "paid" if close(ctx, payment.order_id, "paid") else "refunded")
    ctx.cancel(Deadline, payment.order_id)


@billing.handler(Deadline)
def expire(deadline: Deadline, ctx: Context) -> None:
    note(ctx, deadline.order_id, "cancelled" if close(ctx, deadline.order_id, "cancelled") else "deadline ignored")
