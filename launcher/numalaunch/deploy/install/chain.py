"""The runtime that ours hands over to, which the link etc/runtime in its folder names."""

import os
from dataclasses import dataclass
from pathlib import Path

from .engine import find_program

LINK = "etc/runtime"
_WHERE_PACKAGES_INSTALL = "/usr/bin"


@dataclass(frozen=True)
class Chain:
    """Where our runtime will lead, and whether the link for that has yet to be made."""

    program: str
    needs_link: bool = False
    warnings: tuple[str, ...] = ()


def chain_to(default_program: str, folder: Path) -> Chain:
    """Lead on to the engine's default runtime, unless the folder's settings already name a runtime."""
    default = _located(default_program) if default_program else ""
    link = folder / LINK
    if os.path.lexists(link):
        return _stored_chain(link, default)
    if not default:
        return Chain("runc")
    return Chain(default, needs_link=True, warnings=_if_missing(default))


def _stored_chain(link: Path, default: str) -> Chain:
    stored = os.readlink(link) if link.is_symlink() else str(link)
    warnings = _if_missing(str(link.parent / stored))
    if default and os.path.realpath(link) != os.path.realpath(default):
        warnings += (f"{link} is kept, so the default runtime {default} is not used; to use it, delete that link",)
    return Chain(stored, warnings=warnings)


def _located(program: str) -> str:
    """Return the program's path with its links kept, since crun goes by the name that it is called under.

    One that is not installed yet, as while a node's image is built, gets the path that its package will give it.
    """
    if os.path.isabs(program):
        return program
    return find_program(program) or os.path.join(_WHERE_PACKAGES_INSTALL, program)


def _if_missing(program: str) -> tuple[str, ...]:
    if os.access(program, os.X_OK):
        return ()
    return (
        f"{program} cannot be run, and no container will start under our runtime until it can; "
        f"install it, or point the link {LINK} in the runtime's folder at another runtime",
    )
