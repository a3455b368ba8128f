"""Publisher, and the ways in which its messages reach the outbox."""
