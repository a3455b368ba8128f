"""Runs the manual. A Python block is the file that its title names; a console block is commands and their output."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import typer

import restante as package
from restante.cli.main import cli
from tests.support import RESTANTE, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(python|console)", page.read_text())], ids=lambda page: page.name
)
def test_the_examples_of_a_page_print_what_it_shows(page):
    environment = {**os.environ, "PATH": f"{Path(RESTANTE).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(command):
        done = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment, timeout=120)
        assert done.returncode in (0, 3), done.stdout + done.stderr
        return " ".join(done.stdout.split())

    for kind, title, text in re.findall(
        r"^```(python|console)(.*?)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    ):
        if kind == "python":
            Path(name := re.fullmatch(r' title="(.*)\.py"', title)[1]).with_suffix(".py").write_text(text)
            if name == "app":
                run("python -c 'import app'")
            continue
        for command, _, shown in (part.partition("\n") for part in f"\n{text}".split("\n$ ")[1:]):
            assert " ".join(shown.split()) in run(command)


def test_every_public_name_and_command_is_in_the_manual():
    commands = typer.main.get_command(cli).commands
    assert [name for name in package.__all__ if not re.search(rf"\b{name}\b", MANUAL)] == []
    assert [name for name in commands if f"restante {name}" not in MANUAL] == []
    for name, rest in re.findall(r"(?:`|^|\$ )restante (\w+)([^`\n]*)", MANUAL, re.MULTILINE):
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https:)(.*?)\)", page.read_text())):
        path = page.parent / (target or page.name)
        assert path.exists() and (not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower())
