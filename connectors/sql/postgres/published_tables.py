"""What a database's publications and replica identities are, and what follows from them for each table.

An UPDATE or DELETE fails if its table is published and has no replica identity, or has one with a column that some
publication leaves out. Restante publishes only tables that store rows, each with the identity FULL, which no migration
takes away. A table's own identity is kept in the publication's comment, unless it is the default.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from restante.connectors.sql.reader import SqlReader
from restante.connectors.sql.schema import LOG

DEFAULT, FULL, NOTHING = "DEFAULT", "FULL", "NOTHING"
OWN_PUBLICATION = f"{LOG}_[0-9a-f]{{10}}"  # a pattern
STRICT_VERSION = 180000  # from this version on, a publication must not leave out a generated column of the identity


class OwnIdentity(msgspec.Struct):
    oid: int
    table: str  # which finds it in a restored dump
    setting: str
    index: int = 0  # the oid of the one that it names, which finds it under a new name


class Remarks(msgspec.Struct, omit_defaults=True):
    """The comment of a publication of Restante's. It is a stored format."""

    slot: str = ""  # a random token for the slot, once that is ready
    identities: list[OwnIdentity] = []
    notes: dict[str, int] = {}  # by label, the LSN of the last message that stands for it

    @classmethod
    def of(cls, comment: str | None) -> "Remarks":
        try:
            return msgspec.json.decode(comment or "{}", type=cls)
        except msgspec.DecodeError:
            return cls()


class Membership(NamedTuple):
    relation: int
    publication: str
    version: str | None  # None if it is published by way of a schema, an ancestor or FOR ALL TABLES
    has_column_list: bool
    has_row_filter: bool
    needs_identity: bool
    has_generated_columns: bool

    @property
    def is_restantes(self) -> bool:
        return bool(re.fullmatch(OWN_PUBLICATION, self.publication))


class Relation(NamedTuple):
    oid: int
    sql: str
    is_logged: bool
    identity: str
    possible_identities: list[str]  # that would name a key
    indexes: list[int]  # the oid for each of those
    generated: list[str]  # the kinds of its generated columns

    @property
    def by_index(self) -> dict[int, str]:
        pairs = zip(self.indexes, self.possible_identities)
        return {index: setting for index, setting in pairs if setting and setting != DEFAULT}

    def remembering(self, setting: str) -> OwnIdentity:
        index = next((index for index, each in self.by_index.items() if each == setting), 0)
        return OwnIdentity(self.oid, self.sql, setting, index)


_RELATIONS = """
SELECT c.oid, format('%I.%I', nspname, relname), relpersistence = 'p',
    CASE relreplident WHEN 'd' THEN 'DEFAULT' WHEN 'f' THEN 'FULL' ELSE coalesce((
        SELECT 'USING INDEX ' || quote_ident(own.relname) FROM pg_index JOIN pg_class own ON own.oid = indexrelid
        WHERE indrelid = c.oid AND indisreplident), 'NOTHING') END,
    coalesce(possible.settings, '{}'), coalesce(possible.indexes, '{}'),
    ARRAY(SELECT attgenerated::text FROM pg_attribute
        WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (
    SELECT array_agg(setting), array_agg(indexrelid::bigint) FROM pg_index JOIN pg_class own ON own.oid = indexrelid,
        unnest(ARRAY['USING INDEX ' || quote_ident(own.relname), CASE WHEN indisprimary THEN 'DEFAULT' END]) AS setting
    WHERE indrelid = c.oid AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL
    AND NOT EXISTS (SELECT FROM pg_attribute
        WHERE attrelid = c.oid AND attnum = ANY (indkey[:indnkeyatts - 1]) AND NOT attnotnull)
) AS possible (settings, indexes)
WHERE c.oid = ANY ($1::oid[] || ARRAY(
    SELECT prrelid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname ~ $2))"""


def _memberships(version: int) -> str:
    """The view pg_publication_tables would wait for locks, and leaves out partitions that go by their root."""
    by_schema = """UNION ALL SELECT relation, pnpubid, NULL, NULL FROM line JOIN pg_class c ON c.oid = ancestor
        JOIN pg_publication_namespace ON pnnspid = relnamespace"""
    return f"""
    WITH line (relation, ancestor) AS (
        SELECT oid, oid FROM unnest($1::oid[]) AS oid
        UNION SELECT oid, relid::oid FROM unnest($1::oid[]) AS oid, pg_partition_ancestors(oid))
    SELECT relation, pubname, version, details ->> 'prattrs' IS NOT NULL, details ->> 'prqual' IS NOT NULL,
        pubupdate OR pubdelete, coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false)
    FROM (
        SELECT relation, prpubid, CASE relation WHEN ancestor THEN r.oid || ' ' || r.xmin END, to_jsonb(r)
        FROM line JOIN pg_publication_rel r ON prrelid = ancestor
        UNION ALL SELECT relation, oid, NULL, NULL FROM unnest($1::oid[]) AS relation, pg_publication WHERE puballtables
        {by_schema * (version >= 150000)}
    ) AS each (relation, publication, version, details) JOIN pg_publication p ON p.oid = publication"""


def server_version(reader: SqlReader) -> int:
    return int(reader.run("SELECT current_setting('server_version_num')")[0][0])


class PublishedTables:
    """The tables with these oids, and all that Restante publishes. Make it inside `reading`."""

    def __init__(self, reader: SqlReader, oids: Collection[int] = ()) -> None:
        self.version = server_version(reader)
        rows = reader.run(_RELATIONS, [list(oids), f"^{OWN_PUBLICATION}$"])
        self.relations = {row[0]: Relation(*row) for row in rows}
        self._memberships = defaultdict[int, list[Membership]](list)
        for row in reader.run(_memberships(self.version), [list(self.relations)]):
            self._memberships[row[0]].append(Membership(*row))
        comments = reader.run("SELECT pubname, obj_description(oid, 'pg_publication') FROM pg_publication")
        self.remarks = {name: Remarks.of(comment) for name, comment in comments}

    def members(self, publication: str) -> dict[int, Membership]:
        every = (each for own in self._memberships.values() for each in own)
        return {each.relation: each for each in every if each.publication == publication and each.version}

    def own_identity(self, oid: int) -> str:
        """The identity that the table would have without Restante."""
        relation = self.relations[oid]
        ours = [each.publication for each in self._memberships[oid] if each.is_restantes and each.version]
        if not ours or relation.identity != FULL:
            return relation.identity
        kept = [each for name in ours for each in self.remarks[name].identities]
        found = [each for each in kept if each.oid == oid] or [
            each for each in kept if each.table == relation.sql and each.oid not in self.relations
        ]
        if found and found[0].oid == oid and found[0].index in relation.by_index:
            return relation.by_index[found[0].index]
        is_possible = found and found[0].setting in (FULL, NOTHING, *relation.possible_identities)
        return found[0].setting if is_possible else DEFAULT

    def identity_after(self, oid: int, publication: str) -> str:
        """The identity that the table is to have when it has left that publication."""
        relation, own = self.relations[oid], self.own_identity(oid)
        others = [each for each in self._memberships[oid] if each.publication != publication and each.needs_identity]
        is_unfit = own not in relation.possible_identities
        needs_full = any(each.is_restantes or each.has_row_filter or is_unfit for each in others)
        return relation.identity if needs_full and (is_unfit or not self.obstacle(oid)) else own

    def obstacle(self, oid: int) -> str:
        """Why the table cannot be published, or not without making writes fail."""
        if not (relation := self.relations.get(oid)):
            return ""
        if not relation.is_logged:
            return f"{relation.sql} is unlogged"
        if "v" in relation.generated:
            return f"{relation.sql} has a virtual generated column"
        for other in self._memberships[oid]:
            lacks_generated = self.version >= STRICT_VERSION and relation.generated and not other.has_generated_columns
            if other.needs_identity and not other.is_restantes and (other.has_column_list or lacks_generated):
                return f"the publication {other.publication!r} has only some columns of {relation.sql}"
        return ""
