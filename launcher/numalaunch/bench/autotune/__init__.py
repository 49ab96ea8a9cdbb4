"""`autotune`: search the layouts of a command for the best under a load."""
