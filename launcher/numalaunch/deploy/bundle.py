"""Pack the launcher and its pure-Python libraries into one file that any Python from 3.10 can run."""

from __future__ import annotations

import io
import marshal
import os
import stat
import subprocess
import sys
import zipfile
import zipimport
from collections.abc import Iterator, Mapping
from importlib import metadata, util
from pathlib import Path

from ..model.errors import LaunchError

# Not `env -S python3 -I`, which BusyBox's env refuses.
SHEBANG = b"#!/usr/bin/env python3\n"
OWN_PACKAGES = ("numalaunch", "numalaunch_native")
LIBRARIES = {"click": "click", "yaml": "PyYAML"}
_LEFT_OUT = (".pyc", ".so", ".orig", ".rej", "~")
_PACKAGE = Path(__file__).parents[1]
_NOT_IN_A_LAUNCH = (*LIBRARIES, *(f"numalaunch/{layer}/" for layer in ("cli", "bench", "deploy", "replicas", "live")))
_HOOK_FOLDER = "numalaunch/launch/hook/"
_UNCHECKED_PYC_HEADER = util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # PEP 552
_COMPILER = """
import marshal, sys
sources = marshal.loads(sys.stdin.buffer.read())
compiled = {name: marshal.dumps(compile(text, name, "exec")) for name, text in sources.items()}
sys.stdout.buffer.write(marshal.dumps(compiled))
"""


def build_zipapp() -> bytes:
    """The zipapp of the packages that this Python imports. Paths, times and modes on disk do not show in it.

    It holds bytecode for this release of Python. Any other compiles the sources at each start.
    """
    if __spec__ and isinstance(__spec__.loader, zipimport.zipimporter):
        return Path(__spec__.loader.archive).read_bytes()
    members = {name: data for package in (*OWN_PACKAGES, *LIBRARIES) for name, data in _package_files(package)}
    members["__main__.py"] = members.pop("numalaunch/zipapp_main.py")
    members.update(_bytecode_members(members))
    members["licenses/numalaunch.txt"] = _own_licence()
    members.update({f"licenses/{name}.txt": licence(name) for name in LIBRARIES.values()})
    return SHEBANG + _archive(members)


def licence(distribution: str) -> bytes:
    try:
        files = metadata.files(distribution) or []
    except metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name.startswith("LICENSE") and file.parts[0].endswith(".dist-info"):
            return Path(str(file.locate())).read_bytes()
    raise LaunchError(f"the installed {distribution} has no licence file to bundle; reinstall it with pip")


def _own_licence() -> bytes:
    in_checkout = _PACKAGE.parent.name == "launcher" and (path := _PACKAGE.parents[1] / "LICENSE").is_file()
    return path.read_bytes() if in_checkout else licence("numalaunch")


def _package_files(package: str) -> Iterator[tuple[str, bytes]]:
    spec = util.find_spec(package)
    if not spec or not spec.origin:
        raise LaunchError(f"cannot bundle {package}, which this Python lacks; reinstall numalaunch with pip")
    folder = Path(spec.origin).parent
    for path in folder.rglob("*"):
        name = path.relative_to(folder.parent)
        hidden = any(part.startswith((".", "#", "__pycache__")) for part in name.parts)
        if path.is_file() and not hidden and not path.name.endswith(_LEFT_OUT):
            yield name.as_posix(), path.read_bytes()


def _bytecode_members(members: Mapping[str, bytes]) -> dict[str, bytes]:
    """Two members for zipapp_main.py to read, and a .pyc for each module that is loaded before that can run."""
    names = sorted(name for name in members if name.endswith(".py") and not name.startswith(_NOT_IN_A_LAUNCH))
    apart, index, together = {}, {}, b""
    for name, code in _compile({name: members[name] for name in names}).items():
        if name == "__main__.py" or name.startswith(_HOOK_FOLDER):
            apart[f"{name}c"] = _UNCHECKED_PYC_HEADER + code
        else:
            module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            index[module] = (name, len(together), len(together) + len(code))
            together += code
    # Version 2 of the format does not show which strings this process shares.
    return {f"bytecode-{util.MAGIC_NUMBER.hex()}": together, "bytecode-index": marshal.dumps(index, 2), **apart}


def _compile(sources: dict[str, bytes]) -> dict[str, bytes]:
    """In a fresh Python: what marshal writes depends on the hash seed, and on the strings that a process holds."""
    # A Python that is built as a shared library may need its LD_LIBRARY_PATH to start.
    env = {name: value for name, value in os.environ.items() if name == "PYTHONHOME" or not name.startswith("PYTHON")}
    command = [sys.executable, "-S", "-X", "no_debug_ranges", "-c", _COMPILER]
    done = subprocess.run(command, input=marshal.dumps(sources), env=env | {"PYTHONHASHSEED": "0"}, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise LaunchError(f"{sys.executable} cannot compile numalaunch ({reason}); reinstall numalaunch with pip")
    return dict(marshal.loads(done.stdout))


def _archive(members: Mapping[str, bytes]) -> bytes:
    """Stored, not deflated: zlib builds differ in their output, and some Pythons have none."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(members):
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, (stat.S_IFREG | 0o644) << 16
            archive.writestr(entry, members[name])
    return buffer.getvalue()
