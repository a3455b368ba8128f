"""Puts failures that have one cause together, by the texts of their errors.

Texts often differ only in a key or a value, so each has a pattern with those left out. A pattern with a few texts is
still shown by them, since "status 404" and "status 500" are two causes.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

_GAP = "…"
_FEW_TEXTS = 4
_VALUE = re.compile(r"""'[^']*'|"[^"]*"|\d[\w.-]*""")


class Symptom(NamedTuple):
    """What some failures have exactly in common."""

    place: str
    name: str
    is_delete: bool
    error: str


class ErrorGroup(NamedTuple):
    symptom: Symptom  # its error is a pattern, if the group has several
    members: list[Symptom]
    messages: int

    @property
    def id(self) -> str:
        return _id(self.symptom)


def _id(symptom: Symptom) -> str:
    return hashlib.blake2b(ascii(tuple(symptom)).encode(), digest_size=8).hexdigest()


def is_in_group(symptom: Symptom, group_id: str) -> bool:
    return group_id in (_id(symptom), _id(symptom._replace(error=_pattern(symptom.error))))


def _pattern(error: str) -> str:
    """An exception's class and its first clause stay. What follows another colon is taken for a value."""
    kept = error.split(": ", 2)
    return _VALUE.sub(_GAP, ": ".join([*kept[:2], *[_GAP] * len(kept[2:])]))


class ErrorGroups:
    def __init__(self) -> None:
        self._counts = Counter[Symptom]()
        self._by_pattern: dict[Symptom, list[Symptom]] = defaultdict(list)

    def add(self, symptom: Symptom, messages: int = 1) -> None:
        if symptom not in self._counts:
            place, name, is_delete, error = symptom
            self._by_pattern[Symptom(place, name, is_delete, _pattern(error))].append(symptom)
        self._counts[symptom] += messages

    def largest_first(self, counts: Mapping[Symptom, int] | None = None) -> list[ErrorGroup]:
        """`counts` are those of a part of what was added."""
        counts, groups = self._counts if counts is None else counts, list[ErrorGroup]()
        for pattern, members in list(self._by_pattern.items()):
            if len(members) <= _FEW_TEXTS:
                groups += [ErrorGroup(each, [each], counts[each]) for each in members if each in counts]
            elif own := list(filter(counts.__contains__, members)):
                groups.append(ErrorGroup(pattern, own, sum(map(counts.__getitem__, own))))
        return sorted(groups, key=lambda group: -group.messages)

    def members(self, group_id: str) -> set[Symptom]:
        """A pattern's id stays valid when so few of its texts are left that they are shown singly."""
        for pattern, members in list(self._by_pattern.items()):
            if _id(pattern) == group_id:
                return set(members)
        return {each for each in list(self._counts) if _id(each) == group_id}
