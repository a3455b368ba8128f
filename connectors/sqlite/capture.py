"""Capture triggers for SQLite."""

from collections.abc import Sequence

from restante.connectors.capture import Capture, Step
from restante.connectors.schema import BoundTable, listed
from restante.topology.databases import quote


class SqliteCapture(Capture):
    def create_log(self, bounds: Sequence[BoundTable]) -> None:
        run = self.reader.run
        run(f"CREATE TABLE IF NOT EXISTS {self.log} (id INTEGER PRIMARY KEY, nonce INTEGER NOT NULL, label TEXT)")
        present = len(run("SELECT name FROM pragma_table_info($1)", [self.log])) - 3
        for at in range(present, max(len(bound.key) for bound in bounds)):
            run(f"ALTER TABLE {self.log} ADD COLUMN k{at}")

    def logged(self, bound: BoundTable) -> list[str]:
        return [f"k{at}" for at in range(len(bound.key))]

    def triggers(self, bound: BoundTable) -> dict[str, list[str]]:
        table = quote(bound.table.name)

        def log(row: str, rest: str = "") -> str:
            into = f"INSERT INTO {self.log} (nonce, label, {', '.join(self.logged(bound))})"
            return f"{into} SELECT random(), '{self.label(bound)}', {listed(bound.key, row)} {rest};"

        moved = " OR ".join(f"OLD.{quote(name)} IS NOT NEW.{quote(name)} COLLATE BINARY" for name in bound.key)
        bodies = {
            "AFTER INSERT": log("NEW."),
            "AFTER UPDATE": log("OLD.", "" if bound.mapping.is_bag else f"WHERE {moved}") + log("NEW."),
            "AFTER DELETE": log("OLD."),
        }
        # REPLACE evicts rows without firing a delete trigger, so each row that it could evict is logged beforehand.
        evictions = "".join(
            log("t.", f"FROM {table} AS t WHERE " + " AND ".join(self._equal(bound, name) for name in columns))
            for columns in bound.table.unique_columns
            if set(columns) != set(bound.key) or any(bound.table.columns[name].collation for name in columns)
        )
        if evictions:
            bodies |= {"BEFORE INSERT": evictions, "BEFORE UPDATE": evictions}
        names = {event: f"{self.prefix(bound)}_{event.lower().replace(' ', '_')}" for event in bodies}
        return {
            names[event]: [f"CREATE TRIGGER {names[event]} {event} ON {table} BEGIN {body} END"]
            for event, body in bodies.items()
        }

    @staticmethod
    def _equal(bound: BoundTable, name: str) -> str:
        collation = bound.table.columns[name].collation
        return f"t.{quote(name)} = NEW.{quote(name)}" + (f" COLLATE {quote(collation)}" if collation else "")

    def installed(self) -> set[str]:
        return set(self.removals())

    def removals(self) -> dict[str, Step]:
        query = "SELECT name, tbl_name FROM sqlite_master WHERE type = 'trigger' AND substr(name, 1, $1) = $2"
        found = self.reader.run(query, [len(self.log), self.log])
        return {name: Step(table, [f"DROP TRIGGER {quote(name)}"]) for name, table in found}
