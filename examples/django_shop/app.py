"""A Django shop feeds a Django warehouse. The handlers use the ORM, and no crash makes them write twice."""

import os
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
django.setup()

from warehouse.models import Party, Shipment

from restante import Context, Topology
from restante.django import Django

app = Topology("django_shop")


@app.message(key="id")
@dataclass
class Customer:
    id: int
    name: str


@app.message(key="id", parents={"customer_id": Customer})
@dataclass
class Order:
    id: int
    customer_id: int
    total: Decimal
    placed_at: datetime


shop = app.source("shop", database=Django("default"))
warehouse = app.receiver("warehouse", database=Django("warehouse"))
app.route(shop, warehouse)


@warehouse.handler(Customer)
def save_party(customer: Customer, ctx: Context) -> None:
    Party(id=customer.id, name=customer.name).save()


@warehouse.handler(Order)
def ship(order: Order, ctx: Context) -> None:
    Shipment.objects.create(
        order_id=order.id, party_id=order.customer_id, value=order.total, ordered_at=order.placed_at
    )


@warehouse.handler(Order, on="delete")
def cancel(key: int, ctx: Context) -> None:
    Shipment.objects.filter(order_id=key).delete()
