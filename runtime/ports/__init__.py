"""What a source, a target and a bus must offer. Connectors implement these."""
