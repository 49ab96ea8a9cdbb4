"""The containers that the launcher would harm, which therefore start unwrapped."""

from pathlib import PurePosixPath

from ...model.parsers import natural
from ...model.phrases import plural
from ...system.reader import LiveReader
from .image import starts_with_file_capabilities
from .spec import Spec

_LEAST_MEMORY = 32 << 20
# A launch takes about 0.2 s of CPU time. This quota stretches that to 1 s, and to 3 s on a much slower processor.
_LEAST_QUOTA = 0.2
_DEFAULT_PERIOD = 100_000


def obstacle_to_wrapping(spec: Spec) -> str | None:
    """Return why the launcher must stay out of this container, or None."""
    memory_limit = spec.get("linux", "resources", "memory", "limit") or 0
    if 0 < memory_limit < _LEAST_MEMORY:
        return f"its memory limit is below the launcher's {_LEAST_MEMORY >> 20} MiB"
    quota = quota_of(spec)
    if quota and quota < _LEAST_QUOTA:
        return f"its quota of {plural(quota, 'CPU')} is below {_LEAST_QUOTA}, where the launcher would take seconds"
    if _gains_capabilities_only_at_first_exec(spec) and starts_with_file_capabilities(spec):
        return "under no-new-privileges its program would lose its file capabilities behind the launcher"
    return None


def quota_of(spec: Spec) -> float | None:
    """Return the tightest CPU quota, in CPUs, of the container and of the cgroups that it will be under."""
    quotas = [_quota_of_cgroup(path) for path in _parent_cgroups(spec.get("linux", "cgroupsPath") or "")]
    cpu = spec.get("linux", "resources", "cpu") or {}
    if (cpu.get("quota") or 0) > 0:
        quotas.append(cpu["quota"] / (cpu.get("period") or _DEFAULT_PERIOD))
    return min(filter(None, quotas), default=None)


def _parent_cgroups(cgroups_path: str) -> list[PurePosixPath]:
    """Return the cgroups above a container's, which is a path, or `SLICE:PREFIX:NAME` under systemd."""
    if cgroups_path.count(":") != 2:
        return list(PurePosixPath("/", cgroups_path).parents)
    words = cgroups_path.partition(":")[0].removesuffix(".slice").split("-")
    slices = [f"{'-'.join(words[: depth + 1])}.slice" for depth in range(len(words))]  # a-b.slice lies in a.slice
    return list(PurePosixPath("/", *slices, "container").parents)


def _quota_of_cgroup(path: PurePosixPath) -> float | None:
    reader = LiveReader()
    if unified := reader.text(f"/sys/fs/cgroup{path}/cpu.max"):
        runtime, _, period = map(natural, unified.partition(" "))
    else:
        runtime = reader.number(f"/sys/fs/cgroup/cpu{path}/cpu.cfs_quota_us")
        period = reader.number(f"/sys/fs/cgroup/cpu{path}/cpu.cfs_period_us")
    return runtime / period if runtime and period else None


def _gains_capabilities_only_at_first_exec(spec: Spec) -> bool:
    """Return whether a program can have file capabilities only if runc itself starts it.

    Under no-new-privileges an exec keeps no capability that the process does not hold already. runc holds them, but
    any user but root loses them in the exec of the launcher. Ambient ones would survive, and reach every child too.
    """
    is_root = not spec.get("process", "user", "uid")
    return bool(spec.get("process", "noNewPrivileges")) and not is_root
