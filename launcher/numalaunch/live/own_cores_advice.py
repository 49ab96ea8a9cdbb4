"""Say how servers that share CPUs get cores of their own, which depends on where they run. Pure."""

from collections.abc import Sequence

from .observation import Server

_IN_A_POD = "a Guaranteed pod with whole CPUs, on a node with the static CPU manager"


def part_servers(servers: Sequence[Server]) -> str:
    """Return the remedy for servers that compute on the same CPUs."""
    share = f"1/{len(servers)}"
    namespaces = {server.pid_namespace for server in servers}
    if len(namespaces) == 1 and None not in namespaces:
        # Inside one container no lease can be had, but the servers can number their shares.
        return f"restart each through `numalaunch --replica I/{len(servers)}`, or give each a container of its own"
    if any(server.machine.in_shared_pool for server in servers):
        return f"give each CPUs of its own, as {_IN_A_POD}"
    without_lease = [server for server in servers if not server.lease]
    if not without_lease:
        return "the leases of different users can overlap; start the servers as one user, or give each a cpuset"
    if len(without_lease) < len(servers):
        pids = ", ".join(str(server.pid) for server in without_lease)
        return f"a lease keeps only other leases away, so restart {pids} {_with_cores(without_lease, share)}"
    return f"restart each {_with_cores(servers, share)}, or give each a cpuset of its own"


def part_from_neighbours(server: Server, cores: int) -> str:
    """Return the advice for a server whose CPUs other programs use. `cores` is how many those leave to it."""
    if server.lease:
        return "a lease keeps only other leases away, so start those with `numalaunch --cores N`, or in a cpuset"
    if server.machine.in_shared_pool:
        return f"give it CPUs of its own, as {_IN_A_POD}"
    how = _with_cores([server], str(cores))
    return f"give it cores of its own: restart it {how}, and the others in the same way or in a cpuset"


def _with_cores(servers: Sequence[Server], value: str) -> str:
    """Return how these servers ask for cores: on the host by the option, and in a container by the variable."""
    ways = []
    if any(server.pid_namespace is None for server in servers):
        ways.append(f"through `numalaunch --cores {value}`")
    if any(server.pid_namespace is not None for server in servers):
        ways.append(f"in a container with `--runtime numalaunch -e NUMALAUNCH_CORES={value}`")
    return " or ".join(ways)
