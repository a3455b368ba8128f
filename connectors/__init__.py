"""Databases and brokers, as sources and targets."""
