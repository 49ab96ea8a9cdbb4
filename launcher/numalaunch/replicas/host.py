# TEMPORARY
from .shares import plan_host

__all__ = ["plan_host"]
