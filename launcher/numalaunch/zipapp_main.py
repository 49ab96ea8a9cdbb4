"""The zipapp's `__main__.py`. Any Python 3 must be able to parse it, to say that it is too old."""

import contextlib
import marshal
import os
import sys
import zipimport
from importlib.machinery import ModuleSpec  # runpy has loaded these two already
from importlib.util import MAGIC_NUMBER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


class CompileOnce(zipimport.zipimporter):
    """zipimport compiles each module twice, the first time only to learn whether its name ends in .py or .pyc."""

    def get_filename(self, fullname: str) -> str:
        stem = os.path.join(self.archive, self.prefix + fullname.rpartition(".")[2])
        return stem + ("/__init__.py" if self.is_package(fullname) else ".py")


class Precompiled(zipimport.zipimporter):
    """The modules of a launch, as deploy/bundle.py compiled them. It raises OSError on another release of Python."""

    def __init__(self, archive: str) -> None:
        super().__init__(archive)
        self.code = memoryview(self.get_data("bytecode-" + MAGIC_NUMBER.hex()))
        self.index = marshal.loads(self.get_data("bytecode-index"))

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> "ModuleSpec | None":  # type: ignore[override]
        if fullname not in self.index:
            return None
        spec = ModuleSpec(fullname, self, origin=self.archive + "/" + self.index[fullname][0])  # type: ignore[arg-type]
        if spec.origin and spec.origin.endswith("/__init__.py"):
            spec.submodule_search_locations = [spec.origin.rpartition("/")[0]]
        return spec

    def exec_module(self, module: "ModuleType") -> None:
        member, start, end = self.index[module.__name__]
        module.__file__ = self.archive + "/" + member
        exec(marshal.loads(self.code[start:end]), module.__dict__)

    def get_source(self, fullname: str) -> str:
        return self.get_data(self.index[fullname][0]).decode()


def import_quickly_from(archive: str) -> None:
    def hook(path: str) -> CompileOnce:
        if not (path + "/").startswith(archive + "/"):
            raise ImportError
        return CompileOnce(path)

    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.pop(archive, None)
    with contextlib.suppress(OSError):
        sys.meta_path.insert(0, Precompiled(archive))


def refuse(message: str) -> None:
    sys.stderr.write("numalaunch: " + message + "\n")
    sys.exit(125)


def release_sigterm() -> None:
    """Undo the entrypoint's `env --block-signal=TERM` where the launcher is not PID 1, as under `--init`.

    The server would inherit the blocked signal and never stop. PID 1 must wait until it has a handler.
    """
    if os.getpid() != 1:
        import _signal  # type: ignore[import-not-found]

        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGTERM])


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        refuse(sys.executable + " is Python " + sys.version.split()[0] + "; run this file with 3.10 or later")
    if sys.argv[1:2] == ["bench"]:
        refuse("bench is not in the zipapp; in a checkout of numalaunch, run: pip install '.[bench]'")
    release_sigterm()
    import_quickly_from(os.path.dirname(__file__))

    from numalaunch.__main__ import main as launch

    sys.exit(launch())


if __name__ == "__main__":
    main()
