"""Installed under a package's name, this satisfies every import from that package, and computes nothing."""

import sys
from importlib.machinery import ModuleSpec

__version__ = "0.28.0"
__path__ = []


class _Placeholder(type):
    """A class, so that it can be a base class or an annotation."""

    def __getattr__(cls, name):
        return __getattr__(name)

    def __call__(cls, *args, **keywords):
        # Engines build image transforms as they are imported, and a text model never uses them.
        if __name__ != "torchvision":
            raise NotImplementedError(f"{__name__} is hollow, and its {cls.__name__} was called")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Placeholder(name, (), {})


class _Submodules:
    @classmethod
    def find_spec(cls, name, path, target=None):
        return ModuleSpec(name, cls, is_package=True) if name.startswith(f"{__name__}.") else None

    @staticmethod
    def create_module(spec):
        return None

    @staticmethod
    def exec_module(module):
        module.__getattr__ = __getattr__


sys.meta_path.insert(0, _Submodules)
