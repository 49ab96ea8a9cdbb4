"""Read options from flags, variables and the settings file."""
