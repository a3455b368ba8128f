"""Messages as bytes: frames, keys, values and JSON."""
