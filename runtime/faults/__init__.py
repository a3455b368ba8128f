"""How errors are caught, isolated, retried and shown."""
