"""A receiver's rules: which message may run, which waits, and for what. No I/O."""
