"""Restante as it is installed outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.test_sync import AWKWARD, contents
from tests.conftest import lacking
from tests.support import ROOT, Db


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_syncs_beside_a_users_own_topology_module(new_db, way):
    if not shutil.which("uv"):
        lacking("uv is not installed")
    for name in ("actors", "connectors", "facade", "runtime", "topology"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    if way == "wheel":
        run("uv", "build", "--wheel", "source")
        (package,) = Path("source/dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
            run("git", *command.split(), cwd="source")
        package = f"git+{Path('source').absolute().as_uri()}"
    run("uv", "venv", "--python", sys.executable, "venv")
    run("uv", "pip", "install", "--python", "venv/bin/python", package)
    shutil.rmtree("source")
    Path("topology.py").write_text("raise SystemExit('the wrong topology was imported')")
    source = new_db("sqlite", AWKWARD)
    assert "Console: " in run("venv/bin/restante", "sync", source.url, "sqlite:///copy.db", "--create", "--http", "0")
    assert contents(Db("sqlite:///copy.db")) == contents(source)
    refusal = subprocess.run(
        ["venv/bin/restante", "sync", "postgresql://db/x", source.url], capture_output=True, text=True
    )
    assert "the extra `postgres`" in refusal.stderr
