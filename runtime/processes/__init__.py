"""What each process of a cluster needs: its topology, its heartbeat and its threads."""
