"""See through wrappers to the program, and find what is installed around it."""
