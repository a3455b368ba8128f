"""Places orders, pays two in three of them, waits out the deadlines, and checks each order's history."""

import random
import sqlite3
import time
from collections import Counter
from contextlib import closing

from app import DATABASE, TIME_TO_PAY, Order, Payment, app

from restante import Cluster, Publisher

HISTORIES = {  # by whether a payment was sent
    False: [["placed", "cancelled"]],
    True: [["placed", "paid"], ["placed", "paid", "deadline ignored"], ["placed", "cancelled", "refunded"]],
}


def set_up() -> None:
    with closing(sqlite3.connect(DATABASE)) as db:
        db.executescript("""
            CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, state TEXT NOT NULL);
            CREATE TABLE IF NOT EXISTS events (order_id INTEGER NOT NULL REFERENCES orders, event TEXT, at REAL);
        """)


def sell(orders: int) -> dict[int, bool]:
    """Returns whether each order gets a payment."""
    pays = {id_: at % 3 > 0 for at, id_ in enumerate(random.sample(range(10**12), orders))}
    messages = [*map(Order, pays), *(Payment(id_) for id_ in pays if pays[id_])]
    random.shuffle(messages)
    with Publisher(app, "shop") as out:
        for message in messages:
            out.publish(message)
    return pays


def check(pays: dict[int, bool]) -> str:
    with closing(sqlite3.connect(DATABASE)) as db:
        states = dict(db.execute("SELECT * FROM orders"))
        events: dict[int, list[tuple[str, float]]] = {id_: [] for id_ in states}
        for id_, event, at in db.execute("SELECT * FROM events ORDER BY rowid"):
            events[id_].append((event, at))
    for id_, is_paid in pays.items():
        history, times = [event for event, _ in events.get(id_, ())], dict(events.get(id_, ()))
        if history not in HISTORIES[is_paid] or states[id_] != history[1]:
            raise SystemExit(f"Order {id_} is {states.get(id_)}, with the history {history}.")
        if (due := times.get("cancelled") or times.get("deadline ignored")) is not None:
            if due - times["placed"] < TIME_TO_PAY.total_seconds():
                raise SystemExit(f"The deadline of order {id_} came early.")
    ends = Counter(states[id_] for id_ in pays)
    return f"Each of {len(pays)} orders was closed once: {ends['paid']} paid, and {ends['cancelled']} cancelled."


if __name__ == "__main__":
    set_up()
    with Cluster(app) as cluster:
        pays = sell(300)
        while cluster.drain().total("scheduled"):  # a drain does not wait for what is not due
            time.sleep(0.5)
    print(check(pays))
