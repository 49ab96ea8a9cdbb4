# TEMPORARY
from .probe import with_load

__all__ = ["with_load"]
