"""Texts in PostgreSQL's SQL."""


def literal(text: str) -> str:
    """The E form means the same whatever `standard_conforming_strings` is."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def folded(sql: str) -> str:
    """SQL for the one spelling of all texts that differ only in case."""
    return f'lower(({sql})::text COLLATE "default")'


def exactly(sql: str) -> str:
    """SQL that is equal only for identical values, whatever their type and collation."""
    return f'({sql})::text COLLATE "C"'


def whole_row(terms: str) -> str:
    """SQL that is equal only for identical rows. Two NULLs count as identical."""
    return exactly(f"ROW({terms})")
