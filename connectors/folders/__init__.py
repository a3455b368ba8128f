"""Folders into which other systems drop files."""
