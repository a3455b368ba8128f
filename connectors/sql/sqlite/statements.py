"""Takes expressions out of CREATE statements, since SQLite keeps them nowhere else."""

from collections.abc import Iterator, Sequence
from itertools import dropwhile

from restante.connectors.sql.expressions import Token, tokens


def _text(sql: str, part: Sequence[Token]) -> str:
    return sql[part[0].start : part[-1].end] if part else ""


def _items(remaining: Iterator[Token]) -> Iterator[list[Token]]:
    """What stands between commas, up to the end of the parenthesis that has just been opened."""
    item, depth = list[Token](), 0
    for token in remaining:
        depth += (token.text == "(") - (token.text == ")")
        if depth < 0 or (not depth and token.text == ","):
            yield item
            item = []
            if depth < 0:
                return
        else:
            item.append(token)


def parenthesised(create_table: str, keyword: str) -> Iterator[str]:
    """Each expression that follows the keyword in parentheses, such as those of CHECK."""
    if keyword not in create_table.upper():
        return
    remaining = tokens(create_table)
    for token in remaining:
        if token.text.upper() == keyword and next(remaining).text == "(":
            yield _text(create_table, next(_items(remaining)))


def index_terms(create_index: str) -> Iterator[str]:
    """The indexed expressions, each without its ASC or DESC."""
    remaining = tokens(create_index)
    next(token for token in remaining if token.text == "(")
    for item in _items(remaining):
        term, last = _text(create_index, item), item[-1].text
        is_ordered = last.upper() in ("ASC", "DESC") and term.removesuffix(last)[-1:].isspace()
        yield term.removesuffix(last).rstrip() if is_ordered else term


def predicate(create_index: str) -> str:
    """The condition of a partial index."""
    return _text(create_index, list(dropwhile(lambda token: token.text.upper() != "WHERE", tokens(create_index)))[1:])


def index_name(create_index: str) -> Token:
    """SQLite stores each index as CREATE [UNIQUE] INDEX, and then the name."""
    remaining = tokens(create_index)
    next(token for token in remaining if token.text == "INDEX")
    return next(remaining)


def stops_older_triggers(create_trigger: str) -> bool:
    """RAISE(IGNORE) and RAISE(FAIL) keep the row that was written, and the triggers that were yet to fire never do."""
    words = [token.text.upper() for token in tokens(create_trigger)] if "RAISE" in create_trigger.upper() else []
    return not {("RAISE", "(", "IGNORE"), ("RAISE", "(", "FAIL")}.isdisjoint(zip(words, words[1:], words[2:]))
