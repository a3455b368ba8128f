"""A Django project on the databases of one test, and an exchange for it."""

from types import SimpleNamespace
from urllib.parse import urlsplit

import django
import pytest
from django.conf import settings
from django.db import (
    connections,
)

from restante import Retry, Topology
from restante.django import Django
from tests.support import Customer

ONCE = Retry(attempts=1)
on_postgres = pytest.mark.parametrize("kind", ["postgres"])
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


def settings_of(db):
    if db.is_sqlite:
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": db.path}
    url = urlsplit(db.url)
    place = {"NAME": url.path[1:], "USER": url.username, "PASSWORD": url.password, "HOST": url.hostname}
    return {"ENGINE": "django.db.backends.postgresql", "PORT": url.port, **place}


@pytest.fixture
def project(kind, new_db, stack):
    """Django, with the aliases "default", of this kind, and "other"."""
    if not settings.configured:
        settings.configure(
            INSTALLED_APPS=["tests.depot"],
            DEFAULT_AUTO_FIELD="django.db.models.AutoField",
            TIME_ZONE="America/New_York",
            LOGGING_CONFIG=None,
        )
        django.setup()
    from tests.depot.models import Entry, Party

    def forget_connections():
        for each in connections.all(initialized_only=True):
            each.close()
            del connections[each.alias]

    def use(db, **more):
        forget_connections()
        databases = {"default": {**settings_of(db), **more}, "other": settings_of(other)}
        connections.settings = connections.configure_settings(databases)

    def migrate(alias="default"):
        with connections[alias].schema_editor() as editor:
            editor.create_model(Party)
            editor.create_model(Entry)

    other, db = new_db(), new_db(kind)
    stack.callback(forget_connections)
    use(db)
    migrate()
    migrate("other")

    def numbers():
        return db.column("SELECT number FROM depot_entry ORDER BY number")

    return SimpleNamespace(db=db, other=other, use=use, migrate=migrate, numbers=numbers, Entry=Entry, Party=Party)


def exchange(handle, source=None, database=None, retry=ONCE, **options):
    app = Topology("shop")
    app.message(key="id")(Customer)
    receiver = app.receiver("wh", database=database or Django(), retry=retry, workers=1, **options)
    receiver.handler(Customer)(handle)
    app.route(app.source("erp", database=source), receiver)
    return app


def delivered(test, *ids):
    """The error of each message that has failed, by its key."""
    test.publisher().publish_many(map(Customer, ids))
    test.drain()
    return {int(failure.object_id.title.split()[-1]): failure.error for failure in test.failures()}


def drop_connections(db):
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    db(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {others}")
