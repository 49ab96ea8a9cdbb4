"""Pack the launcher and its pure-Python libraries into one file that any Python from 3.10 can run."""

import io
import os
import stat
import subprocess
import sys
import tempfile
import zipfile
import zipimport
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

from ..model.errors import LaunchError

ZIPAPP = "numalaunch.pyz"
# Not `env -S python3 -I`, which BusyBox's env refuses.
SHEBANG = b"#!/usr/bin/env python3\n"
OWN_PACKAGES = ("numalaunch", "numalaunch_native")
# The distribution that holds each bundled package.
LIBRARIES = {"click": "click", "tomlkit": "tomlkit", "yaml": "PyYAML"}
_PACKAGE = Path(__file__).parents[1]
_DEBIAN_PACKAGES = Path("/usr/lib/python3/dist-packages")
# Every Python below a launch reads the archive's whole index to find the hook, so each member costs them all time.
_LEFT_OUT = (".pyc", ".so", ".orig", ".rej", "~", "py.typed", "click/testing.py", "click/_winconsole.py")
_OTHER_LAYERS = ("api", "cli", "bench", "deploy", "replicas", "live")
_NOT_IN_A_LAUNCH = (*LIBRARIES, *(f"numalaunch/{layer}/" for layer in _OTHER_LAYERS))


def build_zipapp() -> bytes:
    """Return the zipapp of the packages that this Python imports.

    Paths, times and modes on disk do not show in it. It holds bytecode for this release of Python. Any other passes
    over that, and compiles the sources at each start.
    """
    if __spec__ and isinstance(__spec__.loader, zipimport.zipimporter):
        return Path(__spec__.loader.archive).read_bytes()
    members: dict[str, bytes] = {}
    for package in (*OWN_PACKAGES, *LIBRARIES):
        members.update(_package_files(package))
    members["__main__.py"] = members.pop("numalaunch/zipapp_main.py")
    sources = {name: data for name, data in members.items() if _is_worth_compiling(name)}
    members.update(_bytecode(sources))
    members["licenses/numalaunch.txt"] = _own_licence()
    for distribution in LIBRARIES.values():
        members[f"licenses/{distribution}.txt"] = licence(distribution)
    return SHEBANG + _archive(members)


def licence(distribution: str) -> bytes:
    """Return the licence of an installed distribution, which must go with any copy of it."""
    with suppress(metadata.PackageNotFoundError):
        installed = metadata.distribution(distribution)
        for file in installed.files or []:
            if file.name.startswith("LICENSE") and file.parts[0].endswith(".dist-info"):
                return Path(str(file.locate())).read_bytes()
        is_debians = Path(str(installed.locate_file(""))) == _DEBIAN_PACKAGES
        notice = Path("/usr/share/doc", f"python3-{distribution.lower().removeprefix('py')}", "copyright")
        if is_debians and notice.is_file():
            return notice.read_bytes()
    raise LaunchError(f"the installed {distribution} has no licence file to bundle; reinstall it with pip")


def _own_licence() -> bytes:
    in_checkout = _PACKAGE.parents[1] / "LICENSE"
    if _PACKAGE.parent.name == "launcher" and in_checkout.is_file():
        return in_checkout.read_bytes()
    return licence("numalaunch")


def _package_files(package: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name in the archive and the content of each file that a package needs."""
    spec = util.find_spec(package)
    if not spec or not spec.origin:
        raise LaunchError(f"cannot bundle {package}, which this Python lacks; reinstall numalaunch with pip")
    folder = Path(spec.origin).parent
    for path in folder.rglob("*"):
        name = path.relative_to(folder.parent)
        hidden = any(part.startswith((".", "#", "__pycache__")) for part in name.parts)
        if path.is_file() and not hidden and not name.as_posix().endswith(_LEFT_OUT):
            yield name.as_posix(), path.read_bytes()


def _is_worth_compiling(name: str) -> bool:
    """Return whether a launch or the hook may import this member. A layer's __init__.py holds only a docstring."""
    is_layer = name.startswith("numalaunch/") and name.endswith("/__init__.py")
    return name.endswith(".py") and not is_layer and not name.startswith(_NOT_IN_A_LAUNCH)


def _bytecode(sources: Mapping[str, bytes]) -> dict[str, bytes]:
    """Compile a .pyc for each source.

    A fresh Python does it, since the bytes depend on the hash seed and on the strings that a process holds.
    """
    # A Python that is built as a shared library may need its LD_LIBRARY_PATH to start.
    env = {name: value for name, value in os.environ.items() if name == "PYTHONHOME" or not name.startswith("PYTHON")}
    env["PYTHONHASHSEED"] = "0"
    python = [sys.executable, "-B", "-S", "-X", "no_debug_ranges"]
    command = [*python, "-m", "compileall", "-q", "-b", "--invalidation-mode=unchecked-hash", *sorted(sources)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name, source in sources.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(source)
            subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            return {f"{name}c": Path(folder, f"{name}c").read_bytes() for name in sources}
    except OSError as error:
        raise LaunchError(f"cannot compile the zipapp: {error.strerror}; set TMPDIR to a writable folder") from None
    except subprocess.CalledProcessError as error:
        reason = error.stdout.decode(errors="replace").strip().rpartition("\n")[2]
        raise LaunchError(
            f"{sys.executable} cannot compile numalaunch ({reason}); reinstall numalaunch with pip"
        ) from None


def _archive(members: Mapping[str, bytes]) -> bytes:
    """Zip the members uncompressed, since zlib builds differ in their output, and some Pythons have none."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(members):
            entry = zipfile.ZipInfo(name)
            entry.create_system = 3  # Unix, whose modes the next line gives
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(entry, members[name])
    return buffer.getvalue()
