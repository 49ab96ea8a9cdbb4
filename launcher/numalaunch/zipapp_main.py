"""The zipapp's `__main__.py`. Any Python 3 must be able to parse it, to say that it is too old."""

import os
import sys
import zipimport


class CompileOnce(zipimport.zipimporter):
    """zipimport compiles each module twice, the first time only to learn whether its name ends in .py or .pyc."""

    def get_filename(self, fullname: str) -> str:
        stem = os.path.join(self.archive, self.prefix + fullname.rpartition(".")[2])
        return stem + ("/__init__.py" if self.is_package(fullname) else ".py")


def import_with_one_compile(archive: str) -> None:
    def hook(path: str) -> CompileOnce:
        if not (path + "/").startswith(archive + "/"):
            raise ImportError
        return CompileOnce(path)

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
    import_with_one_compile(os.path.dirname(__file__))

    from numalaunch.__main__ import main as launch

    sys.exit(launch())


if __name__ == "__main__":
    main()
