"""The former name of allowance.py."""

from .allowance import holds_a_copy as holds_a_copy  # TEMPORARY
