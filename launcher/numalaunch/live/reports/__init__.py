"""A report as text, JSON and metrics."""
