"""Every kind of class with declared fields is described and restored alike."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import pytest

from restante import Topology, TopologyError
from restante.topology.adapters import find_adapter, message_adapter


@dataclass
class AsDataclass:
    cents: int
    tags: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.cents *= 100


class AsStruct(msgspec.Struct):
    cents: int
    tags: list[str] = msgspec.field(default_factory=list)

    def __post_init__(self):
        self.cents *= 100


class AsTuple(NamedTuple):
    cents: int


@pytest.mark.parametrize("cls", [AsDataclass, AsStruct])
def test_the_code_of_a_class_runs_when_an_instance_is_made_and_not_when_it_is_restored(cls):
    kind = find_adapter(cls)
    cents, tags = fields = kind.read_fields(cls)
    assert (cents.name, cents.annotation, cents.default) == ("cents", int, None)
    assert (tags.name, tags.annotation, tags.default()) == ("tags", list[str], [])
    adapter = kind(cls, fields)
    assert adapter.make_all([(2, ["a"])]) == adapter.restore_all([(200, ["a"])]) == [cls(2, ["a"])]
    assert adapter.has_code and adapter.lost_attribute(cls(2)) is None


@pytest.mark.parametrize("given", [AsTuple, dict, AsDataclass(1), "AsStruct"], ids=repr)
def test_what_cannot_be_a_message_class_is_refused(given):
    for declare in (message_adapter, Topology("shop").message(key="cents")):
        with pytest.raises(TopologyError, match="is no dataclass, msgspec Struct, Pydantic 2 model or attrs class"):
            declare(given)
