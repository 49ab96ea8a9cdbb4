# TEMPORARY
from .terminal import IDLE, Mark, draw_map

__all__ = ["IDLE", "Mark", "draw_map"]
