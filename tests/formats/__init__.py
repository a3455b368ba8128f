"""What earlier releases stored, and the tests that open and finish it."""
