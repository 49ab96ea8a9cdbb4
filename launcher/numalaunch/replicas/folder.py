"""Write a set of files into the --out folder, all or none."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ..model.errors import LaunchError
from ..model.phrases import quoted
from ..system.files import remove, write_whole


def require_absent(folder: Path, names: Iterable[str]) -> None:
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise LaunchError(
            f"{quoted(str(folder))} from --out already holds {', '.join(taken)}; "
            "name another folder, or pass --force to overwrite"
        )


def write_files(folder: Path, files: Mapping[str, bytes], private: Collection[str] = ()) -> None:
    """Files that are not private are readable by all, whatever the umask: containers run as other users."""
    drafts = {name: folder / f".{name}.{os.getpid()}.part" for name in files}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "it is not writable")
        for name, draft in drafts.items():
            if (folder / name).is_dir():
                raise IsADirectoryError(0, f"{name} is a folder")
            write_whole(str(draft), files[name], 0o600)
            draft.chmod(0o600 if name in private else 0o644)
        for name, draft in drafts.items():
            draft.replace(folder / name)
    except OSError as error:
        raise LaunchError(f"cannot write to {quoted(str(folder))} from --out: {error.strerror}; name another") from None
    finally:
        for draft in drafts.values():
            remove(str(draft))
