"""The publication that tells a slot which tables to decode."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from restante.connectors.sql.capture.base import TriggerStep
from restante.connectors.sql.postgres.published_tables import (
    DEFAULT,
    FULL,
    STRICT_VERSION,
    PublishedTables,
    Remarks,
    server_version,
)
from restante.connectors.sql.postgres.quoting import literal
from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import Table

_IS_WHOLE = """
SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot
    AND coalesce(to_jsonb(p) ->> 'pubgencols', 's') = 's'
FROM pg_publication p WHERE pubname = $1"""


class OwnPublication:
    def __init__(self, reader: SqlReader, name: str) -> None:
        self._reader = reader
        self.name = name

    def provide(self) -> None:
        reader = self._reader
        if (found := reader.run(_IS_WHOLE, [self.name])) != [(True,)]:
            options = "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"
            options += ", publish_generated_columns = stored" * (server_version(reader) >= STRICT_VERSION)
            start = f"ALTER PUBLICATION {self.name} SET" if found else f"CREATE PUBLICATION {self.name} WITH"
            with reader.writing():
                reader.run(f"{start} ({options})")

    def version(self) -> str:
        """It changes with the publication's name and options."""
        rows = self._reader.run("SELECT oid || ' ' || xmin FROM pg_publication WHERE pubname = $1", [self.name])
        return str(rows[0][0]) if rows else ""

    @property
    def comment_query(self) -> str:
        return f"SELECT obj_description(oid, 'pg_publication') FROM pg_publication WHERE pubname = '{self.name}'"

    def remarks(self) -> Remarks:
        return Remarks.of(self._reader.run(f"SELECT ({self.comment_query})")[0][0])

    def remarking(self, remarks: Remarks) -> str:
        return f"COMMENT ON PUBLICATION {self.name} IS {literal(msgspec.json.encode(remarks).decode())}"

    def steps(self, tables: Sequence[Table]) -> list[TriggerStep]:
        """What is left to do until exactly these tables are published."""
        wanted = {oid: table.name for table in tables for oid in table.stores.values()}
        published = PublishedTables(self._reader, wanted)
        members, remarks = published.members(self.name), published.remarks.get(self.name, Remarks())
        identities = [
            relation.remembering(own)
            for oid, relation in sorted(published.relations.items())
            if (oid in wanted or oid in members) and (own := published.own_identity(oid)) != DEFAULT
        ]
        remembered = {each.oid for each in (*identities, *remarks.identities)}
        steps = []
        for oid, name in wanted.items():
            relation, member = published.relations[oid], members.get(oid)
            if member and relation.identity == FULL and not (member.has_column_list or member.has_row_filter):
                continue
            # The lock waits for the transactions that have written to the table, which the stream would leave out.
            statements = [
                f"LOCK ONLY {relation.sql} IN SHARE ROW EXCLUSIVE MODE"
                if relation.identity == FULL
                else f"ALTER TABLE ONLY {relation.sql} REPLICA IDENTITY FULL",
                *[f"ALTER PUBLICATION {self.name} DROP TABLE ONLY {relation.sql}"] * bool(member),
                f"ALTER PUBLICATION {self.name} ADD TABLE ONLY {relation.sql}",
                *[self.remarking(replace(remarks, identities=identities))] * (oid in remembered),
            ]
            steps.append(TriggerStep(name, statements))
        for oid in sorted(members.keys() - wanted.keys()):
            relation, identity = published.relations[oid], published.identity_after(oid, self.name)
            statements = [
                *[f"ALTER TABLE ONLY {relation.sql} REPLICA IDENTITY {identity}"] * (identity != relation.identity),
                f"ALTER PUBLICATION {self.name} DROP TABLE ONLY {relation.sql}",
            ]
            steps.append(TriggerStep(relation.sql, statements, is_needed=bool(published.obstacle(oid))))
        return steps
