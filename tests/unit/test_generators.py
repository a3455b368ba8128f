"""A generator that changes what it has yielded is refused, since its messages are encoded a chunk at a time."""

from dataclasses import make_dataclass
from functools import cached_property

import anyio
import pydantic
import pytest

from restante import AsyncPublisher, InvalidMessage, Publisher
from tests.support import into_list
from tests.unit.test_models import exchange_of

CLASSES = [
    make_dataclass("Basket", [("id", int), ("lines", list[int])]),
    pydantic.create_model("Basket", id=(int, ...), lines=(list[int], ...)),
]


def routed(cls):
    into_list(app := exchange_of(cls), classes=[cls])
    return app


def baskets(cls, changed):
    for key in range(200):
        yield (basket := cls(id=key, lines=[key]))
        if key == changed:
            basket.lines.clear()


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("changed", [0, 100, 199])
def test_a_message_that_changes_after_its_yield_is_named(cls, changed):
    with Publisher(routed(cls), "erp") as out:
        assert out.publish_many(baskets(cls, None)) == 200
        with pytest.raises(InvalidMessage, match=f"Message {changed + 1}: A Basket was changed"):
            out.publish_many(baskets(cls, changed))


def test_an_async_generator_is_checked_too():
    async def stream():
        for basket in baskets(CLASSES[0], 70):
            yield basket

    with pytest.raises(InvalidMessage, match=r"Message 71: .* The first 64 messages were published"):
        anyio.run(AsyncPublisher(routed(CLASSES[0]), "erp").publish_many, stream())


def test_a_cached_property_is_no_change_and_a_generators_own_error_gets_the_count():
    class Summed(CLASSES[1]):
        @cached_property
        def total(self):
            return sum(self.lines)

    def stream():
        for basket in baskets(Summed, None):
            yield basket
            if basket.total == 100:
                raise OSError("gone")

    with Publisher(routed(Summed), "erp") as out, pytest.raises(OSError, match="The first 64 messages were"):
        out.publish_many(stream())
