"""Find servers, and read what they do."""
