"""The shop's web service, which needs no running cluster. Once demo.py has made the tables: `uvicorn service:api`."""

from decimal import Decimal

from app import HERE, Order, app
from fastapi import FastAPI, HTTPException
from sqlalchemy import Numeric
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from restante import AsyncPublisher, Webhooks

CREDIT_LIMIT = 90


class Base(DeclarativeBase):
    pass


class Purchase(Base):
    __tablename__ = "purchases"
    id: Mapped[int] = mapped_column(primary_key=True)
    sku: Mapped[str]
    total: Mapped[Decimal] = mapped_column(Numeric(10, 2))


sessions = async_sessionmaker(create_async_engine(f"sqlite+aiosqlite:///{HERE}/shop.db"))
out = AsyncPublisher(app, "shop")
api = FastAPI()
api.mount("/hooks", Webhooks(app, "provider"))


@api.put("/orders")
async def place(order: Order) -> None:
    async with sessions.begin() as session:  # the row and the message commit together, or neither does
        await session.merge(Purchase(**order.model_dump()))
        await out.publish(order, db=session)
        if order.total > CREDIT_LIMIT:
            raise HTTPException(402, "The card was declined.")
