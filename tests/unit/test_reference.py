"""Keeps docs/reference.md and the public interface equal, in both directions.

An entry of the reference is a code span in a heading, or in the first cell of a table's row. An entry such as `rate=`
or `--drain` is an option of the last call or command above it.
"""

import enum
import inspect
import re
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
import typer

import restante
from restante import django, testing
from restante.cli import operating, scheduling
from restante.cli.main import cli
from restante.topology.receivers import Receiver
from restante.topology.sources import Source
from tests.support import ROOT

PUBLIC = {name: getattr(module, name) for module in (restante, testing, django) for name in module.__all__}
OWNERS = {  # by what the reference calls an instance
    "app": restante.Topology,
    "source": Source,
    "receiver": Receiver,
    "ctx": restante.Context,
    "publisher": restante.Publisher,
    "cluster": restante.Cluster,
    "harness": testing.Harness,
    "Delivery": restante.Delivery,
}
INTERNAL = {  # members that have no underscore because Restante's other modules use them
    "app": "at endpoints framework_databases message_class nodes endpoint_names routes_of source_named",
    "source": "feed_names file_options formed webhooks",
    "receiver": "calls_at_once handled is_concurrent keeps_receipts policy_for workers",
    "publisher": "accept accept_all accept_received call_for call_for_keys call_to_cancel chunker commit due_time "
    "publish_stream scratch_folder unopened within write_async",
    "Delivery": "may_lose",
}
COMMANDS = typer.main.get_command(cli).commands


@dataclass
class Reference:
    # For each name, its parameters, each with the default that is shown as code, or None.
    names: dict[str, dict[str, str | None]] = field(default_factory=dict)
    commands: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # with their options
    variables: set[str] = field(default_factory=set)
    verbs: dict[str, list[str]] = field(default_factory=dict)  # by command


def spans(text):
    return re.findall(r"`(.+?)`", text)


@pytest.fixture(scope="module")
def reference():
    found, parameters, command = Reference(), None, None
    for line in (ROOT / "docs/reference.md").read_text().splitlines():
        if line.startswith("#"):
            first, second, parameters, command = line, "", None, None
        elif line.startswith("| "):
            first, second = line.split(" | ")[:2]
        else:
            continue
        for entry in spans(first):
            if entry.startswith("restante "):
                command = entry.split()[1]
                found.commands.setdefault(command, set())
                if command in ("errors", "scheduled"):
                    found.verbs[command] = re.search(r"\[(.*?)\]", entry)[1].split("\\|")
            elif entry.startswith("-"):
                for name in [command] if command else spans(second):  # a shared option lists its commands
                    found.commands[name].add(entry.split()[0])
            elif re.match("(RESTANTE|NATS)_", entry):
                found.variables.add(entry.partition("<")[0])
            elif entry.endswith("="):
                default = re.fullmatch(r"`([^`]+)`", second)
                parameters[entry[:-1]] = default and default[1]
            else:
                name, arguments = re.fullmatch(r"@?([\w.]+)(?:\((.*)\))?", entry).groups("")
                assert name not in found.names, f"{name} has two entries"
                parameters = found.names[name] = {
                    parameter: default or None for parameter, default in re.findall(r"(\w+)(?:=([^,]+))?", arguments)
                }
    return found


def members():
    for prefix, owner in OWNERS.items():
        for name, value in inspect.getmembers(owner):
            is_member = inspect.isroutine(value) or isinstance(value, property | enum.Enum)
            if is_member and not name.startswith("_") and name not in INTERNAL.get(prefix, "").split():
                yield f"{prefix}.{name}", value


INTERFACE = {**PUBLIC, **dict(members())}


def parameters_of(value):
    """Empty for what users do not call, and for an exception that takes only its text."""
    has_arguments = inspect.isfunction(value) or value in (
        restante.AsyncPublisher,
        restante.Cluster,
        restante.Defer,
        restante.Deletion,
        restante.MissingParent,
        restante.Publisher,
        restante.Ref,
        restante.Retry,
        restante.Topology,
        restante.Unavailable,
        restante.Webhooks,
        testing.Harness,
        django.Django,
    )
    if not has_arguments or value is Receiver.lifespan:  # that decorator takes only the function below it
        return {}
    return {name: each for name, each in inspect.signature(value).parameters.items() if name != "self"}


def test_the_public_names_are_these():
    assert restante.__all__ == [
        "AsyncPublisher",
        "Cluster",
        "Context",
        "DELETED",
        "Defer",
        "Deletion",
        "Delivery",
        "Headers",
        "InvalidMessage",
        "MissingParent",
        "Publisher",
        "Ref",
        "Reject",
        "RestanteError",
        "Retry",
        "StoreFull",
        "Topology",
        "TopologyError",
        "Unavailable",
        "Webhooks",
        "from_json",
        "parse_json",
    ]
    assert testing.__all__ == ["Harness"]


def test_the_reference_has_each_public_name_and_member_and_no_other(reference):
    assert set(reference.names) == set(INTERFACE), "Add an entry to the reference, or the member to INTERNAL."


@pytest.mark.parametrize("name", INTERFACE)
def test_the_reference_has_each_parameter_and_its_true_default(reference, name):
    parameters, shown = parameters_of(INTERFACE[name]), reference.names[name]
    assert set(shown) == set(parameters)
    defaults = {parameter: eval(code) for parameter, code in shown.items() if code}
    assert defaults == {parameter: parameters[parameter].default for parameter in defaults}


def test_the_reference_has_each_command_with_its_options_and_no_other(reference):
    assert reference.commands == {
        name: {option for parameter in command.params for option in parameter.opts if option.startswith("-")}
        for name, command in COMMANDS.items()
    }
    assert reference.verbs == {"errors": list(operating.Verb), "scheduled": list(scheduling.Verb)}


def test_the_reference_has_each_environment_variable_and_no_other(reference):
    folders = ("actors", "connectors", "facade", "runtime", "topology")
    source = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    assert reference.variables == set(re.findall(r'"((?:RESTANTE|NATS)_[A-Z_]+)', source))
