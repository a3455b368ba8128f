"""Tables whose classes are Pydantic models or attrs classes."""

from datetime import date
from decimal import Decimal

import attrs
import pydantic
import pytest

from restante.topology.errors import InvalidMessage
from tests.unit.test_reading_files import read

TEXT = "Nr;SKU;Price;Day;Size\n1;007;1.234,50;31.01.2026;\n2;a;0,5;01.02.2026;3\n"


class Model(pydantic.BaseModel):
    id: int = pydantic.Field(alias="nr")
    sku: str
    price: Decimal = pydantic.Field(gt=0)
    day: date
    size: int = 5

    @pydantic.field_validator("sku")
    @classmethod
    def marked(cls, sku):
        return f"{sku}!"


class Strict(Model):
    model_config = pydantic.ConfigDict(strict=True)
    id: int = pydantic.Field(alias="nr")


@attrs.define
class Defined:
    id: int = attrs.field(alias="nr")
    sku: str = attrs.field(converter=lambda sku: f"{sku}!")
    price: Decimal = attrs.field(validator=attrs.validators.gt(0))
    day: date
    size: int = 5


@pytest.mark.parametrize("cls", [Model, Strict, Defined])
def test_aliases_name_columns_and_validators_run_once(cls):
    assert [(each.id, each.sku, each.price, each.day, each.size) for each in read(TEXT, cls)] == [
        (1, "007!", Decimal("1234.50"), date(2026, 1, 31), 5),
        (2, "a!", Decimal("0.5"), date(2026, 2, 1), 3),
    ]
    with pytest.raises(InvalidMessage, match="price") as refusal:
        read(TEXT.replace("0,5", "-1"), cls)
    assert refusal.value.position == 1
