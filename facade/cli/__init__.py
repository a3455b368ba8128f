"""The `restante` command."""
