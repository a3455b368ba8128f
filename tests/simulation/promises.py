"""Promises 2, 3, 4 and 9, checked at each call and each effect. It knows what was accepted and what the target saw."""

from tests.simulation.interrupts import require
from tests.simulation.model import children_in, parents_of


class Promises:
    def __init__(self, world, old_rows):
        self._world = world
        self._config = world.config
        self._accepted = world.accepted
        self._rows = dict(old_rows)  # the target, as its effects tell it
        self._keys = {}
        self._key_of = {}
        self.reached = {}  # by object: the position of its last message that is known to have had its effect
        self.effects = []
        self.spoiled = set()  # families in which the source deleted a parent from under its children
        self.first_new = 0  # after a restore: the position of the first message that the restore cannot have touched
        self.is_restored = False

    def note_restore(self, rows):
        self._rows, self.is_restored, self.first_new = rows, True, len(self._accepted.entries)

    def _is_exact(self, family):
        """Whether the receiver can know what the target holds."""
        return not (self.is_restored or family in self.spoiled or self._config.delivery.may_lose)

    def _to_come(self, obj):
        reached = self.reached.get(obj, -1)
        return [entry for entry in self._accepted.of_object[obj] if entry.position > reached and entry.has_effect]

    def _may_be_replayed(self):
        """After a restore, a receiver with receipts halts before it repeats anything. Another cannot know."""
        config = self._config
        is_announced = self._world.operator.has_seen_a_halt or not config.has_receipts or config.restored == "target"
        return self.is_restored and is_announced

    def _may_repeat_a_delete(self, obj):
        reached = self.reached.get(obj, -1)
        if reached < self.first_new and self.is_restored:
            return any(entry.removes and entry.position < self.first_new for entry in self._accepted.of_object[obj])
        return self._config.may_repeat(obj.name) and reached >= 0 and self._accepted.entries[reached].removes

    def key_given(self, key, subject, content):
        """`content` is None for a delete, of which an object may have many."""
        message = subject, content
        require(self._keys.setdefault(key, message) == message, 4, "{} got the key of {}", message, self._keys[key])
        if content and not (self.is_restored and isinstance(content, int)):
            require(self._key_of.setdefault(message, key) == key, 4, "{} came under a second key", message)

    def came_again(self, obj, is_announced):
        require(is_announced or self.is_restored, 4, "{} came again unannounced", obj)

    def put_called(self, obj, row, missing):
        self._entry_of(obj, row)
        if self._is_exact(obj.family) or not {"deletes", "restore", "filter"} & set(self._config.features):
            require(not missing, 2, "{} {} came before {}", obj, row, missing)

    def parent_looked_up(self, obj, parent, found):
        if self._is_exact(obj.family):
            require(found == repr(parent), 2, "{} found {} remembered as {}", obj, parent, found)

    def _entry_of(self, obj, row):
        entry = self._accepted.of_version.get(row.version)
        require(entry and (entry.obj, entry.row) == (obj, row), 9, "{} {} was never sent here", obj, row)
        return entry

    def delete_began(self, obj, rows):
        """`rows` are those of the target just before."""
        tables, children = self._config.tables, children_in(rows, obj)
        for child in children:
            is_guarded = obj.name in tables or child.name in tables
            require(not is_guarded, 2, "{} was deleted while {} {} refers to it", obj, child, rows[child])
        if "shuffled" in self._config:  # the receiver may not have heard of the children's messages
            return
        removals = [entry for entry in self._to_come(obj) if entry.removes]
        if not removals or any(entry.is_leaving for entry in removals) or not self._is_exact(obj.family):
            return
        if self._may_repeat_a_delete(obj):
            require(not children or obj not in rows, 2, "{} was deleted again under {}", obj, children)
            return
        delete = removals[0]  # it may be a later one, of which even more could be asked
        for child in children:
            release = self._release(child, delete)
            require(not release, 2, "{} was deleted before {}, while {} refers to it", obj, release, child)
        for entry in self._accepted.entries[: delete.position]:
            if obj in parents_of(entry.obj, entry.row) and entry.position > self.reached.get(entry.obj, -1):
                may_be_skipped = self._may_skip(entry.obj)
                is_superseded = may_be_skipped and entry != self._to_come(entry.obj)[-1]
                require(is_superseded, 2, "{} was deleted before the earlier {}", obj, entry)

    def _release(self, child, delete):
        """The child's delete or move that the receiver knew of, and that the delete of its parent has to wait for."""
        parent = delete.obj
        made_again = [entry.position for entry in self._accepted.of_object[parent] if entry.row]
        for entry in self._to_come(child):
            is_overtaken = any(delete.position < position < entry.position for position in made_again)
            if entry.burst <= delete.burst and not is_overtaken and parent not in parents_of(child, entry.row):
                return entry
        return None

    def look(self):
        """Takes in the effects of one transaction."""
        effects = self._world.target.new_effects()
        if effects:
            self._world.note("the target takes {}", effects)
        for at, (obj, row) in enumerate(effects):
            # The rows of a cycle go together, in any order.
            going = {other for other, new in effects[at + 1 :] if not new and other.name in self._config.tables}
            if obj.family in self.spoiled or (row and obj in going and row.version == self._version(obj)):
                pass
            elif row:
                self._put(obj, row)
            else:
                self._delete(obj, going)
            self._rows[obj] = row
        self.effects += effects

    def _version(self, obj):
        return (row := self._rows.get(obj)) and row.version

    def _put(self, obj, row):
        entry, reached = self._entry_of(obj, row), self.reached.get(obj, -1)
        if not (reached < self.first_new and self._may_be_replayed()):
            require(entry.position >= reached, 3, "{} took effect after #{}", entry, reached)
            require(entry.position > reached or self._config.may_repeat(obj.name), 4, "{} took effect twice", entry)
        self._reach(entry)

    def _delete(self, obj, going):
        if obj.name in self._config.tables:
            self.delete_began(obj, {other: row for other, row in self._rows.items() if other not in going})
        elif "database" in self._config and children_in(self._rows, obj):
            self._world.note("nothing had to hold that delete, so what its foreign keys do is the source's doing")
            self.spoiled.add(obj.family)
        if not self._may_repeat_a_delete(obj):
            removal = next((entry for entry in self._to_come(obj) if entry.removes), None)
            require(removal, 4, "{} was deleted, and no message asks for that", obj)
            self._reach(removal)

    def _may_skip(self, obj):
        """With version=, also a message that is late, or that waits for a parent which is gone."""
        config = self._config
        if config.may_skip(obj.name) or "shuffled" in config or "stale" in config:
            return True
        return "versions" in config and not self._accepted.can_be_applied(obj.family)

    def _reach(self, entry):
        obj, config = entry.obj, self._config
        if not (self._may_skip(obj) or config.may_lose(obj.name)):
            for earlier in self._to_come(obj):
                may_have_failed = "versions" in config and entry.row  # a failed delete gives way to a later put
                is_idle = earlier.removes and (may_have_failed or not self._rows.get(obj))
                is_skipped = self.first_new <= earlier.position < entry.position
                require(is_idle or not is_skipped, 3, "{} took effect before {}", entry, earlier)
        self.reached[obj] = max(entry.position, self.reached.get(obj, -1))
