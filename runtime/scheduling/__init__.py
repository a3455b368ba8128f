"""Which worker does what, and in which order. No I/O."""
