"""The host as a container that is about to be created will see it."""

import os
from pathlib import PurePosixPath

from ...system.accelerators import NVIDIA_DIR
from ...system.reader import Question, Reader
from .spec import Spec


class ContainerView(Reader):
    """A reader of the host in which `/proc/self` and `/dev` are the container's, so that the usual probes work on it.

    The runtime's own mask and cgroup are the engine's, and say nothing about the container.
    """

    def __init__(self, spec: Spec, host: Reader) -> None:
        self._spec = spec
        self._host = host

    def text(self, path: str) -> str | None:
        if path == "/proc/self/cgroup":
            return self._parent_cgroups()
        if path == "/proc/self/status":
            return f"Cpus_allowed_list: {self._spec.cpuset('cpus')}\nMems_allowed_list: {self._spec.cpuset('mems')}"
        return self._host.text(path)

    def names(self, path: str) -> list[str]:
        return self._host.names(path)

    def exists(self, path: str) -> bool:
        if path.startswith("/dev/"):
            return self._has_device(path) and self._host.exists(path)
        return self._host.exists(path)

    def ask(self, question: Question) -> str | None:
        return None if question == "affinity" else self._host.ask(question)

    def _parent_cgroups(self) -> str:
        """Return /proc/self/cgroup for the parent of the container's cgroup, which does not exist yet itself."""
        parent = _parent_of(self._spec.get("linux", "cgroupsPath") or "")
        lines = []
        for line in (self._host.text("/proc/self/cgroup") or "").splitlines():
            number, controllers, own = line.split(":", 2)
            # runc takes a relative path from its own cgroup under v1, and from that one's parent under v2.
            start = own if controllers else os.path.dirname(own)
            lines.append(f"{number}:{controllers}:{PurePosixPath(start, parent)}")
        return "\n".join(lines)

    def _has_device(self, path: str) -> bool:
        listed = [device.get("path") for device in self._spec.get("linux", "devices") or []]
        mounted = [mount.get("source") or "" for mount in self._spec.mounts]
        is_mounted = any(path == source or path.startswith(f"{source}/") for source in mounted if "/dev" in source)
        return path in listed or is_mounted or path in self._nvidia_devices()

    def _nvidia_devices(self) -> list[str]:
        """Return the GPUs that NVIDIA's hook or runtime will add, as for `docker run --gpus`."""
        wanted = self._spec.env.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
        names = {word.strip().rpartition("=")[2].partition(":")[0] for word in wanted}  # nvidia.com/gpu=0, or MIG 0:1
        devices = []
        for index, address in enumerate(self._host.names(NVIDIA_DIR)):
            fields = self._host.fields(f"{NVIDIA_DIR}/{address}/information")
            if not names.isdisjoint({"all", str(index), fields.get("GPU UUID")}):
                devices.append(f"/dev/nvidia{fields.get('Device Minor')}")
        return devices


def _parent_of(cgroups_path: str) -> PurePosixPath:
    """Return the parent of a container's cgroup, which is given as a path, or under systemd as `SLICE:PREFIX:NAME`."""
    if cgroups_path.count(":") != 2:
        return PurePosixPath(cgroups_path).parent
    name = cgroups_path.partition(":")[0] or "system.slice"
    words = name.removesuffix(".slice").split("-")
    slices = [f"{'-'.join(words[: depth + 1])}.slice" for depth in range(len(words))]  # a-b.slice lies in a.slice
    return PurePosixPath("/", *slices)
