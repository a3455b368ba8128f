"""Erases what the data folder holds of one object. Start at `procedure.py`."""
