"""The name of an object at a receiver."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from typing import TYPE_CHECKING, Self


class ObjectId(tuple[object, ...]):
    """A class and a key, and also the source if the class has scope="source".

    It is stored as an array of two or of three, which a Struct cannot be. So it is a tuple with named parts.
    """

    __slots__ = ()

    if TYPE_CHECKING:
        name: str  # of the class
        key: object
    else:
        name = property(itemgetter(0))
        key = property(itemgetter(1))

    @classmethod
    def of(cls, name: str, key: object, source: str | None = None) -> Self:
        return cls((name, key) if source is None else (name, key, source))

    @classmethod
    def of_each(cls, name: str, keys: Iterable[object], source: str | None = None) -> Iterator[Self]:
        """As `of` for each key, without a Python call for each."""
        return map(cls, zip(repeat(name), keys) if source is None else zip(repeat(name), keys, repeat(source)))

    @property
    def source(self) -> str | None:
        return str(self[2]) if len(self) > 2 else None

    @property
    def title(self) -> str:
        """As errors and logs name it: Customer 42."""
        key = repr(self.key)
        title = f"{self.name} {key if len(key) <= 100 else key[:60] + '...' + key[-30:]}"
        return title if self.source is None else f"{title} of {self.source}"


if TYPE_CHECKING:
    ObjectIds = Sequence[ObjectId]
else:

    class ObjectIds(tuple):
        """What `reader` makes of a stored list of ids. Each gets its type only when it is looked at.

        A worker that writes rows looks at hardly any, and would spend a thirtieth of its time on typing them all.
        """

        __slots__ = ()

        def __getitem__(self, at):
            found = super().__getitem__(at)
            return ObjectIds(found) if isinstance(at, slice) else ObjectId(found)

        def __iter__(self):
            return map(ObjectId, super().__iter__())
