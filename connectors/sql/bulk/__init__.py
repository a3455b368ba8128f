"""The first copy of a sync, which writes straight to empty tables."""
