"""Only the registry and a database's own folder name that database."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from restante.connectors.sql.dialect import Dialect, dialect_of
from restante.topology.databases import REGISTRY, load_dialect, parse_database
from tests.support import ROOT

# Its name, its drivers, its catalogue, and the types and commands that only it has.
WORDS = {
    "sqlite": r"sqlite|pragma|affinity|autoincrement|_rowid_",
    "postgres": r"postgres|psycopg|pg8000|\bpg_|regclass|search_path|nextval"
    r"|\b(int[248]|float[48]|bytea|bpchar|citext|jsonb|timestamptz)\b",
}
REGISTRY_FILE = Path("topology/databases.py")


def prose(tree):
    """Docstrings and help texts, which may give a database as an example."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            yield node.value
        elif isinstance(node, ast.keyword) and node.arg == "help":
            yield from ast.walk(node.value)


def mentions(source, words):
    """The identifiers, imported modules and strings that have one of the words."""
    tree = ast.parse(source)
    skipped = set(prose(tree))
    values = (value for node in ast.walk(tree) if node not in skipped for _, value in ast.iter_fields(node))
    return [value for value in values if isinstance(value, str) and re.search(words, value, re.IGNORECASE)]


def test_every_registered_database_is_scanned_for():
    assert {each.folder.rpartition(".")[2] for each in REGISTRY.values()} == WORDS.keys()


@pytest.mark.parametrize("folder", WORDS)
def test_no_code_outside_its_folder_names_a_database(folder):
    tops = ("actors", "connectors", "facade", "runtime", "topology")
    paths = [path.relative_to(ROOT) for top in tops for path in (ROOT / top).rglob("*.py")]
    found = {str(path): named for path in paths if (named := mentions((ROOT / path).read_text(), WORDS[folder]))}
    own = {name for name in found if name.startswith(f"connectors/sql/{folder}/")}
    assert own and found.pop(str(REGISTRY_FILE))
    assert {name: named for name, named in found.items() if name not in own} == {}


@pytest.mark.parametrize(
    "planted",
    [
        "import sqlite3",
        "from a.sqlite import b",
        "from a import SQLITE as other",
        "db.is_sqlite",
        "def f(sqlite): pass",
        "class SqliteThing: pass",
        "kind == 'sqlite'",
        "run(f'PRAGMA {name}')",
    ],
)
def test_the_scan_finds_a_planted_name(planted):
    assert mentions(planted, WORDS["sqlite"])


def test_the_scan_passes_over_comments_docstrings_and_help():
    assert not mentions('"""SQLite."""\nOption(help="As in SQLite.")  # SQLite', WORDS["sqlite"])


@pytest.mark.parametrize("name", REGISTRY)
def test_each_scheme_leads_to_a_whole_dialect(name):
    assert isinstance(load_dialect(name), Dialect)
    for scheme in REGISTRY[name].schemes:
        database = parse_database(f"{scheme}+driver:///shop")
        assert database.dialect == name and dialect_of(database) is load_dialect(name)


def test_a_publisher_needs_neither_the_driver_nor_the_clusters_half_of_a_folder():
    script = """if True:
        import sys
        from restante import Publisher
        from restante.runtime.ports.outbox import open_outbox
        from restante.topology.databases import parse_database
        assert not [name for name in sys.modules if name.startswith("restante.connectors")]
        open_outbox(parse_database("postgresql:///shop"), "shop/erp")
        print(sorted({"psycopg", "sqlglot", "sqlite3", "restante.connectors.sql.reader"} & sys.modules.keys()))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
