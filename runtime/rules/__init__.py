"""Decisions, with no I/O. Time and stored state are passed in."""
