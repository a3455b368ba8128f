"""Durable state, in LMDB."""
