"""Root causes, groups of errors and the opening sentence, and the shared look through which the console gets them."""

import json
import threading
from dataclasses import make_dataclass
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restante import Reject, Topology
from restante.runtime.ledger import causes
from restante.runtime.messages.codec import Codecs
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations import control, editing
from restante.runtime.operations.diagnosis import diagnose
from restante.runtime.operations.error_groups import ErrorGroups, Symptom, is_in_group
from restante.runtime.operations.failure_index import FailureIndex, Filter
from restante.runtime.operations.failures import Selection
from restante.runtime.operations.key_text import key_text, parse_key
from restante.runtime.operations.review import Review
from restante.runtime.operations.root_causes import stranded_by
from restante.runtime.operations.why import Why
from restante.web.console import latest
from tests.support import Customer, Invoice, Line, into_list, shop


def refusing(message):
    if email := getattr(message, "email", None):
        raise Reject(email)


@pytest.fixture
def exchange(harness):
    into_list(app := shop(), before=refusing)
    return harness(app)


def sentences(exchange):
    found = diagnose(exchange._context, "app.py", 20)
    return [
        found.verdict.sentence.removeprefix("shop is running, but "),
        *(each.sentence for each in found.causes.largest),
    ]


def test_errors_are_grouped_by_their_text_and_if_there_are_many_by_their_pattern():
    groups = ErrorGroups()
    texts = (
        ["HTTP 404"] * 3 + ["HTTP 500"] * 2 + [f"Reject: no region: {name}" for name in "abcde"] + ["KeyError: 'zip'"]
    )
    for text in [*texts, *(f"Customer {n} of 'x{n}' is locked" for n in range(7))]:
        groups.add(Symptom("wh", "Order", False, text))
    found = groups.largest_first()
    assert [(each.symptom.error, each.messages) for each in found] == [
        ("Customer … of … is locked", 7),
        ("Reject: no region: …", 5),
        ("HTTP 404", 3),
        ("HTTP 500", 2),
        ("KeyError: 'zip'", 1),
    ]
    assert all(groups.members(each.id) == set(each.members) for each in found) and not groups.members("unknown")
    symptoms = [member for each in found for member in each.members]
    assert all([own for own in symptoms if is_in_group(own, each.id)] == each.members for each in found)


def test_equal_errors_are_one_cause_whose_group_the_index_has_too(exchange):
    exchange.publisher().publish_many([*(Customer(n, "no") for n in range(20)), Customer(20, "other")])
    exchange.publisher().publish_many([*(Invoice(n, n % 2) for n in range(6)), Invoice(6, 99)])
    exchange.drain()
    assert sentences(exchange) == [
        "21 messages have failed and hold 6 more; 1 message waits for a missing parent.",
        "20 Customer messages have failed: Reject: no. They hold 6 messages.",
        "Customer 99 has never arrived and holds 1 message.",
        "Customer 20 has failed: Reject: other.",
    ]
    *_, index = FailureIndex().fill(exchange._context)
    group = diagnose(exchange._context, "app.py", 1).causes.largest[0].group
    assert [each.object_id.key for each in index.matching(Filter(group=group))] == list(range(20))


def test_the_command_that_clears_a_group_takes_no_other_message(exchange):
    exchange.publisher().publish_many(Customer(n, "depot 1" if n < 2 else "depot 12") for n in range(5))
    exchange.drain()
    cause = diagnose(context := exchange._context, "app.py", 2).causes.largest[1]
    assert cause.remedy == f"restante errors app.py retry --group {cause.group}"
    assert [each.key for each in Review(context).failures(Selection(["warehouse"], group=cause.group))] == ["0", "1"]


def test_a_sample_misses_no_failure_and_its_counts_say_so(exchange, monkeypatch):
    monkeypatch.setattr(causes, "SAMPLE", 50)
    exchange.publisher().publish_many(
        [Customer(0, "holds"), Customer(1, "alone"), *(Invoice(n, 0) for n in range(12_345))]
    )
    exchange.drain()
    opening, *found = sentences(exchange)
    assert opening == "2 messages have failed and hold about 12,000 more."
    assert len(found) == 2 and found[1] == "Customer 1 has failed: Reject: alone."


def test_a_parent_that_is_queued_is_not_missing(exchange):
    exchange.publisher().publish(Invoice(1, 7))
    exchange.drain()
    exchange.publisher().publish(Customer(7))
    assert sentences(exchange) == ["shop is running, and all is well, with 1 message on the way."]
    control.pause(exchange._context, Review(exchange._context), ["warehouse"], "Customer")
    assert sentences(exchange)[1:] == ["Customer is paused. It holds 2 messages."]


def test_a_discard_strands_only_those_that_nothing_else_will_release(exchange):
    out, context = exchange.publisher(), exchange._context
    out.publish_many([Customer(1, "no"), Customer(2, "no"), Customer(2), Invoice(1, 1), Invoice(2, 2), Line(1, 1)])
    exchange.drain()
    assert stranded_by(context, [("warehouse", ObjectId.of("Customer", key)) for key in (1, 2)]) == (2, True)
    Review(context).discard(Selection(["warehouse"]))
    exchange.drain()
    assert exchange.counts()["waiting"] == 2


def test_a_parent_that_the_log_does_not_name_may_have_been_discarded(exchange):
    exchange.publisher().publish_many([*(Customer(n, "no") for n in range(150)), *(Invoice(n, n) for n in range(150))])
    exchange.drain()
    Review(exchange._context, "ann").discard(Selection(["warehouse"]))
    texts = {
        Why(exchange._context).about("Customer", [n], ["warehouse"])[0].text.partition(" at ")[0] for n in range(150)
    }
    assert texts == {"is missing: a message of it was discarded by ann", "has never arrived, or was discarded"}


def codec_of(*kinds):
    app, names = Topology("keys"), [f"k{at}" for at in range(len(kinds))]
    app.message(key=tuple(names))(make_dataclass("Row", list(zip(names, kinds))))
    return Codecs(app)["Row"]


TEXTS = st.text("ab ,'\"[](),1=\\é\n", max_size=6)
PARTS = {
    str: TEXTS,
    int: st.integers(),
    bytes: st.binary(max_size=6),
    Any: TEXTS | st.integers() | st.binary(min_size=1, max_size=6),
}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data(), st.lists(st.sampled_from(list(PARTS)), min_size=1, max_size=3))
def test_each_spelling_that_is_shown_of_a_key_finds_it(data, kinds):
    parts = tuple(data.draw(PARTS[kind]) for kind in kinds)
    codec, key = codec_of(*kinds), parts if len(parts) > 1 else parts[0]
    assert key in parse_key(codec, key_text(key)) and key in parse_key(codec, repr(key), is_search=True)


def test_only_a_search_guesses_at_spaces_and_quotes():
    pair, single = codec_of(str, str), codec_of(str)
    assert parse_key(pair, "a, b") == [("a", " b")] and parse_key(pair, "a, b", is_search=True)[1] == ("a", "b")
    assert parse_key(single, "'a'") == ["'a'"] and parse_key(codec_of(int, int), "7, 2") == [(7, 2)]


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([str, Any]), TEXTS | st.sampled_from(["null", "1", "true", '"a"', " a "]))
def test_a_field_that_is_offered_for_editing_reads_back_as_it_was(kind, text):
    field = codec_of(kind).fields["k0"]
    assert json.loads(editing._json_of(field, shown := editing.typed(field, text))) == text and "\n" not in shown


def test_a_slow_look_is_served_in_part_and_then_with_its_age(monkeypatch):
    monkeypatch.setattr(latest, "_PATIENCE", 0.01)
    monkeypatch.setattr(latest, "_REST", 0)
    goes_on, results = threading.Semaphore(0), iter(["first", "second", OSError("third")])

    def look():
        yield "part"
        goes_on.acquire()
        if isinstance(result := next(results), Exception):
            raise result
        yield result

    shared = latest.Latest(look)
    assert shared.get().value == "part"
    goes_on.release()
    shared.wait()
    assert (old := shared.get()).value == "first" and old.age > 0.01  # while the second look is under way
    goes_on.release(2)
    monkeypatch.setattr(latest, "_REST", 10**6)
    shared.renew()  # which does not take a look that began before it
    with pytest.raises(OSError, match="third"):
        shared.get()
