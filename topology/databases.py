"""Database URLs. Only `location` and `url` hold a password, and they are never shown."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlencode
from urllib.parse import quote as escape

from restante.topology.errors import TopologyError

SQLITE, POSTGRES = "sqlite", "postgresql"
_FORMS = "sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE"


@dataclass(frozen=True)
class Database:
    dialect: str
    location: str = field(repr=False)  # what the driver opens
    url: str = field(repr=False)  # what `parse_database` would make this from
    shown: str  # a URL of the same database, without the password
    schema: str = ""
    all_schemas: bool = False  # for a sync; a table outside `public` is then called schema.table

    def __str__(self) -> str:
        return self.shown

    def is_at(self, path: str) -> bool:
        return os.path.exists(path) and os.path.exists(self.location) and os.path.samefile(path, self.location)


def quote(name: str) -> str:
    """An identifier as SQL writes it."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """A text as PostgreSQL writes it."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def parse_database(url: object, schema: str | None = None) -> Database:
    """A PostgreSQL URL is libpq's, and may name a schema with `?schema=`."""
    text = url if isinstance(url, str) else ""
    scheme, separator, rest = text.partition("://")
    dialect = scheme.partition("+")[0] if separator else ""
    if dialect == SQLITE:
        if not rest.startswith("/") or rest in ("/", "/:memory:"):
            raise TopologyError("A SQLite URL must name a file: sqlite:///relative.db or sqlite:////absolute.db.")
        if schema:
            raise TopologyError(f"A SQLite database has no schema {schema!r}; leave that option out.")
        path = os.path.abspath(os.path.expanduser(rest[1:]))
        return Database(SQLITE, path, f"sqlite:///{path}", f"sqlite:///{path}")
    if dialect in (POSTGRES, "postgres"):
        return _postgres(rest, schema)
    # The rest of an unknown URL may hold a password in any position.
    problem = f"has the scheme {scheme!r}" if separator and scheme.replace("+", "").isalnum() else "has no scheme"
    raise TopologyError(f"The database URL {problem}; write {_FORMS}.")


def _postgres(rest: str, schema: str | None) -> Database:
    credentials, at, address = rest.rpartition("@")
    if any(mark in credentials for mark in "@/?# "):
        raise TopologyError("The PostgreSQL URL has '@', '/', '?', '#' or a space in its credentials; write it as %XX.")
    if re.search("%(?![0-9A-Fa-f]{2})|%00", credentials):  # libpq's own error would quote the password
        raise TopologyError("The PostgreSQL URL has a bare '%' in its credentials; write it as %25.")
    address, _, query = address.partition("?")
    options = dict(parse_qsl(query))
    schema = schema or options.get("schema", "")
    options.pop("schema", None)

    def spelled(user: str, settings: dict[str, str]) -> str:
        return f"postgresql://{user}{at}{address}" + (f"?{urlencode(settings, quote_via=escape)}" if settings else "")

    public = {name: value for name, value in options.items() if "password" not in name}
    named = {"schema": schema} if schema else {}
    shown = spelled(credentials.partition(":")[0], public | named)
    return Database(POSTGRES, spelled(credentials, options), spelled(credentials, options | named), shown, schema)
