"""Start an inference server bound to the CPUs and memory that it was given. Every module here is internal."""

__version__ = "0.2.0"
