"""Frames, stores, rules and stages: all that moves a message, short of processes and databases."""
