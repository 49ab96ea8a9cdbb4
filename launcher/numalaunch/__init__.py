"""Start an inference server bound to the CPUs and memory that it was given.

`place` and `plan`, with the types that they take, return and raise, are the public interface. Every module is internal.
"""

__version__ = "0.3.0"
__all__ = ["LaunchError", "Memory", "Note", "Options", "Plan", "Rank", "place", "plan"]

# Every launch imports this file, so the interface is loaded only when one of its names is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import LaunchError, Memory, Note, Options, Plan, Rank, place, plan
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import api

        return getattr(api, name)

    def __dir__():
        return [*__all__, "__version__"]
