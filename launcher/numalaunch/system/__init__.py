"""Read the machine and its processes, through one reader."""
