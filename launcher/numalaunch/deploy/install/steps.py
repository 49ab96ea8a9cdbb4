"""Install or remove the runtime: decide and check everything first, and only then write."""

import os
from dataclasses import dataclass
from pathlib import Path

from ...launch.process import STANDALONE, say
from ...model.errors import LaunchError
from . import releases
from .chain import LINK, Chain, chain_to
from .config_file import ConfigFile, NotUnderstood
from .engine import NAME, PROGRAM, ContainerEngine
from .releases import Release


@dataclass(frozen=True)
class Request:
    folder: Path | None  # the build to copy, where it is not the one that is running
    link: Path
    dry_run: bool

    @property
    def program(self) -> str:
        return str(self.link / PROGRAM)


def copy_only(request: Request) -> None:
    """Copy the release, for an engine whose configuration the operator edits."""
    release = _release_to_copy(request)
    settings_from = _folder_with_settings(request.link) or release.folder
    _place(request, release, settings_from, Chain("runc"))
    print(f"The runtime's program is {request.program}.")


def install(engine: ContainerEngine, path: Path, request: Request) -> None:
    """Copy the release and register it, and print what was done."""
    release = _release_to_copy(request)
    config = ConfigFile(path, "")
    try:
        config = ConfigFile.read(path)
        config.require_not_generated()
        registration = engine.add(config, request.program)
        settings_from = _folder_with_settings(request.link, registration.earlier_program) or release.folder
        chain = chain_to(registration.leads_to, settings_from)
        verdict = _verdict(engine, config, registration.text)
    except NotUnderstood as reason:
        raise LaunchError(
            f"cannot edit {path}: {reason}. Nothing was changed.\n\n"
            "To register the runtime by hand:\n"
            f"- run this command again with `none` in place of `{engine.name.lower()}`, which only copies the folder\n"
            f"- if the default runtime is not runc, link {request.link / LINK} to its program\n"
            "- add these lines to the file, or to what it is generated from\n\n"
            f"{engine.lines_to_add(config, request.program)}"
        ) from None

    if registration.text != config.text and not request.dry_run:
        config.require_writable()
    _place(request, release, settings_from, chain)
    for warning in (*registration.warnings, *chain.warnings):
        say(f"numalaunch: warning: {warning}")
    if registration.text == config.text:
        print(f"{path} has the runtime {NAME} already, and is unchanged.")
    elif request.dry_run:
        print(verdict, config.difference(registration.text), sep="\n")
    else:
        config.replace(registration.text)
        print(f"Added the runtime {NAME} to {path}. It leads on to {chain.program}.", verdict, sep="\n")
    if not request.dry_run:
        print(f"\nIf {engine.name} has not read that entry yet, run:\n  {engine.restart}")
        print(f"Then test it:\n  {engine.test}")


def remove(engine: ContainerEngine, path: Path, request: Request) -> None:
    """Take the entry out. The folders stay, since running containers need them."""
    try:
        config = ConfigFile.read(path)
        text = engine.remove(config)
        if text == config.text:
            print(f"{config.path} has no runtime {NAME}, and is unchanged.")
            return
        config.require_not_generated()
        verdict = _verdict(engine, config, text)
    except NotUnderstood as reason:
        raise LaunchError(
            f"cannot edit {path}: {reason}. Nothing was changed. To remove the runtime by hand, delete its entry {NAME}"
        ) from None

    if request.dry_run:
        print(verdict, config.difference(text), sep="\n")
        return
    config.replace(text)
    print(f"Took the runtime {NAME} out of {config.path}.", verdict, sep="\n")
    print(f"\nRecreate the containers that use it, and run:\n  {engine.restart}")
    print(
        f"After that you may delete {request.link} and the folders {request.link}-*, unless another engine uses them."
    )


def _release_to_copy(request: Request) -> Release:
    release = Release.at(request.folder or _own_folder())
    releases.require_ours_or_free(request.link)
    return release


def _own_folder() -> Path:
    if not STANDALONE:
        raise LaunchError(
            "the runtime is part of the standalone folder, and this launcher is not; pass --folder DIR, "
            "with a folder that scripts/build-standalone wrote or that a release's archive holds"
        )
    return Path(STANDALONE)


def _folder_with_settings(link: Path, earlier_program: str = "") -> Path | None:
    """Return the release that this one follows: that at the link, or that which the entry has named until now."""
    candidates = [link]
    if os.path.isabs(earlier_program):
        candidates.insert(0, Path(os.path.realpath(earlier_program)).parent)
    return next((folder for folder in candidates if (folder / "etc").is_dir() and (folder / "lib").is_dir()), None)


def _verdict(engine: ContainerEngine, config: ConfigFile, text: str) -> str:
    """Have the engine check a change, and return a sentence that says whether it could."""
    if text == config.text:
        return ""
    try:
        checked = engine.check(config, text)
    except OSError as error:
        raise LaunchError(f"cannot write a draft to check: {error.strerror}; set TMPDIR to a writable folder") from None
    if checked:
        return f"{engine.name} has checked the result."
    return f"The result is not checked: this machine has no {engine.name} that can check such a file."


def _place(request: Request, release: Release, settings_from: Path, chain: Chain) -> None:
    """Make the link lead to this release, and the release to the next runtime."""
    link = request.link
    try:
        has_the_settings = settings_from == release.folder or settings_from.resolve() == link.resolve()
        if has_the_settings and release.is_at(link):
            print(f"{link} is numalaunch {release.version} already.")
        elif request.dry_run:
            print(f"Would copy {release.folder} to {release.free_name(link)}, and link {link} to it.")
        else:
            release.install(link, settings_from)
            print(f"Copied numalaunch {release.version} to {link.resolve()}, and linked {link} to it.")
        if chain.needs_link and request.dry_run:
            print(f"Would link {link / LINK} to {chain.program}.")
        elif chain.needs_link:
            (link / LINK).parent.mkdir(exist_ok=True)
            (link / LINK).symlink_to(chain.program)
            print(f"Linked {link / LINK} to {chain.program}, the default runtime.")
    except (OSError, NotUnderstood) as error:
        reason = getattr(error, "strerror", None) or error
        raise LaunchError(
            f"cannot install in {link.parent}: {reason}; run this as root, or name another place with --into"
        ) from None
