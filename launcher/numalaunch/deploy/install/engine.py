"""What `install-runtime` needs to know of a container engine."""

import os
import shutil
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path, PurePath

from ...launch.process import true_environment
from .config_file import ConfigFile, NotUnderstood

NAME = "numalaunch"
PROGRAM = "numalaunch-runc"
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Registration:
    """A configuration with our entry in it."""

    text: str
    leads_to: str  # the default runtime's program; empty for runc, and where the default is ours
    earlier_program: str = ""  # what our entry named before, if there was one
    warnings: tuple[str, ...] = ()


class ContainerEngine(ABC):
    """Edits the text of one engine's configuration. Any method may raise NotUnderstood."""

    name: str
    restart: str
    test: str

    @abstractmethod
    def usual_config(self) -> Path:
        """Return the file that this machine's engine reads."""

    @abstractmethod
    def add(self, config: ConfigFile, program: str) -> Registration:
        """Return the configuration with an entry for `program`. One that has it already comes back as it is."""

    @abstractmethod
    def remove(self, config: ConfigFile) -> str:
        """Return the text without our entry."""

    @abstractmethod
    def check(self, config: ConfigFile, text: str) -> bool:
        """Have the engine read an edited `text`, without starting. Return False if it has no way to do so."""

    @abstractmethod
    def lines_to_add(self, config: ConfigFile, program: str) -> str:
        """Return the entry for someone who must add it by hand."""


def is_ours(program: str) -> bool:
    """Return whether a runtime's program is numalaunch-runc, under any name."""
    real = os.path.realpath(find_program(program) or program)
    return PROGRAM in (PurePath(program).name, PurePath(real).name)


def next_runtime(default_program: str) -> str:
    """Return what our runtime must hand over to, given the program of the engine's default runtime."""
    if default_program == "runc" or is_ours(default_program):
        return ""
    return default_program


def require_our_entry(program: str) -> None:
    """Refuse to touch an entry that only shares our name."""
    if not is_ours(program):
        raise NotUnderstood(f"its runtime {NAME} runs {program or 'runc'!r}, and not {PROGRAM}; rename that entry")


def find_program(name: str) -> str | None:
    """Look on the user's PATH, and then where systemd looks for an engine and its runtimes."""
    folders = [*os.get_exec_path(true_environment()), *_SYSTEM_FOLDERS]
    return shutil.which(name, path=os.pathsep.join(filter(os.path.isabs, folders)))


def output_of(program: str, *arguments: str | Path) -> str:
    """Run a program and return what it prints. A failure raises NotUnderstood with its last words."""
    try:
        done = subprocess.run(
            [program, *arguments],
            env=true_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except OSError as error:
        raise NotUnderstood(f"{program} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise NotUnderstood(f"{program} did not answer in {_PATIENCE_SECONDS} s") from None
    if done.returncode:
        last_line = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise NotUnderstood(f"{program} fails with {last_line!r}")
    return done.stdout
