"""The containers that the launcher would harm, which therefore start unwrapped."""

from ...model.phrases import plural
from ...system.cgroup import Cgroups
from ...system.reader import Reader
from .image import starts_with_file_capabilities
from .spec import Spec
from .view import ContainerView

_LEAST_MEMORY = 32 << 20
# A launch takes about 0.2 s of CPU time. This quota stretches that to 1 s, and to 3 s on a much slower processor.
_LEAST_QUOTA = 0.2
_DEFAULT_PERIOD = 100_000


def obstacle_to_wrapping(spec: Spec, host: Reader) -> str | None:
    """Return why the launcher must stay out of this container, or None."""
    memory_limit = spec.get("linux", "resources", "memory", "limit") or 0
    if 0 < memory_limit < _LEAST_MEMORY:
        return f"its memory limit is below the launcher's {_LEAST_MEMORY >> 20} MiB"
    quota = quota_of(spec, host)
    if quota and quota < _LEAST_QUOTA:
        return f"its quota of {plural(quota, 'CPU')} is below {_LEAST_QUOTA}, where the launcher would take seconds"
    if _gains_capabilities_only_at_first_exec(spec) and starts_with_file_capabilities(spec):
        return "under no-new-privileges its program would lose its file capabilities behind the launcher"
    return None


def quota_of(spec: Spec, host: Reader) -> float | None:
    """Return the tightest CPU quota, in CPUs, of the container and of the cgroups that it will be under."""
    quotas = []
    if above := Cgroups(ContainerView(spec, host)).quota():
        quotas.append(above.cpus)
    cpu = spec.get("linux", "resources", "cpu") or {}
    if (cpu.get("quota") or 0) > 0:
        quotas.append(cpu["quota"] / (cpu.get("period") or _DEFAULT_PERIOD))
    return min(quotas, default=None)


def _gains_capabilities_only_at_first_exec(spec: Spec) -> bool:
    """Return whether a program can have file capabilities only if runc itself starts it.

    Under no-new-privileges an exec keeps no capability that the process does not hold already. runc holds those that
    the spec permits, but any user but root loses them in the exec of the launcher. Ambient ones would survive that,
    and reach every child too.
    """
    is_root = not spec.get("process", "user", "uid")
    if is_root or not spec.get("process", "noNewPrivileges"):
        return False
    capabilities = spec.get("process", "capabilities")
    # Docker 20.10 permits none to such a user, so there is nothing to lose. Without the table, the runtime decides.
    return capabilities is None or bool(capabilities.get("permitted"))
