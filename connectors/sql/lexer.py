"""Finds the strings, quoted names and comments in SQL text, with sqlglot. Importing that is slow, so do it late."""

import re
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import TokenType
from sqlglot.tokens import Tokenizer

_QUOTED = (TokenType.STRING, TokenType.IDENTIFIER)


class Span(NamedTuple):
    start: int
    end: int


class _Tokenizer(Tokenizer):
    """Knows every way of quoting a name, and no keyword, so that it reads any database's expressions."""

    IDENTIFIERS: ClassVar[list[str | tuple[str, str]]] = ['"', "`", ("[", "]")]
    SINGLE_TOKENS = {**Tokenizer.SINGLE_TOKENS, "`": TokenType.UNKNOWN}  # noqa: RUF012
    KEYWORDS: ClassVar[dict[str, TokenType]] = {}
    NESTED_COMMENTS = False
    COMMENTS_TERMINATE_AT_NEWLINE_ONLY = True


def quoted_spans(sql: str) -> Iterator[Span]:
    """In their order. Adjacent comments make one span.

    A quote can seem unclosed, as after `ARRAY['a]`, whose brackets pass for a quoted name. It then ends at its last
    doubled quote, or else counts as bare text.
    """
    # Only offsets are used, so this may blank what sqlglot would misread: `]]` for an escape, `{#` for a template's
    # comment, `N'` and `0x` for special literals.
    masked = re.sub(r"(?<=\])\]|[{Nn0]", "?", sql)
    tokenizer, offset = _Tokenizer(), 0
    while offset < len(sql):
        rest, done = masked[offset:], 0
        try:
            found, is_whole = tokenizer.tokenize(rest), True
        except TokenError:
            found, is_whole = tokenizer.tokens, False
        for token in found:
            yield from _comment(sql, offset + done, offset + token.start)
            done = token.end + 1
            if token.token_type in _QUOTED:
                yield Span(offset + token.start, offset + done)
        if is_whole:
            yield from _comment(sql, offset + done, len(sql))
            return
        unclosed = len(sql) - len(rest[done:].lstrip())
        offset = unclosed + 1
        if sql[unclosed] in "'\"`" and (last := sql.rfind(sql[unclosed], offset)) > 0:
            yield Span(unclosed, last)
            offset = last


def _comment(sql: str, start: int, end: int) -> Iterator[Span]:
    """sqlglot gives no token for a comment, but only white space and comments lie between two tokens."""
    gap = sql[start:end]
    if text := gap.strip():
        start += gap.index(text)
        yield Span(start, start + len(text))
