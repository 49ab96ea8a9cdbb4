"""What an engine may ask about the files around its command: its release, its config and its weights."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ..model.errors import LaunchError
from ..model.parsers import natural
from ..model.phrases import unopened
from ..model.workload import Weights
from ..system.reader import Reader
from .interpreter import interpreter_of
from .program import Program, head_of
from .weights import read_weights

_listing = Reader("").names


class Unreadable(Exception):
    """A file that only the server can read: a pipe, or one that its shell has yet to write."""


class Release(NamedTuple):
    """An installed package's version: `0.30.0+cpu` has the number (0, 30, 0) and the build "cpu"."""

    number: tuple[int, ...]
    build: str = ""

    @classmethod
    def parse(cls, text: str) -> Release:
        public, _, build = text.partition("+")
        suffix = public.lstrip("0123456789.")  # such as rc1
        numbers = [natural(part) or 0 for part in public.removesuffix(suffix).split(".")]
        major, minor, patch, *_ = (*numbers, 0, 0)
        return cls((major, minor, patch), build.lower())


class Installation:
    """This answers an engine's questions about the files around its command.

    With `live` off, as under --machine, no package counts as installed and every tool counts as present.
    `mounts` gives the host's path for each that is mounted in the container where the command will run.
    """

    def __init__(self, program: Program, live: bool, mounts: Mapping[str, str] | None = None) -> None:
        self._program = program
        self.live = live
        self._mounts = mounts or {}

    def release(self, package: str) -> Release | None:
        return Release.parse(self._versions[package]) if package in self._versions else None

    @cached_property
    def _versions(self) -> dict[str, str]:
        """Read each package's version from the name of its dist-info folder, in the command's own environment."""
        versions: dict[str, str] = {}
        for entry in fnmatch.filter(self._site_entries, "*.dist-info"):
            name, _, version = entry.removesuffix(".dist-info").rpartition("-")
            versions.setdefault(name.lower().replace("-", "_"), version)
        return versions

    @cached_property
    def _site_entries(self) -> list[str]:
        if not self.live:
            return []
        return [entry for folder in self._site_folders() for entry in _listing(folder)]

    def has_any_module(self, names: Collection[str]) -> bool:
        """Say whether the command's Python has a top-level module or a distribution with one of these names."""
        # A distribution's name goes on with its version, and that of a module in one file with its suffix.
        return any(entry.partition("-")[0].partition(".")[0] in names for entry in self._site_entries)

    def lacks(self, package: str) -> bool:
        """Return whether a package was looked for in vain, so that nothing may be assumed of its release."""
        return self.live and self.release(package) is None

    def has_program(self, name: str) -> bool:
        return not self.live or self._program.which(name) is not None

    def may_set_memory_policy(self) -> bool:
        if not self.live:
            return True
        try:
            from numalaunch_native import Numa  # it needs ctypes, which some Pythons lack

            Numa().get_policy()  # seccomp profiles allow or refuse the policy calls together
        except (OSError, ImportError):
            return False
        return True

    def libraries(self, subfolder: str = "") -> list[str]:
        """List the files beside the program and in its prefix's lib, or only those of `subfolder` if lib has that."""
        if not self.live or not self._program.words:
            return []
        path = self._program.which(self._program.words[0])
        if not path:
            return []
        folder = os.path.dirname(os.path.realpath(path))
        in_lib = _listing(f"{folder}/../lib/{subfolder}")
        if subfolder and in_lib:
            return in_lib
        return [*_listing(folder), *in_lib]

    def config(self, path: str, source: str) -> dict[Any, Any]:
        """Read an engine's YAML config. It raises Unreadable for a file that only the server can read."""
        path = self._on_host(path)
        shell_text = self._program.shell_text
        may_be_rewritten = shell_text.count(os.path.basename(path)) > 1
        may_be_written_later = bool(shell_text) and not os.path.exists(path)
        is_special_file = os.path.exists(path) and not os.path.isfile(path)
        if may_be_rewritten or may_be_written_later or is_special_file:
            raise Unreadable(unopened(path))
        try:
            from ..config.yamlfile import load_mapping
        except ImportError:
            raise LaunchError(f"reading {path} from {source} needs PyYAML; install it, or use the zipapp") from None
        return load_mapping(path, source)

    def scratch_folder(self) -> str:
        folders = (self._program.env.get("TMPDIR", ""), "/tmp", "/dev/shm")
        return next((folder for folder in folders if os.path.isabs(folder) and os.access(folder, os.W_OK)), "/tmp")

    def weights(self, model: str, revision: str = "", hub: str = "") -> Weights:
        """Find the weights at a local path, or of a repository in the Hugging Face cache.

        `hub` is that cache's folder, if the engine's command names one.
        """
        if not model:
            return Weights()
        path = self._on_host(model)
        if not os.path.exists(path):
            path = self._cached_repository(model, hub)
        return read_weights(path, revision) if path else Weights()

    def _cached_repository(self, model: str, hub: str) -> str:
        env = self._program.env
        caches = env.get("XDG_CACHE_HOME") or "~/.cache"
        home = env.get("HF_HOME") or f"{caches}/huggingface"
        hub = hub or env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
        if hub.startswith("~/") and env.get("HOME"):
            hub = env["HOME"] + hub[1:]
        folder = self._on_host(f"{hub}/models--{model.replace('/', '--')}")
        return folder if os.path.isdir(folder) else ""

    def _on_host(self, path: str) -> str:
        """Return where the launcher finds a path of the command, by the deepest mount that holds it."""
        path = self._program.path(path)
        for inside in sorted(self._mounts, key=len, reverse=True):
            if f"{path}/".startswith(f"{inside.rstrip('/')}/"):
                return self._mounts[inside] + path[len(inside.rstrip("/")) :]
        return path

    def _site_folders(self) -> Iterator[str]:
        """Yield the folders in which the command's Python looks for packages, in its own order."""
        program = self._program
        yield from (program.path(folder) for folder in program.env.get("PYTHONPATH", "").split(":") if folder)

        first_word = program.words[0] if program.words else "python3"
        executable = program.which(program.python or first_word)
        interpreter = None
        if not program.python:
            interpreter = interpreter_of(program, executable) or program.which("python3")
        for path in dict.fromkeys(filter(None, (executable, interpreter))):
            prefix = os.path.dirname(os.path.dirname(os.path.abspath(path)))
            yield from _sites_under(prefix)
            config = head_of(f"{prefix}/pyvenv.cfg")
            is_closed_venv = config and "include-system-site-packages = true" not in config
            if is_closed_venv:
                return

        # The user's and the system's packages come last.
        if python := interpreter or executable:
            prefix = os.path.dirname(os.path.dirname(os.path.realpath(python)))
            for base in (f"{program.env.get('HOME', '')}/.local", f"{prefix}/local", prefix):
                yield from _sites_under(base)


def _sites_under(prefix: str) -> Iterator[str]:
    libs = [f"{prefix}/lib"]
    if not os.path.islink(f"{prefix}/lib64"):  # a link would only lead to lib again
        libs.append(f"{prefix}/lib64")
    for lib in libs:
        for python in _listing(lib):
            if python.startswith("python3"):
                yield f"{lib}/{python}/site-packages"
                yield f"{lib}/{python}/dist-packages"
