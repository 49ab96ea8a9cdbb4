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
from ..model.plan import Weights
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
        leading = public[: len(public) - len(public.lstrip("0123456789."))]
        return cls(tuple(natural(part) or 0 for part in [*leading.split("."), "", ""][:3]), build.lower())


class Installation:
    """With `live` off, as under --machine, nothing counts as installed and every tool as present.

    `mounts` gives the host's path for each that is mounted in the container where the command will run.
    """

    def __init__(self, program: Program, live: bool, mounts: Mapping[str, str] | None = None) -> None:
        self._program, self.live, self._mounts = program, live, mounts or {}

    def release(self, package: str) -> Release | None:
        return Release.parse(self._versions[package]) if package in self._versions else None

    @cached_property
    def _versions(self) -> dict[str, str]:
        """From the names of the dist-info folders, in the environment that the command will use."""
        versions: dict[str, str] = {}
        for folder in self._site_folders() if self.live else ():
            for entry in fnmatch.filter(_listing(folder), "*.dist-info"):
                name, _, version = entry.removesuffix(".dist-info").rpartition("-")
                versions.setdefault(name.lower().replace("-", "_"), version)
        return versions

    def has_any_module(self, names: Collection[str]) -> bool:
        """Say whether the command's Python has a top-level module or a distribution with one of these names."""
        entries = (entry for folder in self._site_folders() for entry in _listing(folder))
        return self.live and any(entry.partition("-")[0] in names for entry in entries)

    def lacks(self, package: str) -> bool:
        """Whether it was looked for in vain, so that nothing may be assumed of its release."""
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
        """The names of the files beside the program and in its prefix's lib, or only in its own folder there."""
        path = self._program.which(self._program.words[0]) if self.live and self._program.words else None
        folder = os.path.dirname(os.path.realpath(path)) if path else None
        in_lib = _listing(f"{folder}/../lib/{subfolder}") if folder else []
        return in_lib if not folder or (subfolder and in_lib) else [*_listing(folder), *in_lib]

    def config(self, path: str, source: str) -> dict[Any, Any]:
        path = self._on_host(path)
        shell_text = self._program.shell_text
        may_be_rewritten = shell_text.count(os.path.basename(path)) > 1
        if may_be_rewritten or (not os.path.isfile(path) and (shell_text or os.path.exists(path))):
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
        """Of a local path, or of a repository in the Hugging Face cache; `hub` names that cache if the engine does."""
        path = self._on_host(model) if model else ""
        if model and not os.path.exists(path):
            path = self._cached_repository(model, hub)
        return read_weights(path, revision) if path else Weights()

    def _cached_repository(self, model: str, hub: str) -> str:
        env = self._program.env
        caches = env.get("XDG_CACHE_HOME") or "~/.cache"
        hub = hub or env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or ""
        hub = hub or f"{env.get('HF_HOME') or f'{caches}/huggingface'}/hub"
        if hub.startswith("~/") and env.get("HOME"):
            hub = env["HOME"] + hub[1:]
        folder = self._on_host(f"{hub}/models--{model.replace('/', '--')}")
        return folder if os.path.isdir(folder) else ""

    def _on_host(self, path: str) -> str:
        path = self._program.path(path)
        for inside in sorted(self._mounts, key=len, reverse=True):
            if f"{path}/".startswith(f"{inside.rstrip('/')}/"):
                return self._mounts[inside] + path[len(inside.rstrip("/")) :]
        return path

    def _site_folders(self) -> Iterator[str]:
        program = self._program
        yield from (program.path(folder) for folder in program.env.get("PYTHONPATH", "").split(":") if folder)
        script = self._program.which(program.python or (program.words[0] if program.words else "python3"))
        interpreter = None if program.python else interpreter_of(program, script)
        if not (program.python or interpreter):
            interpreter = self._program.which("python3")
        for path in dict.fromkeys(filter(None, (script, interpreter))):
            prefix = os.path.dirname(os.path.dirname(os.path.abspath(path)))
            yield from _sites_under(prefix)
            config = head_of(f"{prefix}/pyvenv.cfg")
            if config and "include-system-site-packages = true" not in config:
                return
        if python := interpreter or script:
            prefix = os.path.dirname(os.path.dirname(os.path.realpath(python)))
            for base in (f"{program.env.get('HOME', '')}/.local", f"{prefix}/local", prefix):
                yield from _sites_under(base)


def _sites_under(prefix: str) -> Iterator[str]:
    for lib in ("lib", "lib64"):
        if lib == "lib" or not os.path.islink(f"{prefix}/{lib}"):
            for python in _listing(f"{prefix}/{lib}"):
                if python.startswith("python3"):
                    yield from (f"{prefix}/{lib}/{python}/{kind}-packages" for kind in ("site", "dist"))
