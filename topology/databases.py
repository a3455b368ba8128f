"""Database URLs, and the registry of the databases that Restante supports.

Only the registry and a database's own folder name that database. All other code asks its dialect. Only `location` and
`url` of a `Database` hold a password, and they are never shown.
"""

import importlib
import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from restante.topology.errors import TopologyError


class Registration(NamedTuple):
    schemes: tuple[str, ...]
    url_form: str  # for help and errors
    folder: str  # whose module `dialect` has a `DIALECT`
    driver: str  # the module that a cluster needs in order to connect
    extra: str  # that installs the driver


REGISTRY = {
    "sqlite": Registration(("sqlite",), "sqlite:///FILE", "restante.connectors.sql.sqlite", "sqlite3", ""),
    "postgresql": Registration(
        ("postgresql", "postgres"),
        "postgresql://USER:PASSWORD@HOST/DATABASE",
        "restante.connectors.sql.postgres",
        "psycopg",
        "postgres",
    ),
}
URL_FORMS = " or ".join(each.url_form for each in REGISTRY.values())


class BaseDialect(ABC):
    """The part of a dialect that declaring a topology needs. `connectors.sql.dialect.Dialect` is the whole."""

    is_file: bool  # a database is the file at its `location`, which `sync --create` may make
    has_one_writer: bool  # a transaction that writes keeps all other writers waiting
    has_schemas: bool  # a database holds several namespaces of tables
    has_async_driver = False  # an `async def` handler can await its statements

    @abstractmethod
    def parse_url(self, name: str, rest: str, schema: str | None) -> "Database":
        """`name` is the dialect's in the registry, and `rest` is what follows `://`. Raises TopologyError."""


@cache
def load_dialect(name: str) -> BaseDialect:
    """Imports a database's folder on first use. That does not import its driver, which may not be installed."""
    dialect: BaseDialect = importlib.import_module(f"{REGISTRY[name].folder}.dialect").DIALECT
    return dialect


class Framework(ABC):
    """What `database=` takes in place of a URL: a database to which an application's framework has connections."""

    @abstractmethod
    def database(self) -> "Database":
        """As the framework's settings are now. Its test runner changes them."""

    @abstractmethod
    def check(self, declared: "Database") -> None:
        """Raises UsageError if an exchange that started now would not work on the data that this program sees."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[object]:
        """Gives a connection for `db=`, inside this thread's transaction, or inside a new one if there is none."""

    @abstractmethod
    def recover(self) -> None:
        """Between calls of users' code: closes this thread's connections that are broken, so they open again."""

    @abstractmethod
    def disconnect(self) -> None:
        """Closes this thread's connections, before a fork."""


@dataclass(frozen=True)
class Database:
    dialect: str  # its name in the registry
    location: str = field(repr=False)  # what the driver opens
    url: str = field(repr=False)  # what `parse_database` would make this from
    shown: str  # a URL of the same database, without the password
    schema: str = ""
    all_schemas: bool = False  # for a sync; a table outside the default schema is then called schema.table
    framework: Framework | None = field(default=None, compare=False)  # whose settings describe it

    def __str__(self) -> str:
        return self.shown

    @property
    def has_schemas(self) -> bool:
        return load_dialect(self.dialect).has_schemas

    @property
    def has_one_writer(self) -> bool:
        return load_dialect(self.dialect).has_one_writer

    @property
    def is_file(self) -> bool:
        return load_dialect(self.dialect).is_file

    @property
    def has_async_driver(self) -> bool:
        return load_dialect(self.dialect).has_async_driver

    def current(self) -> "Database":
        return self.framework.database() if self.framework else self

    def is_missing_file(self) -> bool:
        return self.is_file and not os.path.exists(self.location)


def quote(name: str) -> str:
    """An identifier as standard SQL writes it."""
    return '"' + name.replace('"', '""') + '"'


def parse_database(url: object, schema: str | None = None) -> Database:
    """A scheme may name a driver after a `+`, as SQLAlchemy's do. That part is ignored."""
    if isinstance(url, Framework):
        return url.database()
    text = url if isinstance(url, str) else ""
    scheme, separator, rest = text.partition("://")
    for name, registration in REGISTRY.items():
        if separator and scheme.partition("+")[0] in registration.schemes:
            return load_dialect(name).parse_url(name, rest, schema)
    # The rest of an unknown URL may hold a password in any position.
    problem = f"has the scheme {scheme!r}" if separator and scheme.replace("+", "").isalnum() else "has no scheme"
    raise TopologyError(f"The database URL {problem}; write {URL_FORMS}.")
