"""Reads the SQL text that a database keeps for checks, defaults, generated columns and indexes.

A sync stores digests of these tokens, and takes a digest that has changed for a migration. So the way in which a text
is cut into tokens is a stored format. sqlglot finds what is hard to find: strings, quoted names and comments. The bare
text between them is cut by a fixed rule, which no release of sqlglot can change.
"""

import enum
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from restante.connectors.sql.schema import find_name
from restante.topology.databases import quote

_MAY_QUOTE = re.compile(r"""['"`\[]|--|/\*""")
_BARE_TOKEN = re.compile(r"\d+\.?\d*|[\w$]+|::|[<>!=]+|\S")
_CAST = re.compile(r"('(?:[^']|'')*'|\"(?:[^\"]|\"\")*\")|::(?:character varying|double precision|\w+)(?![\[\w])")
_PORTABLE_WORDS = {"and", "or", "not", "in", "is", "null", "between", "true", "false", "length", "abs"}


class TokenKind(enum.Enum):
    STRING = enum.auto()
    QUOTED_NAME = enum.auto()
    BARE = enum.auto()  # a word, a number or an operator


class Token(NamedTuple):
    kind: TokenKind
    text: str  # as written, with any quotes
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def unquoted(self) -> str:
        if self.text[0] not in '"`[':  # a quote that is never closed gives the empty name
            return self.text
        closing = self.text[-1]
        return self.text[1:-1].replace(closing * 2, closing)

    def column(self, columns: Collection[str]) -> str | None:
        """The one of these columns that the token names."""
        return None if self.kind is TokenKind.STRING else find_name(self.unquoted, columns)


def tokens(sql: str) -> Iterator[Token]:
    """Comments are left out."""
    return iter(_cached_tokens(sql))


@lru_cache(maxsize=512)  # a follower reads the same schema again and again
def _cached_tokens(sql: str) -> tuple[Token, ...]:
    return tuple(_cut(sql))


def _cut(sql: str) -> Iterator[Token]:
    done = 0
    if _MAY_QUOTE.search(sql):  # most texts have no quotes, and importing sqlglot would delay each worker's start
        from restante.connectors.sql.lexer import quoted_spans

        for start, end in quoted_spans(sql):
            yield from _bare_tokens(sql, done, start)
            if not sql.startswith(("--", "/*"), start):
                yield Token(TokenKind.STRING if sql[start] == "'" else TokenKind.QUOTED_NAME, sql[start:end], start)
            done = end
    yield from _bare_tokens(sql, done, len(sql))


def _bare_tokens(sql: str, start: int, end: int) -> Iterator[Token]:
    return (Token(TokenKind.BARE, match[0], match.start()) for match in _BARE_TOKEN.finditer(sql, start, end))


def has_keyword(sql: str, keyword: str) -> bool:
    """Strings, quoted names and comments do not count. `keyword` is in upper case."""
    return keyword in sql.upper() and any(token.text.upper() == keyword for token in tokens(sql))


def calls(expression: str, function: str) -> bool:
    """`function` is in lower case."""
    pairs = pairwise(tokens(expression)) if function in expression.lower() else ()
    return any(name.unquoted.lower() == function and following.text == "(" for name, following in pairs)


def named_in(expression: str, columns: Collection[str]) -> tuple[str, ...]:
    """The columns that an expression uses."""
    return tuple(dict.fromkeys(filter(None, (token.column(columns) for token in tokens(expression)))))


def without_casts(expression: str) -> str:
    """Drops each `::type`, which a database may have added to what the user wrote."""
    return _CAST.sub(lambda match: match[1] or "", expression)


def plain_tokens(expression: str) -> list[str]:
    """Tokens that are the same however names are quoted, and whichever casts a database has added."""
    found = tokens(without_casts(expression))
    return [token.text if token.kind is TokenKind.STRING else token.unquoted.lower() for token in found]


def is_portable(expression: str, columns: Collection[str]) -> bool:
    """Whether it only compares these columns and literals, and so means the same in every database."""
    return all(
        token.kind is TokenKind.STRING
        or token.text[0].isdigit()
        or token.text[0] in "(),+-*<>=!"
        or token.text.lower() in _PORTABLE_WORDS
        or token.column(columns)
        for token in tokens(without_casts(expression))
    )


def in_standard_sql(expression: str, columns: Collection[str]) -> str:
    """A portable expression, with each column in double quotes and spelled as it is declared."""

    def spelled(token: Token) -> str:
        name = None if token.text.lower() in _PORTABLE_WORDS else token.column(columns)
        return quote(name) if name else "=" if token.text == "==" else token.text

    return " ".join(map(spelled, tokens(expression)))
