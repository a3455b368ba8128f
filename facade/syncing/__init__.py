"""Copying, following and comparing whole databases."""
