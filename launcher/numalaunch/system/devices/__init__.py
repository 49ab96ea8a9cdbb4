"""Accelerators. No driver is loaded."""
