"""Keep a few hook files in a temporary folder that only this user can change."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping, Sequence

from ..resolve.hook_variables import FOLDER_PREFIX
from ..system.files import write_whole


def shared_folder(files: Mapping[str, bytes], parents: Sequence[str], mode: int) -> str | None:
    """A folder of these files in the first parent that takes it. Its name follows from them, so launches share it."""
    digest = int.from_bytes(repr((mode, sorted(files.items()))).encode(), "big") % ((1 << 64) - 59)
    for parent in parents:
        folder = f"{parent}/{FOLDER_PREFIX}{os.geteuid()}-{digest:x}"
        try:
            if os.path.isabs(parent) and ":" not in folder and _is_or_becomes_ours(folder, mode):
                for name in files.keys() - os.listdir(folder):
                    write_whole(f"{folder}/{name}", files[name], mode)
                    os.chmod(f"{folder}/{name}", mode)
                return folder
        except OSError:
            continue
    return None


def _is_or_becomes_ours(folder: str, mode: int) -> bool:
    """Anyone can write beside it, so one that another user made or may change is passed over."""
    try:
        os.mkdir(folder, mode)
        os.chmod(folder, mode)
    except FileExistsError:
        pass
    found = os.lstat(folder)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022
