"""PostgreSQL's URLs. They are libpq's, and may also name a schema with `?schema=`."""

import re
from collections.abc import Mapping
from urllib.parse import parse_qs, parse_qsl, urlencode, urlsplit
from urllib.parse import quote as escape

from restante.topology.databases import Database
from restante.topology.errors import TopologyError

# Gives where the search_path was set, and whether the schema that it leads to depends on the role.
PATH_ORIGIN = r"""
SELECT source, current_schema() = current_user OR EXISTS (
    SELECT FROM pg_namespace WHERE NOT has_schema_privilege(oid, 'USAGE')
    AND quote_ident(nspname) = ANY (regexp_split_to_array(setting, '\s*,\s*')))
FROM pg_settings WHERE name = 'search_path'"""
# What psycopg's `connect` takes for itself, and does not hand to libpq.
_DRIVERS_OWN = {"autocommit", "context", "cursor_factory", "prepare_threshold", "row_factory"}


def parse(dialect: str, rest: str, schema: str | None) -> Database:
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
    return Database(dialect, spelled(credentials, options), spelled(credentials, options | named), shown, schema)


def from_parameters(dialect: str, parameters: Mapping[str, object], role: str | None) -> Database:
    """The database that psycopg connects to with these keyword arguments, in a role that it then takes on."""
    given = {name: str(value) for name, value in parameters.items() if name not in _DRIVERS_OWN and value is not None}
    if role:
        word = re.sub(r"[\s\\]", r"\\\g<0>", role)
        given["options"] = f"{given.get('options', '')} -c role={word}".lstrip()
    name = escape(given.pop("dbname", ""), safe="")
    return parse(dialect, f"/{name}?{urlencode(given, quote_via=escape)}", None)


def depends_on_environment(database: Database, path_source: str, depends_on_role: bool) -> bool:
    """Whether the URL may lead a program with other PG variables to another schema. Takes the row of PATH_ORIGIN."""
    url = urlsplit(database.shown)
    given = parse_qs(url.query)
    if database.schema:
        return False
    if path_source == "client" and "options" not in given:
        return True
    return bool(path_source in ("user", "database user") or depends_on_role) and not (url.username or "user" in given)
