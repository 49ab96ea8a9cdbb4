"""The files that other programs' Pythons import from PYTHONPATH. They use nothing of the launcher."""
