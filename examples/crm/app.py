"""Contacts, deals and payments go to a CRM over HTTP. Each payment is charged once, and its receipt is booked."""

import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import httpx

from restante import Context, Delivery, Retry, Topology, Unavailable

app = Topology("crm")


@app.message(key="email")
@dataclass
class Contact:
    email: str


@app.message(key="id", parents={"contact": Contact})
@dataclass
class Deal:
    id: int
    contact: str


@app.message(key="deal_id", parents={"deal_id": Deal}, once=True)
@dataclass
class Payment:
    deal_id: int
    cents: int


@app.message(key="charge_id")
@dataclass
class Receipt:
    charge_id: str
    cents: int


crm = app.receiver("crm", delivery=Delivery.EFFECTIVELY_ONCE, concurrency=20, rate=400, retry=Retry(attempts=20))
books = app.receiver("books", database=f"sqlite:///{Path(__file__).with_name('books.db')}")
books.table(Receipt, "receipts")
app.route(app.source("sales"), crm)
app.route(crm, books)


@crm.lifespan
async def client() -> AsyncIterator[httpx.AsyncClient]:
    async with httpx.AsyncClient(base_url=os.environ["CRM_URL"], trust_env=False) as opened:
        yield opened


async def create(ctx: Context, path: str, **fields: object) -> str:
    try:
        response = await ctx.resource.post(path, json=fields, headers={"Idempotency-Key": ctx.idempotency_key})
    except httpx.ConnectError as error:
        raise Unavailable(str(error)) from None
    if response.status_code == 429:
        raise Unavailable("slow down", retry_after=float(response.headers["Retry-After"]))
    return response.raise_for_status().json()["id"]


@crm.handler(Contact)
async def push_contact(contact: Contact, ctx: Context) -> None:
    ctx.remember(await create(ctx, "/contacts", email=contact.email))


@crm.handler(Deal)
async def push_deal(deal: Deal, ctx: Context) -> None:
    ctx.remember(await create(ctx, "/deals", parent=ctx.lookup(Contact, deal.contact)))


@crm.handler(Payment)
async def charge(payment: Payment, ctx: Context) -> None:
    charge_id = await create(ctx, "/charges", parent=ctx.lookup(Deal, payment.deal_id), cents=payment.cents)
    ctx.publish(Receipt(charge_id, payment.cents))
