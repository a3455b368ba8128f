"""What the application does in one run: random changes that keep its own references valid."""

from tests.simulation.model import CLASSES, Change, Obj, Row, children_in, parents_of


class History:
    """`bursts` are lists of changes that are published with no worker's step between them."""

    def __init__(self, random, config):
        self._random = random
        self._config = config
        self._keys = random.choice((1, 1, 2, 3))  # of each class and family; few, so that changes meet
        self._families = random.choice(((0,), (0, 1), (0, 1))) if "poison" not in config else (0, 1)
        self._delete_odds = random.choice((0.4, 0.7))
        self._rows = {}
        self._agenda = []  # objects that are to be written next
        self.old_rows = {}
        if "old_rows" in config:
            self._make_old_rows()
        self.bursts = []
        length = random.randrange(6, 40)
        while sum(map(len, self.bursts)) < length:
            changes = self._next_changes()
            self.bursts += [changes] if "parent_first" in config else [[change] for change in changes]
        if "children_first" in config:
            self._shuffle()

    def _any_object(self):
        random = self._random
        return Obj(random.choice(list(CLASSES)), 2 * random.randrange(self._keys) + random.choice(self._families))

    def _make_old_rows(self):
        for obj in [self._any_object() for _ in range(5)]:
            if obj not in self._rows:
                self._rows[obj] = self._new_row(obj)
        self.old_rows = dict(self._rows)

    def _next_changes(self):
        if self._agenda:
            obj = self._agenda.pop(0)
            return [self._put(obj, self._new_row(obj))]
        obj, luck = self._any_object(), self._random.random()
        is_deleted = obj in self._rows and "deletes" in self._config and luck < self._delete_odds
        if (is_deleted or obj not in self._rows) and self._random.random() < 0.5:
            # An object is made, or made again, together with its dependants.
            names = list(CLASSES)
            self._agenda = [Obj(name, obj.id) for name in names[names.index(obj.name) + (not is_deleted) :]]
        if is_deleted:
            return self._delete(obj, ())
        if obj.name in self._config.filtered and obj not in self.old_rows and luck > 0.7:
            released = self._release_children(obj, (obj,)) if luck < 0.93 else []
            return [*released, self._put(obj, self._new_row(obj)._replace(is_shown=False))]
        return [self._put(obj, self._new_row(obj))]

    def _new_row(self, obj, going=()):
        references = {}
        for field, name in self._config.references(obj.name).items():
            candidates = [
                other.id
                for other, row in self._rows.items()
                if other.name == name and other.family == obj.family and other not in going and row.is_shown
            ]
            if candidates and self._random.random() < 0.75:
                references[field] = self._random.choice(candidates)
        return Row(**references)

    def _put(self, obj, row):
        self._rows[obj] = row
        return Change(obj, row)

    def _release_children(self, parent, going):
        changes = []
        while children := children_in(self._rows, parent):
            child = children[0]
            if child not in going and "deletes" in self._config and self._random.random() < 0.6:
                changes += self._delete(child, going)
            else:
                changes.append(self._put(child, self._new_row(child, going)))
        return changes

    def _delete(self, obj, going):
        released = self._release_children(obj, (*going, obj))
        del self._rows[obj]
        is_mentioned = any(obj == change.obj or obj in parents_of(*change) for change in released)
        is_promised = obj.name in self._config.deleted_last and any(change.row is None for change in released)
        if "parent_first" in self._config and not (is_mentioned or is_promised) and self._random.random() < 0.7:
            return [Change(obj, None), *released]
        return [*released, Change(obj, None)]

    def _shuffle(self):
        """Keeps the order of each object's versions."""
        queues = {}
        for (change,) in self.bursts:
            queues.setdefault(change.obj, []).append(change)
        turns = [change.obj for (change,) in self.bursts]
        self._random.shuffle(turns)
        self.bursts = [[queues[obj].pop(0)] for obj in turns]
