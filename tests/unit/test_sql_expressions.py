"""Reading SQL text. A sync stores digests of these tokens, so the expected ones may not change."""

import sqlite3
from contextlib import closing

import pytest

from restante.connectors.sql.expressions import calls, has_keyword, in_standard_sql, is_portable, named_in, plain_tokens
from restante.connectors.sql.sqlite.reflection import reflect
from restante.connectors.sql.sqlite.statements import stops_older_triggers


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ('"A""b" <> `c``d` + [it\'s]', ['a"b', "<>", "c`d", "+", "it's"]),
        ("a -- it's\n /* \"b /* */ >= 'X''--'", ["a", ">=", "'X''--'"]),
        (
            "x'00FF' || 0x1F || 1e5 || .5",
            ["x", "'00FF'", "|", "|", "0", "x1f", "|", "|", "1", "e5", "|", "|", ".", "5"],
        ),
        ("Größe > prix€", ["größe", ">", "prix", "€"]),
        ("(s)::text = ANY (ARRAY['A'::text, 'b'::text])", ["(", "s", ")", "=", "any", "(", "array", "'a', 'b'", ")"]),
        ("a[b[1]] > 0", ["a", "b[1", "]", ">", "0"]),
        ("ARRAY['[a]', '']", ["array", "'[a", "', '", "'", "]"]),
        ("'\\' {# n", ["'\\'", "{", "#", "n"]),
    ],
)
def test_tokens_are_those_that_stored_digests_were_made_from(sql, expected):
    assert plain_tokens(sql) == expected


def test_a_word_in_a_string_a_comment_or_a_longer_name_does_not_count():
    assert named_in("A + 'b' /* c */ + [d]", ["a", "b", "c", "d"]) == ("a", "d")
    assert calls("COALESCE /* */ (a, 0)", "coalesce") and not calls("coalesced || 'coalesce('", "coalesce")
    assert has_keyword("id autoincrement", "AUTOINCREMENT") and not has_keyword('"autoincrement"', "AUTOINCREMENT")
    assert stops_older_triggers("SELECT raise (ignore)") and not stops_older_triggers("RAISE(ABORT, 'raise(fail')")


def test_only_plain_comparisons_go_to_another_kind_of_database():
    assert is_portable("[A] == 1 OR length(b) < 2", ["a", "b"])
    assert in_standard_sql("[A] == 1 OR length(b) < 2", ["a", "b"]) == '"a" = 1 OR length ( "b" ) < 2'
    assert not any(is_portable(sql, ["a"]) for sql in ("a / 2 > 1", "a <> x'00'", "lower(a) = a", "b > 0"))


def test_expressions_are_found_in_odd_sqlite_ddl():
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript("""
            CREATE TABLE [odd (t] ( -- it's no CHECK (here)
                `größe` INT CHECK (`größe` > 0 /* ), */ AND [a,b] <> ')'),
                [a,b] BLOB DEFAULT x'00' CHECK ("a,b" != x'ff'),
                g AS (größe + 1));
            CREATE UNIQUE INDEX [where] ON [odd (t] (coalesce([a,b], ',') DESC, größe) WHERE größe > 1 -- end
        """)
        table = reflect(db)["odd (t"]
    assert table.checks == ("`größe` > 0 /* ), */ AND [a,b] <> ')'", "\"a,b\" != x'ff'")
    assert table.columns["g"].default == "größe + 1"
    rule = table.indexes[0].exclusion
    assert rule.terms == ("(coalesce([a,b], ','))", "(größe)")
    assert (rule.columns, rule.predicate) == (("a,b", "größe"), "größe > 1")


@pytest.mark.parametrize("comment", ["-- it's a count\n", "/* it's a count */"])
def test_a_comment_is_left_out_of_a_portable_expression(comment):
    check = f"a > 0 {comment} AND a < 9"
    assert is_portable(check, ["a"]) and in_standard_sql(check, ["a"]) == '"a" > 0 AND "a" < 9'
