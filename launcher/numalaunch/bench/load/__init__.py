"""Make requests, send them and read the answers."""
