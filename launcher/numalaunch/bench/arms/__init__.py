"""Start, watch and stop the servers of each arm."""
