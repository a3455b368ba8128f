"""The objects of a run, as the source, the target and the oracle speak of them."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class Message:
    """Each class has both references. A run declares some of them, and the others stay None."""

    id: int
    version: int  # no two messages of a run have the same
    team: int | None
    user: int | None
    is_shown: bool  # what a route's filter asks


class Team(Message):
    pass


class User(Message):
    pass


class Invite(Message):
    pass


@dataclass
class Notice:
    """The follow-up of a version."""

    version: int


CLASSES = {cls.__name__: cls for cls in (Team, User, Invite)}
PARENT_IN = {"team": "Team", "user": "User"}


class Obj(NamedTuple):
    name: str
    id: int

    @property
    def family(self):
        """References stay inside a family, so trouble in one must leave the other alone."""
        return self.id % 2

    def __repr__(self):
        return f"{self.name} {self.id}"


class Row(NamedTuple):
    version: int = 0
    team: int | None = None
    user: int | None = None
    is_shown: bool = True

    def __repr__(self):
        references = [f"{field}={key}" for field in PARENT_IN if (key := getattr(self, field)) is not None]
        return " ".join([f"v{self.version}", *references, *([] if self.is_shown else ["hidden"])])


class Change(NamedTuple):
    obj: Obj
    row: Row | None  # None is a delete

    def __repr__(self):
        return f"{self.obj} {self.row}" if self.row else f"delete {self.obj}"


class Event(NamedTuple):
    """A change as it is published."""

    change: Change
    version: int | None  # of a delete too, if classes have version=

    def __repr__(self):
        return f"{self.change}" if self.change.row or not self.version else f"{self.change} v{self.version}"


def parents_of(obj, row):
    """An object is not counted as its own parent."""
    if row is None:
        return []
    named = [Obj(name, key) for field, name in PARENT_IN.items() if (key := getattr(row, field)) is not None]
    return [parent for parent in named if parent != obj]


def children_in(rows, parent):
    return [obj for obj, row in rows.items() if parent in parents_of(obj, row)]


def is_poison(obj, row):
    """Whether the target refuses this version while it is poisoned."""
    return obj.family == 1 and row.version % 5 == 0
