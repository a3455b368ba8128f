"""A FastAPI shop feeds its books: orders from its own database, and payments from a provider's signed webhooks."""

import hmac
import os
from decimal import Decimal
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from restante import Headers, Topology, parse_json

HERE = Path(__file__).parent
app = Topology("fastapi_shop")


@app.message(key="id")
class Order(BaseModel):
    id: int
    sku: str
    total: Decimal = Field(gt=0)


@app.message(key="id", parents={"order_id": Order}, version="sequence")
class Payment(BaseModel):
    id: str
    order_id: int = Field(alias="orderId")
    sequence: int  # the provider counts each payment's events, and sends them in any order
    state: Literal["pending", "paid", "refunded"]


shop = app.source("shop", database=f"sqlite:///{HERE}/shop.db")
provider = app.source("provider")
books = app.receiver("books", database=f"sqlite:///{HERE}/books.db")
books.table(Order, "orders")
books.table(Payment, "payments")
app.route(shop, books, classes=[Order])
app.route(provider, books, classes=[Payment])


def is_signed(body: bytes, headers: Headers) -> bool:
    expected = hmac.new(os.environ["PROVIDER_SECRET"].encode(), body, "sha256").hexdigest()
    return hmac.compare_digest(expected, headers["X-Signature"])


@provider.webhook("/payments", verify=is_signed, id=lambda body, headers: parse_json(body)["event"])
def payment_changed(body: bytes, headers: Headers) -> Payment:
    return Payment.model_validate(parse_json(body)["payment"])
