"""Reads messages from CSV, TSV, JSON, JSON Lines and xlsx, for `restante publish` and for drop folders."""
