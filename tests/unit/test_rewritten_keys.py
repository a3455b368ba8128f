"""A delete does not miss an object whose class has rewritten its key."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated

import attrs
import pydantic
import pytest

from restante import Deletion, InvalidMessage, Topology
from restante.connectors.brokers.tombstones import deletion_of
from restante.runtime.messages.codec import Codecs
from restante.runtime.messages.json_messages import JsonReader
from restante.runtime.operations.key_text import key_to_delete
from restante.runtime.publishing.rewritten_keys import RewrittenKeys
from restante.web.publishing import _version
from tests.support import into_list


class Constrained(pydantic.BaseModel):
    sku: Annotated[str, pydantic.StringConstraints(to_upper=True)]


class Configured(pydantic.BaseModel, str_to_upper=True, frozen=True):
    sku: str = pydantic.Field(alias="SKU")


@pydantic.dataclasses.dataclass
class Validated:
    sku: str

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def upper(cls, text):
        return text.upper()


@attrs.frozen
class Converted:
    sku: str = attrs.field(converter=str.upper)


class Marked(pydantic.BaseModel):
    shop: int
    sku: Annotated[str, pydantic.AfterValidator(lambda sku: f"{sku}!")]
    at: Annotated[int, pydantic.AfterValidator(lambda milliseconds: milliseconds // 1000)]


@dataclass
class PostInit:
    sku: str

    def __post_init__(self):
        self.sku = self.sku.upper()


@attrs.define
class AttrsPostInit:
    sku: str

    def __attrs_post_init__(self):
        self.sku = self.sku.upper()


class AsAWhole(pydantic.BaseModel, str_strip_whitespace=True):
    sku: str = pydantic.Field(alias="SKU")

    @pydantic.model_validator(mode="after")
    def upper(self):
        self.sku = self.sku.upper()
        return self


class ByOthers(pydantic.BaseModel):
    shop: str = "eu"
    sku: str

    @pydantic.field_validator("sku")
    @classmethod
    def upper(cls, sku, info):
        return sku.upper() if info.data["shop"] == "eu" else sku


def declared(cls, key="sku", **options):
    app = Topology("shop")
    app.message(key=key, **options)(cls)
    app.source("erp")
    return app, into_list(app, classes=[cls])


@pytest.mark.parametrize("cls", [Constrained, Configured, Validated, Converted])
def test_a_key_from_outside_is_rewritten_and_that_of_a_deletion_must_have_been(harness, cls):
    app, seen = declared(cls)
    codec, exchange = Codecs(app)[cls], harness(app)
    assert key_to_delete(codec, "ab") == deletion_of(codec, b'"ab"').key == "AB"
    with pytest.raises(InvalidMessage, match=r"Message 2: .*sku turns 'ab' into 'AB'"):
        exchange.publisher().publish_many([Deletion(cls, "CD"), Deletion(cls, "ab")])
    exchange.publish(Deletion(cls, "AB"))
    exchange.drain()
    assert seen == [(cls, "AB")]


def test_a_rule_that_changes_its_own_results_runs_once(harness):
    app, seen = declared(Marked, ("shop", "sku"), version="at")
    codec, exchange, made = Codecs(app)[Marked], harness(app), Marked(shop=1, sku="a", at=2000)
    assert (key_to_delete(codec, "1,a"), _version(codec, "2000")) == ((1, made.sku), made.at)
    exchange.publish(Deletion(Marked, (1, made.sku), made.at))
    exchange.drain()
    assert seen == [(Marked, (1, "a!"))]


@pytest.mark.parametrize(
    ("cls", "text"),
    [
        (PostInit, b'{"sku": "ab"}'),
        (AttrsPostInit, b'{"sku": "ab"}'),
        (ByOthers, b'{"sku": "ab"}'),
        (AsAWhole, b'{"SKU": " ab"}'),
    ],
)
def test_a_key_that_the_whole_class_has_rewritten_is_refused_in_a_delete(harness, cls, text):
    context = harness(declared(cls)[0])._context
    keys = RewrittenKeys(context.node, codec := context.codecs[cls])
    keys.note([text], JsonReader(codec).messages([text]))
    keys.refuse("AB"), keys.refuse("cd")
    with pytest.raises(InvalidMessage, match="has made another key of 'ab'"):
        RewrittenKeys(context.node, codec).refuse("ab")


@pytest.mark.parametrize("factor", [1, 1000])
def test_deletes_are_refused_if_the_whole_class_rewrites_versions(harness, factor):
    @dataclass
    class Event:
        sku: str
        at: int

        def __post_init__(self):
            self.at *= factor

    context, texts = harness(declared(Event, version="at")[0])._context, [b'{"sku": "a", "at": 5}']
    keys = RewrittenKeys(context.node, codec := context.codecs[Event])
    keys.note(texts, JsonReader(codec).messages(texts))
    with pytest.raises(InvalidMessage, match="has changed the version '5'") if factor > 1 else nullcontext():
        keys.refuse("b")
