"""Measure layouts against each other: arms, load, statistics and reports."""
