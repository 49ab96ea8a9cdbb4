"""Standalone folders side by side: each release in a folder of its own, and one link to the release in use.

    /usr/local/lib/numalaunch -> numalaunch-0.3.0-1f2e3d4c5b6a

An engine names the runtime by the link, and a container mounts the real folder. So an upgrade needs no restart, and
takes no file from under a running container.
"""

import os
import shutil
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ...model.errors import LaunchError
from .config_file import NotUnderstood
from .engine import NAME, PROGRAM, output_of

# What scripts/build-standalone writes. All else in a folder, such as etc/, is the operator's.
_BUILT = (NAME, PROGRAM, "bin", "contents", "lib", "licenses", "packages")


@dataclass(frozen=True)
class Release:
    """A built folder that runs on this machine."""

    folder: Path
    version: str
    build: str

    @classmethod
    def at(cls, folder: Path) -> "Release":
        if not is_built(folder):
            raise LaunchError(
                f"--folder {folder} is not a standalone folder of 0.3.0 or later; "
                "name one that scripts/build-standalone wrote, or that a release's archive holds"
            )
        try:
            return cls(folder, build=_build_of(folder), version=_version_of(folder))
        except NotUnderstood as reason:
            raise LaunchError(f"--folder {folder} does not work here ({reason}); build or unpack it again") from None

    def is_at(self, link: Path) -> bool:
        """Return whether the link leads to a whole copy of this release."""
        try:
            return is_built(link) and _build_of(link) == self.build
        except NotUnderstood:
            return False

    def free_name(self, link: Path) -> Path:
        """Return the folder that a new copy will have."""
        return _free_name(link, f"{self.version}-{self.build}")

    def install(self, link: Path, settings_from: Path) -> None:
        """Copy the release beside any earlier one, add the operator's files, and point the link at it."""
        link.parent.mkdir(parents=True, exist_ok=True)
        home = self.free_name(link)
        with tempfile.TemporaryDirectory(prefix=f".{link.name}-", dir=link.parent) as work:
            copy = Path(work, "copy")
            self._copy_to(copy)
            _carry_over(settings_from, copy)
            _build_of(copy)
            _flush(copy)
            new_link = Path(work, "link")
            new_link.symlink_to(home.name)
            copy.rename(home)
            if link.is_dir() and not link.is_symlink():
                _set_aside(link)
            new_link.replace(link)

    def _copy_to(self, copy: Path) -> None:
        """Copy the build with modes that let every user read it, and only its owner change it."""
        copy.mkdir()
        copy.chmod(0o755)
        for path in _built_paths(self.folder):
            target = copy / path.relative_to(self.folder)
            if path.is_symlink():
                target.symlink_to(os.readlink(path))
                continue
            if path.is_dir():
                target.mkdir()
            else:
                shutil.copyfile(path, target)
            target.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def is_built(folder: Path) -> bool:
    return all((folder / name).exists() for name in _BUILT)


def require_ours_or_free(link: Path) -> None:
    """Refuse to put the link where something other than a release lies."""
    is_empty = link.is_dir() and not any(link.iterdir())
    is_a_release = (link / PROGRAM).exists() or (link / "lib" / "numalaunch-ld").exists()
    if link.exists() and not is_empty and not is_a_release:
        raise LaunchError(f"--into {link} holds other files; name a new place, such as {link / NAME}")


def _built_paths(folder: Path) -> list[Path]:
    paths = []
    for name in _BUILT:
        paths += [folder / name, *sorted((folder / name).rglob("*"))]
    return paths


def _build_of(folder: Path) -> str:
    """Return the name of the build. This fails unless the folder is whole, and may be run where it lies."""
    return output_of(str(folder / NAME), "--verify-folder").strip().rpartition(" ")[2]


def _version_of(folder: Path) -> str:
    return output_of(str(folder / NAME), "--version").strip().rpartition(" ")[2]


def _carry_over(earlier: Path, copy: Path) -> None:
    """Copy the runtime's settings, and whatever else the operator has put beside the build."""
    for path in earlier.iterdir():
        if path.name in _BUILT:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, copy / path.name, symlinks=True)
        else:
            shutil.copy2(path, copy / path.name, follow_symlinks=False)
    _keep_relative_links(earlier.resolve(), copy)
    if not os.path.lexists(copy / "etc"):
        (copy / "etc").mkdir()


def _keep_relative_links(earlier: Path, copy: Path) -> None:
    """Make etc and etc/runtime lead where they led, if they are relative links out of the folder."""
    for name in ("etc", "etc/runtime"):
        if not (earlier / name).is_symlink():
            continue
        target = Path(os.path.normpath((earlier / name).parent / os.readlink(earlier / name)))
        if not target.is_relative_to(earlier):
            (copy / name).unlink()
            (copy / name).symlink_to(target)
        return


def _flush(folder: Path) -> None:
    """Put the copy on disk, so that a node which loses power does not come back with a link to empty files."""
    for path in _built_paths(folder):
        if not path.is_symlink():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _set_aside(folder: Path) -> None:
    """Make way for the link. The mounts of running containers follow a folder that is renamed."""
    if any(folder.iterdir()):
        folder.rename(_free_name(folder, "earlier"))
    else:
        folder.rmdir()


def _free_name(link: Path, suffix: str) -> Path:
    name = link.with_name(f"{link.name}-{suffix}")
    numbers = count(2)
    while os.path.lexists(name):
        name = link.with_name(f"{link.name}-{suffix}.{next(numbers)}")
    return name
