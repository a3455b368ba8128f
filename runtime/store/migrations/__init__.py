"""Brings what earlier releases stored to the present format. No other code knows an earlier one."""
