"""Apply a plan to this process, and exec."""
