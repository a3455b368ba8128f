"""Change data capture: publishes the rows of tables, and then their changes."""
