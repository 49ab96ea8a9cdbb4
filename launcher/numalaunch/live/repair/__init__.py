"""Put a running server on a fresh plan."""
