"""TEMPORARY: import it from launch_record."""

from .launch_record import fields_of as fields_of  # TEMPORARY
