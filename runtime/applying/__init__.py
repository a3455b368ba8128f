"""How a processing worker applies one batch."""
