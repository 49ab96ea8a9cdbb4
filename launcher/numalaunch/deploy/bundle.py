"""Pack the launcher and its pure-Python libraries into one file that any Python from 3.10 can run."""

from __future__ import annotations

import io
import stat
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


def build_zipapp() -> bytes:
    """The zipapp of the packages that this Python imports. Paths, times and modes on disk do not show in it.

    It holds no bytecode, which would serve one Python version only and make the bytes depend on the builder's.
    """
    if __spec__ and isinstance(__spec__.loader, zipimport.zipimporter):
        return Path(__spec__.loader.archive).read_bytes()
    members = {name: data for package in (*OWN_PACKAGES, *LIBRARIES) for name, data in _package_files(package)}
    members["__main__.py"] = members.pop("numalaunch/zipapp_main.py")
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


def _archive(members: Mapping[str, bytes]) -> bytes:
    """Stored, not deflated: zlib builds differ in their output, and some Pythons have none."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(members):
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, (stat.S_IFREG | 0o644) << 16
            archive.writestr(entry, members[name])
    return buffer.getvalue()
