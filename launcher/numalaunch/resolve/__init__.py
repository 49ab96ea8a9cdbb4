"""Join options, a command and a machine into a plan."""
