"""Write a set of files into the --out folder, all or none."""

import os
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ..model.errors import LaunchError
from ..model.phrases import quoted


def require_absent(folder: Path, names: Iterable[str]) -> None:
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise LaunchError(
            f"{quoted(str(folder))} from --out already holds {', '.join(taken)}; "
            "name another folder, or pass --force to overwrite"
        )


def write_files(folder: Path, files: Mapping[str, bytes], private: Collection[str] = ()) -> None:
    """Write the files aside, and then move them all in.

    Those that are not private are readable by all, whatever the umask, since containers run as other users.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".numalaunch-", dir=folder) as drafts:
            for name, data in files.items():
                if (folder / name).is_dir():
                    raise IsADirectoryError(0, f"{name} is a folder")
                Path(drafts, name).write_bytes(data)
                Path(drafts, name).chmod(0o600 if name in private else 0o644)
            for name in files:
                Path(drafts, name).replace(folder / name)
    except OSError as error:
        raise LaunchError(f"cannot write to {quoted(str(folder))} from --out: {error.strerror}; name another") from None
