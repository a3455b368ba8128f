"""The part of a table's definition that SQLite and PostgreSQL spell alike, for creating it in the other one."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from restante.connectors.sql.schema import Column, Constraint, ForeignKey, Index, Table, find_name, listed, tag
from restante.topology.databases import quote

TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?\*/|'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`|\[[^\]]*\]|\d+\.?\d*|[\w$]+|::|[<>!=]+|\S""",
    re.DOTALL,
)
_CAST = re.compile(r"('(?:[^']|'')*'|\"(?:[^\"]|\"\")*\")|::(?:character varying|double precision|\w+)(?![\[\w])")
_WORDS = {"and", "or", "not", "in", "is", "null", "between", "true", "false", "length", "abs"}
_LITERAL = re.compile(r"-?\d+(\.\d+)?|'(?:[^']|'')*'|true|false|null|current_timestamp|current_date", re.IGNORECASE)


def unquoted(token: str) -> str:
    if token[0] in '"`':
        return token[1:-1].replace(token[0] * 2, token[0])
    return token[1:-1] if token[0] == "[" else token


def named_in(expression: str, columns: Collection[str]) -> tuple[str, ...]:
    """The columns that an expression uses."""
    names = (find_name(unquoted(token), columns) for token in TOKEN.findall(expression) if token[0] != "'")
    return tuple(dict.fromkeys(filter(None, names)))


def without_casts(expression: str) -> str:
    return _CAST.sub(lambda match: match[1] or "", expression)


def plain_tokens(expression: str) -> list[str]:
    """The same however names are quoted, and whichever casts a database has added."""
    tokens = (token for token in TOKEN.findall(without_casts(expression)) if not token.startswith(("--", "/*")))
    return [token if token[0] == "'" else unquoted(token).lower() for token in tokens]


def of_check(expression: str, columns: Collection[str], dropping: str = "") -> Constraint:
    terms = " ".join(token for token in plain_tokens(expression) if token not in "()")
    return Constraint("check", named_in(expression, columns), terms, dropping)


def of_foreign_key(key: ForeignKey, dropping: str = "") -> Constraint:
    return Constraint(f"foreign key to {key.parent.casefold()}", key.columns, dropping=dropping, is_reference=True)


def of_index(index: Index, predicate: str, dropping: str = "") -> Constraint:
    rule = index.exclusion
    terms = [*rule.terms, *rule.operators, "nulls" * rule.are_nulls_equal] if rule else []
    kind = "unique key" if index.unique else "exclusion"
    spelled = " ".join(plain_tokens(" ".join([*terms, predicate])))
    return Constraint(kind, rule.columns if rule else index.columns, spelled, dropping)


def is_simple(expression: str, columns: Collection[str]) -> bool:
    """Whether it only compares these columns and literals, and so means the same in both."""
    return all(
        token[0] == "'"
        or token[0].isdigit()
        or token[0] in "(),+-*<>=!"
        or token.lower() in _WORDS
        or find_name(unquoted(token), columns)
        for token in TOKEN.findall(without_casts(expression))
    )


def requoted(expression: str, columns: Collection[str]) -> str:
    def spelled(token: str) -> str:
        name = None if token[0] == "'" or token.lower() in _WORDS else find_name(unquoted(token), columns)
        return quote(name) if name else "=" if token == "==" else token

    return " ".join(map(spelled, TOKEN.findall(expression)))


def foreign_key(key: ForeignKey) -> str:
    return (
        f"FOREIGN KEY ({listed(key.columns)}) REFERENCES {quote(key.parent)} ({listed(key.parent_columns)}) "
        f"ON DELETE {key.on_delete} ON UPDATE {key.on_update}"
    )


def default_of(table: Table, column: Column, left_out: list[str]) -> str | None:
    """The column's default, if it is a plain value."""
    if not column.default:
        return None
    if column.generated:
        left_out.append(f"the expression that generates {table.name}.{column.name}, whose values are copied")
        return None
    if "nextval(" in column.default:  # its sequence is named
        return None
    if _LITERAL.fullmatch(plain := without_casts(column.default).strip("() ")):
        return plain
    left_out.append(f"DEFAULT {column.default} of {table.name}.{column.name}")
    return None


def create_table(table: Table, types: Mapping[str, str], clauses: Sequence[str] = ()) -> str:
    """A generated column becomes a plain one, whose values are copied."""
    parts = [f"{quote(name)} {types[name]}{' NOT NULL' * (not each.nullable)}" for name, each in table.columns.items()]
    if table.primary_key:
        parts.append(f"PRIMARY KEY ({listed(table.primary_key)})")
    parts += [f"UNIQUE ({listed(key)})" for key in table.unique_keys if key != table.primary_key]
    return f"CREATE TABLE {quote(table.name)} ({', '.join([*parts, *clauses])})"


def other_name(table: Table, index: str) -> str:
    """For an index whose own name is too long, or is still that of a table which the source has renamed."""
    return f"index_{tag(table.name, index)}"


def create_indexes(table: Table, left_out: list[str]) -> Iterator[tuple[str, str]]:
    """Each under its own name, and under another."""
    for index in table.indexes:
        if index.partial or not index.columns or index.exclusion:
            left_out.append(f"the index {index.name} of {table.name}")
        elif not index.unique:
            other, on = other_name(table, index.name), f"ON {quote(table.name)} ({listed(index.columns)})"
            yield (
                f"CREATE INDEX {quote(index.name if len(index.name.encode()) < 64 else other)} {on}",
                f"CREATE INDEX {other} {on}",
            )
