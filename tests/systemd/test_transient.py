"""The launcher as the main process of a unit of real systemd."""

from support.in_guest import STAND_IN, wait_until
from support.lab import NUMALAUNCH


def test_the_launcher_plans_inside_a_units_allowed_cpus(systemd):
    unit = systemd.run(*NUMALAUNCH, "--", STAND_IN, AllowedCPUs="10-13")
    wait_until(lambda: "stand-in: listening" in systemd.journal(unit), "the server")

    server = systemd.process(unit)
    assert (server.cgroup.name, server.cpuset) == (unit, "10-13")
    assert (server.cpus, server.policy, server.env["OMP_NUM_THREADS"]) == ("10-13", "default", "2")
