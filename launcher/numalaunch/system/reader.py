"""The one door to the system. A missing, empty or odd file reads as None, never as an error."""

import os
import re
from typing import Literal

from ..model.cpuset import CpuSet
from ..model.parsers import natural

Question = Literal["affinity", "physical-cores", "npu-addresses"]
_CHUNK_BYTES = 4096
# With these, no more than 16 MiB of a file is read.
_MOST_CHUNKS = 4096
_NPU_SMI_SECONDS = 10


class Reader:
    """A machine kept as a folder that holds proc/ and sys/. Paths are absolute, as on that machine."""

    live = False

    def __init__(self, root: str) -> None:
        self._root = root

    def text(self, path: str) -> str | None:
        """Return a file's text without the space around it. It never waits, even for a FIFO."""
        chunks: list[bytes] = []
        try:
            descriptor = os.open(self._root + path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                while len(chunks) < _MOST_CHUNKS and (chunk := os.read(descriptor, _CHUNK_BYTES)):
                    chunks.append(chunk)
            finally:
                os.close(descriptor)
        except (OSError, ValueError):
            return None
        return os.fsdecode(b"".join(chunks)).strip("\0 \t\r\n")

    def names(self, path: str) -> list[str]:
        """Return the sorted names in a folder."""
        try:
            return sorted(os.listdir(self._root + path))
        except (OSError, ValueError):
            return []

    def exists(self, path: str) -> bool:
        return os.path.exists(self._root + path)

    def forbids(self, path: str) -> bool:
        """Tell whether a file is there, but this process may not open it."""
        return False

    def mask(self, tid: int) -> frozenset[int] | None:
        """Return the CPUs that a thread may run on, or None once it has exited."""
        return parse_ids(self.fields(f"/proc/{tid}/status").get("Cpus_allowed_list"))

    def ask(self, question: Question) -> str | None:
        """Return a fact that no file holds. Only a live machine and a snapshot know any."""
        return None

    def recorded_serial(self, serial: str) -> str:
        """Return a device's serial as this machine's files spell it. A snapshot has a digest in its place."""
        return serial

    def number(self, path: str) -> int | None:
        return natural(self.text(path) or "")

    def ids(self, path: str, mask_path: str = "") -> CpuSet | None:
        """Read a kernel list, or else the hex mask that older kernels have in its place."""
        found = parse_ids(self.text(path))
        if found or not mask_path:
            return found
        try:
            return CpuSet.from_mask(self.text(mask_path) or "")
        except ValueError:
            return found

    def numbered(self, path: str, prefix: str) -> CpuSet:
        """Return the N of every entry of a folder that is named prefix + N."""
        numbers = (natural(name[len(prefix) :]) for name in self.names(path) if name.startswith(prefix))
        return CpuSet(number for number in numbers if number is not None)

    def fields(self, path: str, separator: str | None = ":") -> dict[str, str]:
        """Read a file of `name: value` lines. With None for a separator, space ends the name."""
        pairs = (line.split(separator, 1) for line in (self.text(path) or "").splitlines())
        return {pair[0].strip(): pair[1].strip() for pair in pairs if len(pair) == 2}


class LiveReader(Reader):
    live = True

    def __init__(self) -> None:
        super().__init__("")

    def forbids(self, path: str) -> bool:
        if path.startswith("/dev/"):  # opening a GPU would wake it; access() obeys the device cgroup too
            return os.path.exists(path) and not os.access(path, os.R_OK)
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    def mask(self, tid: int) -> frozenset[int] | None:
        try:
            return frozenset(os.sched_getaffinity(tid))
        except OSError:
            return None

    def ask(self, question: Question) -> str | None:
        if question == "affinity":
            try:
                return str(CpuSet(os.sched_getaffinity(0)))
            except (AttributeError, OSError):
                return f"0-{(os.cpu_count() or 1) - 1}"
        if question == "physical-cores":
            return str(_physical_cores() or os.cpu_count() or 1)
        return _npu_addresses()


def parse_ids(text: str | None) -> CpuSet | None:
    try:
        return None if text is None else CpuSet.parse(text)
    except ValueError:
        return None


def _physical_cores() -> int | None:
    try:
        import psutil

        return psutil.cpu_count(logical=False)
    except Exception:  # psutil may be absent, or fail on the very files that were missing
        return None


def _npu_addresses() -> str | None:
    """Return the Bus-Id column of `npu-smi info`, in its order."""
    import subprocess  # only an Ascend host needs it, and it is slow to load

    try:
        done = subprocess.run(
            ["npu-smi", "info"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_NPU_SMI_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return b" ".join(re.findall(rb"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b", done.stdout.lower())).decode()
