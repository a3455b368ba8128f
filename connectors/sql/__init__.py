"""SQL databases as sources and targets. Each database has a folder; the rest is shared."""
