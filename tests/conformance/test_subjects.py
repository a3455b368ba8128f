"""No database or broker is left out of the conformance suite."""

from restante.topology import brokers
from restante.topology.databases import REGISTRY, parse_database
from tests.conformance.subjects import BROKERS, DATABASES, databases


def test_every_registered_database_has_an_adapter():
    assert {adapter.name for adapter in DATABASES} == set(REGISTRY)


def test_every_kind_of_broker_has_an_adapter_of_its_own_name():
    assert {adapter.kind for adapter in BROKERS if adapter.name == adapter.kind} == set(brokers._KINDS.values())


@databases()
def test_an_adapter_makes_the_database_that_it_names(new_db, database):
    assert parse_database(new_db(database.kind).url).dialect == database.name
