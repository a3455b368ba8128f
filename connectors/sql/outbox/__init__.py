"""The outbox table in a source's own database."""
