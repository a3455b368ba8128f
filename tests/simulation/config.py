"""What a seed decides before its run starts: which features are mixed, and the settings that go with them."""

from random import Random
from typing import NamedTuple

from restante import Delivery
from tests.simulation.model import CLASSES, PARENT_IN, Obj


class Feature(NamedTuple):
    odds: float
    meaning: str
    needs: tuple[str, ...] = ()  # only features that are listed above it
    excludes: tuple[str, ...] = ()


_NOT_FETCHED = (  # the oracle of a run that fetches knows nothing of these
    *("restore", "rush", "shuffled", "stale", "late_filter", "poison", "children_first"),
    *("follow_ups", "scribbling", "weak_promise", "old_rows"),
)
_NOT_SCHEDULED = (  # a run that schedules has classes of its own, to which these mean nothing
    *("fetching", "tables", "async", "batches", "weak_promise", "latest_wins", "diamond", "tree", "loop", "deletes"),
    *("children_first", "old_rows", "filter", "split_sources", "shared_scope", "source_scope", "formers"),
    *("follow_ups", "scribbling", "poison", "dead_receiver", "rush", "versions"),
)

FEATURES = {
    "fetching": Feature(0.15, "the receiver starts late, and asks for the parents it lacks", excludes=_NOT_FETCHED),
    "scheduling": Feature(0.12, "messages are scheduled and cancelled, beside a calendar", excludes=_NOT_SCHEDULED),
    "sql_outbox": Feature(0.3, "the publisher schedules in transactions", needs=("scheduling",), excludes=("restore",)),
    "database": Feature(0.7, "the receiver has a database, with foreign keys"),
    "tables": Feature(0.7, "some or all classes go to table()", needs=("database",)),
    "async": Feature(0.3, "some handlers are async", excludes=("database",)),
    "batches": Feature(0.3, "some handlers take lists"),
    "weak_promise": Feature(0.3, "handlers have another promise than effectively once"),
    "latest_wins": Feature(0.55, "some classes may skip versions"),
    "priorities": Feature(0.6, "classes differ in priority"),
    "diamond": Feature(0.6, "an invite refers to a team as well as to a user"),
    "tree": Feature(0.25, "a team refers to another"),
    "loop": Feature(0.12, "a team refers to a user, who refers to a team"),
    "deletes": Feature(0.75, "objects are deleted, and made again"),
    "parent_first": Feature(0.3, "a delete is named before those of the children", needs=("deletes",)),
    "children_first": Feature(0.7, "children are published before their parents", excludes=("deletes",)),
    "old_rows": Feature(0.2, "the target has rows from before"),
    "filter": Feature(0.22, "objects leave and enter the route's filter"),
    "late_filter": Feature(0.3, "the filter is added at a restart", needs=("filter",)),
    "split_sources": Feature(0.12, "each class comes from one of two sources"),
    "shared_scope": Feature(0.12, "two sources change the same objects", excludes=("split_sources",)),
    "source_scope": Feature(0.2, "two sources use the same keys", excludes=("tables", "split_sources", "shared_scope")),
    "formers": Feature(0.15, "some classes are registered, and formed later", excludes=("shared_scope",)),
    "follow_ups": Feature(0.3, "handlers publish to a second receiver"),
    "scribbling": Feature(0.3, "handlers change the message that they are given"),
    "link": Feature(0.12, "the receiver is on another node"),
    "kills": Feature(0.55, "workers are killed"),
    "lost_bells": Feature(0.25, "rings of bells are lost"),
    "errors": Feature(0.75, "the target has passing faults"),
    "poison": Feature(0.3, "the target refuses some versions of one family until it is mended"),
    "dead_receiver": Feature(0.08, "another receiver is away for good"),
    "clock_steps": Feature(0.25, "clocks are set back and forward"),
    "restore": Feature(0.15, "a backup is restored", excludes=("late_filter",)),
    "slow_calls": Feature(0.25, "a call takes so long that the rest of its batch goes to other workers"),
    "rush": Feature(
        0.2,
        "at the end, urgent messages meet a backlog",
        excludes=("tables", "async", "batches", "formers", "restore"),
    ),
    "versions": Feature(0.3, "classes have version=, and old events come again", excludes=("restore", "rush")),
    "states": Feature(0.5, "messages count as read from tables, so stranded ones give way", needs=("fetching",)),
    "shuffled": Feature(0.5, "events come in any order", needs=("versions",), excludes=("formers", "late_filter")),
    "stale": Feature(0.8, "events come that are older than the old rows", needs=("versions", "old_rows", "tables")),
    "cleaning": Feature(0.25, "the stores are cleaned and rewritten while messages flow"),
    "forgetting": Feature(
        0.2,
        "at a restart, each invite that can be is forgotten",
        excludes=("fetching", "scheduling", "restore", "filter", "versions", "poison"),
    ),
}
# These are drawn by luck of their own, so that a seed without them keeps its story.
APART = ("fetching", "states", "scheduling", "sql_outbox", "versions", "shuffled", "stale", "cleaning", "forgetting")
SOURCES = ("north", "south")
_ACTIONS = ("CASCADE", "CASCADE", "RESTRICT", "SET NULL", "NO ACTION")
_WEAK = (Delivery.AT_LEAST_ONCE, Delivery.AT_LEAST_ONCE, Delivery.AT_MOST_ONCE, Delivery.UNACKNOWLEDGED)


def _clash(name, others):
    return any(other in FEATURES[name].excludes or name in FEATURES[other].excludes for other in others)


def _features(seed, random, wanted, unwanted):
    wanted = set(wanted)
    for name in reversed(FEATURES):
        wanted.update(FEATURES[name].needs if name in wanted else ())
    unwanted = {*unwanted, *(name for name in FEATURES if _clash(name, wanted))}
    chosen = []
    for name, feature in FEATURES.items():
        is_drawn = (Random(f"{name} {seed}") if name in APART else random).random() < feature.odds or name in wanted
        fits = set(feature.needs) <= set(chosen) and not _clash(name, chosen)
        if is_drawn and fits and name not in unwanted:
            chosen.append(name)
    return chosen


class Config:
    """`"filter" in config` says whether a feature is on."""

    def __init__(self, seed, wanted=(), unwanted=()):
        random = Random(f"config {seed}")
        self.features = _features(seed, random, wanted, unwanted)

        def some_classes(feature, among=CLASSES):
            drawn = random.sample(list(CLASSES), random.choice((1, 1, 2, 3)))
            return [name for name in among if name in drawn and feature in self]

        self.tables = some_classes("tables")
        self.handled = [name for name in CLASSES if name not in self.tables]
        self.latest_wins = some_classes("latest_wins", self.handled)
        self.asynchronous = some_classes("async")
        self.batched = some_classes("batches", self.handled)
        self.filtered = some_classes("filter")
        self.formed = some_classes("formers")
        self.from_south = some_classes("split_sources")[:2]
        optional = {"diamond": ("Invite", "team"), "tree": ("Team", "team"), "loop": ("Team", "user")}
        links = [("User", "team"), ("Invite", "user"), *(link for name, link in optional.items() if name in self)]
        self.on_delete = {link: random.choice(_ACTIONS) for link in links}
        self.priority = {name: random.choice((2, 5, 9)) if "priorities" in self else 5 for name in CLASSES}
        self.delivery = random.choice(_WEAK) if "weak_promise" in self and self.handled else Delivery.EFFECTIVELY_ONCE
        self.workers = random.choice((2, 3) if "slow_calls" in self else (1, 1, 1, 2, 3))
        self.first_batch = random.choice((1, 3, 16))
        self.looks = random.choice((1, 3))
        self.kill_odds = random.choice((0.01, 0.05)) if "kills" in self else 0
        self.error_odds = random.choice((0.05, 0.25)) if "errors" in self else 0
        self.troublesome = some_classes("errors", self.handled)[:1]
        parts = ("folder", "node store", "pool", *(["target"] if "database" in self else []))
        self.restored = random.choice(parts) if "restore" in self else None
        cyclic = ("Team", "User") if "loop" in self else ("Team",) if "tree" in self else ()
        self.deleted_last = cyclic if "old_rows" in self and random.random() < 0.6 else ()  # declared children_first
        if "shuffled" in self:  # the deletes do not come in that order
            self.deleted_last = ()
        if "rush" in self:
            self.priority, self.first_batch = {**self.priority, "Team": 2, "User": 9}, 1

    def __contains__(self, feature):
        return FEATURES[feature] and feature in self.features

    def __str__(self):
        return "\n".join(f"  {name}: {value}" for name, value in vars(self).items() if value)

    def references(self, name):
        """The class's fields that are declared to hold a parent, and the parent's class."""
        return {field: PARENT_IN[field] for child, field in self.on_delete if child == name}

    def may_skip(self, name):
        return name in self.tables or name in self.latest_wins

    def may_lose(self, name):
        return name in self.handled and self.delivery.may_lose

    def may_repeat(self, name):
        return name in self.handled and self.delivery is Delivery.AT_LEAST_ONCE

    @property
    def with_formers(self):
        return list(CLASSES) if "fetching" in self else self.formed

    @property
    def has_receipts(self):
        return "database" in self and self.delivery is Delivery.EFFECTIVELY_ONCE

    @property
    def sources(self):
        return SOURCES if {"split_sources", "shared_scope", "source_scope"} & set(self.features) else SOURCES[:1]

    def source_of(self, obj):
        """Under a shared scope, either source may speak for it instead."""
        return SOURCES[obj.family if "source_scope" in self else obj.name in self.from_south]

    def key_of(self, id_):
        """Where keys are per source, each family has a source, and both count from 0."""
        return id_ // 2 if "source_scope" in self and id_ is not None else id_

    def id_of(self, key, source):
        return 2 * key + SOURCES.index(source) if "source_scope" in self and key is not None else key

    def message_of(self, obj, row):
        key_of = self.key_of
        return CLASSES[obj.name](key_of(obj.id), row.version, key_of(row.team), key_of(row.user), row.is_shown)

    def obj_of(self, name, key, source):
        return Obj(name, self.id_of(key, source))
