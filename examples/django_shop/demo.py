"""The shop's own code, as its views would have it. Each message commits, or rolls back, with `atomic()`."""

import random
from decimal import Decimal

from app import Customer, Order, app
from django.core.management import call_command
from django.db import connections, transaction
from shop.models import Buyer, Purchase
from warehouse.models import Shipment

from restante import Cluster, Publisher


def set_up() -> None:
    for alias in connections:
        call_command("migrate", database=alias, run_syncdb=True, verbosity=0)


def trade(visits: int) -> None:
    out = Publisher(app, "shop")
    for visit in range(visits):
        with transaction.atomic():
            buyer = Buyer.objects.create(name=f"Buyer {visit}")
            purchase = Purchase.objects.create(buyer=buyer, total=Decimal(random.randrange(10_000)) / 100)
            out.publish(Order(purchase.id, buyer.id, purchase.total, purchase.placed_at))
            out.publish(Customer(buyer.id, buyer.name))
            if random.random() < 0.1:
                transaction.set_rollback(True)  # the card was declined, so the warehouse hears nothing
                continue
        if random.random() < 0.2:
            with transaction.atomic():
                out.delete(Order, purchase.id)
                purchase.delete()


def check() -> str:
    sold = sorted(Purchase.objects.values_list("id", "buyer__name", "total", "placed_at"))
    shipped = sorted(Shipment.objects.values_list("order_id", "party__name", "value", "ordered_at"))
    if sold != shipped:
        raise SystemExit(f"{len(sold)} orders, but {len(shipped)} shipments.")
    return f"Each of {len(sold)} orders has its one shipment."


if __name__ == "__main__":
    set_up()
    with Cluster(app) as cluster:
        trade(300)
        cluster.drain()
    print(check())
