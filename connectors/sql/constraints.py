"""Puts checks, foreign keys and unique indexes in the one form in which a sync compares and stores them."""

from collections.abc import Collection

from restante.connectors.sql.expressions import named_in, plain_tokens
from restante.connectors.sql.schema import Constraint, ForeignKey, Index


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
