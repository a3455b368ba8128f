"""The last stage: applies batches to the target."""
