"""Processes: Thespian actors around the stages, their supervisor, and the launcher."""
