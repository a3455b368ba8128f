"""What `why` finds: where one object stands, or what holds many up."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from restante.runtime.faults.text import counted
from restante.runtime.messages.frames import Key
from restante.runtime.messages.object_ids import ObjectId
from restante.runtime.operations.key_text import key_text
from restante.topology.app import Topology


@dataclass
class Finding:
    """Where one object stands at one receiver, or at its source. A root cause may also stand for many, or for none."""

    place: str  # the receiver or the source
    name: str
    key: str | None  # None unless it is about one object
    title: str
    state: str  # a message's state, that of a `Fate` or a `Standstill`, or "missing", "unknown" or "registered"
    text: str  # completes a sentence that begins with the title
    remedy: str = ""
    holds: int = 0  # other messages
    is_exact: bool = True
    group: str = ""  # the id of the `ErrorGroup` that it stands for
    chain: list["Finding"] = field(default_factory=list)  # what it waits for, down to the root

    @property
    def sentence(self) -> str:
        text = f"{self.title} {self.text}".rstrip(".")
        held = counted(self.holds, "message", is_exact=self.is_exact)
        if not self.holds:
            return f"{text}."
        is_plain = self.state == "missing" and ":" not in self.text
        return (
            f"{text} and holds {held}." if is_plain else f"{text}. {'They hold' if self.group else 'It holds'} {held}."
        )

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "sentence": self.sentence, "chain": [link.as_json() for link in self.chain]}


def finding_of(endpoint: str, object_id: ObjectId, state: str = "", text: str = "") -> Finding:
    return Finding(endpoint, object_id.name, key_text(object_id.key), object_id.title, state, text)


def object_arguments(name: str, key: Key, options: Sequence[str] = ()) -> str:
    """For a command line that an operator can paste."""
    words = [name, key_text(key)]
    return shlex.join([*options, *["--"] * any(word.startswith("-") for word in words), *words])


def app_arguments(app: Topology, app_name: str) -> str:
    """What names this node in such a command."""
    return shlex.join([app_name, *["--node", app.node] * bool(app.node)])
