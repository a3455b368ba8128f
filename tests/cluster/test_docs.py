"""Runs the manual's examples, and checks its links.

A Python block is the file that its title names, or is appended to it if the title ends in ", continued". A console
block is commands, each followed by what it prints, where "..." stands for any text within a line. The tutorial shows
the whole output of each command, and the other pages may show a part.
"""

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


def tidied(output):
    """Drops blank lines and the padding of columns, whose widths depend on values that vary."""
    return "\n".join(" ".join(line.split()) for line in output.splitlines() if line.strip())


def anchors(page):
    """The anchor that GitHub makes of each heading."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(python|console)", page.read_text())], ids=lambda page: page.name
)
def test_the_examples_of_a_page_print_what_it_shows(page):
    environment = {**os.environ, "PATH": f"{Path(RESTANTE).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(command):
        done = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment, timeout=120)
        assert done.returncode in (0, 3), done.stdout + done.stderr
        return tidied(done.stdout)

    matches = re.fullmatch if page.name == "tutorial.md" else re.search
    for kind, title, text in re.findall(
        r"^```(python|console)(.*?)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    ):
        if kind == "python":
            name, continued = re.fullmatch(r' title="(.*\.py)(, continued)?"', title).groups()
            with open(name, "a" if continued else "w") as file:
                file.write(text)
            if name == "app.py":
                run("python -c 'import app'")
            continue
        for command, _, shown in (part.partition("\n") for part in f"\n{text}".split("\n$ ")[1:]):
            printed = run(command)
            assert matches(".*".join(map(re.escape, tidied(shown).split("..."))), printed), f"$ {command}\n{printed}"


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
        assert path.exists(), target
        assert not anchor or anchors(path).count(anchor) == 1, f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    linked = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert {ROOT / target for target in linked} == set(PAGES) - {ROOT / "README.md"}
