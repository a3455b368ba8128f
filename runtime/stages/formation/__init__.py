"""The first stage: turns registered keys, feeds and follow-ups into messages."""
