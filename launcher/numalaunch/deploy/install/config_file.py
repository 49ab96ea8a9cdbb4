"""An engine's configuration file, which is read as text and replaced whole or not at all."""

import difflib
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ...model.errors import LaunchError

_BYTE_ORDER_MARK = "\ufeff"
_TOOLS = "k3s|rke2|k0s|ansible|puppet|chef|salt|terraform"
# A person's comment, such as "managed by the platform team" or "do not edit the mirrors", must not match.
_SAYS_GENERATED = re.compile(
    rf"(generated|managed) by ({_TOOLS})|({_TOOLS})[ _]managed(?! *= *false)"
    r"|do not (edit|modify)( *($|[^\w ])| (this file|by hand|manually|directly))",
    re.IGNORECASE,
)
# Early releases of k3s and RKE2 write their file here with no header, and have a template only if the user makes one.
_RANCHERS_FILE = "agent/etc/containerd/config.toml"


class NotUnderstood(Exception):
    """Says why a configuration cannot be edited safely."""


@dataclass(frozen=True)
class ConfigFile:
    """A file as it was read. An editor sees `text`, and `spelt` gives its result the file's own line ends and mark."""

    path: Path
    content: str

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        """Read the file. One that does not exist is empty."""
        try:
            if not path.exists() and not path.is_symlink():
                return cls(path, "")
            if not path.is_file():
                raise LaunchError(f"{path} is not a regular file or a link to one; name the engine's with --config")
            return cls(path, path.read_bytes().decode())
        except OSError as error:
            raise LaunchError(f"cannot read {path}: {error.strerror}; run this as root, or pass --config") from None
        except UnicodeDecodeError:
            raise NotUnderstood(f"{path.name} is not UTF-8 text") from None

    @property
    def text(self) -> str:
        text = self.content.removeprefix(_BYTE_ORDER_MARK)
        return text.replace("\r\n", "\n") if self._has_only_crlf() else text

    def spelt(self, text: str) -> str:
        """Return an edited `text` as the file would hold it."""
        if self._has_only_crlf():
            text = text.replace("\n", "\r\n")
        if self.content.startswith(_BYTE_ORDER_MARK):
            text = _BYTE_ORDER_MARK + text
        return text

    def _has_only_crlf(self) -> bool:
        return 0 < self.content.count("\r\n") == self.content.count("\n")

    def require_not_generated(self) -> None:
        """Refuse a file that another tool writes, since that tool would undo the edit."""
        path = self.path
        for template in (f"{path.name}.tmpl", f"{path.stem}-v3.toml.tmpl", f"{path.stem}-template.toml"):
            if path.with_name(template).exists():
                raise NotUnderstood(f"it is generated from {path.with_name(template)}")
        if path.match(_RANCHERS_FILE):
            raise NotUnderstood("k3s or RKE2 generates it at each start")
        for line in map(str.strip, self.text.splitlines()):
            if line and not line.startswith("#"):
                return
            if _SAYS_GENERATED.search(line):
                raise NotUnderstood(f"another tool generates it, as its header says: {line[:200]!r}")

    def difference(self, text: str) -> str:
        """Return a unified diff from the file to an edited `text`."""
        name = str(self.path)
        return "\n".join(difflib.unified_diff(self.text.splitlines(), text.splitlines(), name, name, lineterm=""))

    def require_writable(self) -> None:
        """Refuse early, so that no release is copied for an entry that cannot be written."""
        folder = next(each for each in self.path.resolve().parents if each.exists())
        if not os.access(folder, os.W_OK):
            raise LaunchError(f"cannot write {self.path}: {folder} is not writable; run this as root, or pass --config")

    def replace(self, text: str) -> None:
        """Write an edited `text`. A link stays a link, and the file keeps its owner, mode and labels."""
        target = self.path.resolve()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".numalaunch-", dir=target.parent) as work:
                draft = Path(work, "draft")
                with draft.open("wb") as file:
                    file.write(self.spelt(text).encode())
                    file.flush()
                    os.fsync(file.fileno())  # a node that loses power must not come back with an empty file
                if target.exists():
                    _copy_attributes(target, draft)
                if ConfigFile.read(self.path) != self:
                    raise LaunchError(f"{self.path} was changed by another program just now; run this again")
                draft.replace(target)
        except OSError as error:
            raise LaunchError(f"cannot write {self.path}: {error.strerror}; it is unchanged") from None


def _copy_attributes(original: Path, draft: Path) -> None:
    status = original.stat()
    os.chown(draft, status.st_uid, status.st_gid)
    shutil.copystat(original, draft)
    os.utime(draft)
