"""A seeded simulation of the real stages, rules and stores. `python -m tests.simulation --help` runs it."""
