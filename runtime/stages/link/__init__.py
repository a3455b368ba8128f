"""Carries messages between nodes."""
