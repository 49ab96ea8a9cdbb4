"""Keep what the probe reads as one JSON file, and replay it."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .. import __version__
from ..model.errors import LaunchError
from ..model.options import Options
from .accelerators import DIGEST_PREFIX, KFD_DIRS, NVIDIA_DIR, PCI_DIR, find_devices, pci_device, uuid_of
from .cgroup import FILESYSTEMS
from .probe import CPU_INFO, GVISOR_BUILD, PROCESSOR_SIGNS, probe
from .reader import LiveReader, Question, Reader
from .topology import read_cpu

FORMAT = "numalaunch-snapshot"
VERSION = 1
_MAX_BYTES = 64 << 20
_STATUS_FIELDS = ("Cpus_allowed", "Mems_allowed")
_GPU_FIELDS = ("Model", "Device Minor", "GPU UUID")
_KFD_FIELDS = ("simd_count", "drm_render_minor", "location_id", "domain", "unique_id")


@dataclass
class _Replay(Reader):
    """A machine that answers from a snapshot."""

    files: dict[str, str] = field(default_factory=dict)
    folders: dict[str, list[str]] = field(default_factory=dict)
    answers: dict[str, str] = field(default_factory=dict)
    present: set[str] = field(default_factory=set)
    forbidden: set[str] = field(default_factory=set)

    def text(self, path: str) -> str | None:
        return self.files.get(path)

    def names(self, path: str) -> list[str]:
        return self.folders.get(path, [])

    def exists(self, path: str) -> bool:
        return path in self.present or path in self.files

    def forbids(self, path: str) -> bool:
        return path in self.forbidden

    def ask(self, question: Question) -> str | None:
        return self.answers.get(question)

    def recorded_serial(self, serial: str) -> str:
        return _digest(serial)


class _Recorder(_Replay):
    """A reader that keeps what is read through it, without anything private."""

    def __init__(self, source: Reader) -> None:
        super().__init__()
        self._source = source

    def text(self, path: str) -> str | None:
        text = self._source.text(path)
        if text is not None:
            self.files[path] = _scrubbed(path, text)
        return text

    def names(self, path: str) -> list[str]:
        names = self._source.names(path)
        self.folders[path] = [name for name in names if path != "/dev" or name.startswith(("davinci", "nvidia"))]
        return names

    def exists(self, path: str) -> bool:
        if self._source.exists(path):
            self.present.add(path)
        return path in self.present

    def forbids(self, path: str) -> bool:
        if self._source.forbids(path):
            self.forbidden.add(path)
        return path in self.forbidden

    def ask(self, question: Question) -> str | None:
        answer = self._source.ask(question)
        if answer is not None:
            self.answers[question] = answer
        return answer


def take_snapshot(source: Reader) -> dict[str, object]:
    """Read all that any plan for this process could need."""
    recorder = _Recorder(source)
    machine = probe(recorder)
    for cpu in machine.allowed:
        # --cpus can make any CPU the first of its core, cache or node.
        read_cpu(recorder, cpu)
    for kind in ("cuda", "rocm", "ascend"):
        find_devices(recorder, Options(device=kind), {})
    for address in recorder.names(PCI_DIR):
        recorder.exists(f"{PCI_DIR}/{address}")
        pci_device(recorder, address)
    hide = _host_name_hider(recorder)
    return {
        "format": FORMAT,
        "version": VERSION,
        "numalaunch": __version__,
        "answers": recorder.answers,
        "files": {hide(path, path): hide(path, text) for path, text in sorted(recorder.files.items())},
        "folders": {path: names for path, names in sorted(recorder.folders.items()) if names},
        "present": sorted(recorder.present),
        "forbidden": sorted(recorder.forbidden),
    }


def open_machine(path: str | None) -> Reader:
    """Return a reader for `--machine`: a folder, a snapshot, or with no path this machine."""
    if path is None:
        return LiveReader()
    if not os.path.isdir(path):
        return _load(path)
    if not any(os.path.isdir(os.path.join(path, name)) for name in ("proc", "sys")):
        raise LaunchError(f"{path} from --machine holds no proc/ or sys/; name a folder that does, or a snapshot")
    return Reader(path)


def _load(path: str) -> _Replay:
    remedy = "make one with `numalaunch snapshot > FILE`"
    try:
        with open(path, "rb") as file:
            document = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise LaunchError(f"cannot read {path} from --machine: {error.strerror}; {remedy}") from None
    except (ValueError, RecursionError):
        raise LaunchError(f"{path} from --machine is cut short or not JSON, so it is no snapshot; {remedy}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise LaunchError(f"{path} from --machine is not a snapshot; {remedy}")
    if isinstance(document.get("version"), int) and document["version"] > VERSION:
        raise LaunchError(f"{path} from --machine is a version {document['version']} snapshot; upgrade numalaunch")
    if not _well_formed(document):
        raise LaunchError(f"{path} from --machine is a damaged snapshot; {remedy}")
    present = set(document["present"])
    forbidden = set(document.get("forbidden", []))
    return _Replay(document["files"], document["folders"], document["answers"], present, forbidden)


def _well_formed(document: dict[str, Any]) -> bool:
    """Tell whether every field of a snapshot has its type."""
    if document.get("version") != VERSION:
        return False
    if not all(isinstance(document.get(name), dict) for name in ("files", "folders", "answers")):
        return False
    lists = [
        list(document["files"].values()),
        list(document["answers"].values()),
        *document["folders"].values(),
        document.get("present"),
        document.get("forbidden", []),
    ]
    return all(map(_is_list_of_texts, lists))


def _is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _scrubbed(path: str, text: str) -> str:
    """Keep only the lines that the probe uses, and replace each device serial by a digest."""
    lines = text.splitlines()
    if path.endswith("/status"):
        lines = [line for line in lines if line.startswith(_STATUS_FIELDS)]
    elif path == CPU_INFO and text:
        lines = ["processor", *(sign for sign in PROCESSOR_SIGNS if sign in text)]
    elif path == "/proc/version":
        lines = [line for line in lines if GVISOR_BUILD in line]  # any other names the host that built the kernel
    elif path.endswith(("/mountinfo", "/mounts")):
        lines = [re.sub(r",release_agent=[^,\s]*", "", line) for line in lines if _is_cgroup_mount(line)]
    elif path.startswith(NVIDIA_DIR):
        lines = [
            re.sub(r"GPU-\S+", lambda uuid: _digest(uuid[0]), line) for line in lines if line.startswith(_GPU_FIELDS)
        ]
    elif path.startswith(KFD_DIRS):
        lines = [_without_unique_id(line) for line in lines if line.startswith(_KFD_FIELDS)]
    return "\n".join(lines)


def _without_unique_id(line: str) -> str:
    if "unique_id" not in line or DIGEST_PREFIX in line:
        return line
    return f"unique_id {_digest(uuid_of(line.split()[-1]))}"


def _digest(serial: str) -> str:
    return DIGEST_PREFIX + hashlib.sha256(serial.lower().encode(errors="replace")).hexdigest()[:16]


def _is_cgroup_mount(line: str) -> bool:
    in_mountinfo = line.partition(" - ")[2].split()[:1]
    in_mounts = line.split()[2:3]
    return any(kind in FILESYSTEMS for kind in in_mountinfo or in_mounts)


def _host_name_hider(recorder: _Recorder) -> Callable[[str, str], str]:
    """Return a function that renames the cgroups which hold the host's name, as Docker's and Slurm's may."""
    host = os.uname().nodename.partition(".")[0]
    membership = [recorder.files.get(f"/proc/self/{name}", "") for name in ("cgroup", "cpuset")]
    folders = {name for line in "\n".join(membership).splitlines() for name in line.split("/")[1:]}
    aliases = {name: f"hidden{index}" for index, name in enumerate(sorted(folders)) if host and host in name}

    def hide(path: str, text: str) -> str:
        if path.startswith(("/sys/devices/", "/sys/bus/")):
            return text
        return re.sub(r"(?<=/)[^/\s]+", lambda name: aliases.get(name[0], name[0]), text)

    return hide
