"""The zipapp's `__main__.py`. Any Python 3 must be able to parse it, to say that it is too old."""

import marshal
import os
import sys
import zipimport
from importlib.util import MAGIC_NUMBER  # runpy has loaded it already

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType


def read_bytecode(archive: str) -> "dict[str, bytes]":
    """The modules of a launch, as deploy/bundle.py compiled them. There are none for another release of Python."""
    try:
        data = zipimport.zipimporter(archive).get_data("bytecode-" + MAGIC_NUMBER.hex())
    except OSError:
        return {}
    return dict(marshal.loads(data))


def import_quickly_from(archive: str) -> None:
    bytecode = read_bytecode(archive)

    class Importer(zipimport.zipimporter):
        def get_filename(self, fullname: str) -> str:
            """zipimport would compile the module, only to learn whether its name ends in .py or .pyc."""
            stem = os.path.join(self.archive, self.prefix + fullname.rpartition(".")[2])
            return stem + ("/__init__.py" if self.is_package(fullname) else ".py")

        def get_code(self, fullname: str) -> "CodeType":
            compiled = bytecode.get(self.get_filename(fullname)[len(archive) + 1 :])
            return marshal.loads(compiled) if compiled else super().get_code(fullname)

    def hook(path: str) -> Importer:
        if not (path + "/").startswith(archive + "/"):
            raise ImportError
        return Importer(path)

    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.pop(archive, None)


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
