from contextlib import closing

import pytest

from tests import servers
from tests.brokers import listening
from tests.conformance.subjects import BROKERS
from tests.conftest import serving
from tests.support import app_file


@pytest.fixture(scope="session")
def rabbitmq():
    yield from serving(servers.RabbitMq)


@pytest.fixture(params=list(dict.fromkeys(adapter.kind for adapter in BROKERS)))
def broker(request):
    """An empty queue on each kind of broker. The adapter for a broker's usual queue is named after its kind."""
    (adapter,) = [adapter for adapter in BROKERS if adapter.name == request.param]
    return adapter.new_queue(request.getfixturevalue)


@pytest.fixture
def deploy(broker, new_db):
    """Writes a topology that listens to `broker`. Returns its file, itself and its receiver's database."""
    db = new_db("sqlite", "CREATE TABLE charges (id int, amount text)")
    return lambda *more, **options: (*app_file(listening, broker.url, broker.queue, db.url, options, *more), db)


@pytest.fixture
def way(request, stack):
    """Takes its parameters from `subjects.ways_in`."""
    return stack.enter_context(closing(request.param(request.getfixturevalue)))
