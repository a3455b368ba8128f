"""For Django projects: `database=Django("default")`, on a source or a receiver."""

from restante.connectors.sql.django.alias import Django

__all__ = ["Django"]
