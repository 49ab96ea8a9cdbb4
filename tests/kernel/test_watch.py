"""The watcher and `check --all` on a kernel that wipes masks when a cpuset changes, and with cgroup namespaces."""

import os

import pytest

from live.running import check, launched, masks, running, stand_in, until, watcher_of
from support.cgroups import Cgroup

CONTAINER_ID = "5e" * 32
# As a runtime starts a container: its own cgroup namespace, with only its own cgroup mounted.
OWN_CGROUP = "umount -l /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup"
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def contained(group, command, first="true"):
    script = f'{first} && {OWN_CGROUP} && exec "$@"'
    return group.wrap(["unshare", "--cgroup", "--mount", "sh", "-c", script, "sh", *command])


def test_a_shrink_that_is_undone_at_once_is_seen_and_repaired(cgroup):
    group = cgroup(cpus="0-15")
    with running(group.wrap(launched("--replica 1/2 --watch repin", stand_in("--sleepers", 2)))) as pid:
        before, watcher = masks(pid), until(lambda: watcher_of(pid))
        until(lambda: os.sched_getaffinity(watcher.pid) == set(range(1, 16)))
        watcher.suspend()
        group.set(cpus="0-3")
        group.set(cpus="0-15")
        assert check("--only", "cpuset-changed", "--interval", "0.1", pid).codes == ["cpuset-changed"]
        watcher.resume()
        until(lambda: masks(pid) == before)


def test_a_quota_that_shrinks_is_seen_and_ends_the_server_for_a_restart(cgroup):
    group = cgroup(quota=4)
    plain, watched = (running(group.wrap(launched(options, stand_in()))) for options in ("", "--watch restart"))
    with plain as plain, watched as watched:
        group.set(quota=2)
        assert check("--interval", "0.1", plain).evidence("cpuset-changed")["quota_now"] == 2
        assert until(lambda: os.waitid(os.P_PID, watched, os.WEXITED | os.WNOWAIT | os.WNOHANG)).si_status == 15


@pytest.mark.parametrize("through", ["the server's root", "a mount of the node's cgroups"])
def test_one_container_sees_the_limits_and_the_name_of_another(cgroup, through):
    pod = cgroup(cpus="8-15")
    (pod.path / "cgroup.subtree_control").write_text("+cpuset +cpu")
    own = Cgroup(pod.path / f"cri-containerd-{CONTAINER_ID}.scope")
    own.path.mkdir()
    own.set(quota=6)
    link = f"/var/log/containers/llm-0_ml_vllm-{CONTAINER_ID}.log"
    first = f"mount -t tmpfs none /var/log && mkdir /var/log/containers && ln -s gone {link}"
    if through != "the server's root":
        first += " && mount --bind /sys/fs/cgroup /mnt"
    exporter = contained(cgroup().child(), UNPRIVILEGED if through != "the server's root" else [], first)
    with running(contained(own, stand_in("--title", "VLLM::Worker", "--mask", 8, "--sleepers", 4))) as pid:
        report = check("--all", "--interval", "0.1", prefix=exporter)
    (row,) = [server for server in report["servers"] if server["pid"] == pid]
    assert [row[name] for name in ("namespace", "pod", "container", "cpuset", "quota")] == [
        "ml",
        "llm-0",
        "vllm",
        "8-15",
        6,
    ]
    assert report.codes == ["threads-stacked"]
