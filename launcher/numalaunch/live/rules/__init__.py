"""Judge a sample. Pure functions."""
