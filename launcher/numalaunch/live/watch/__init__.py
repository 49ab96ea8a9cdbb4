"""Follow the limits of one server."""
