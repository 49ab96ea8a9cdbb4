"""cgroup layouts, old and odd systems, and how little is read."""

import pytest

from numalaunch.system.probe import probe
from numalaunch.system.reader import LiveReader
from numalaunch.system.snapshot import open_machine
from support.machines import CGROUP, CPU, LAPTOP, NODE, SMT_VM, TWO_NODES, TWO_SOCKETS_SMT, Shape
from support.planning import plan

BARE = TWO_NODES.with_files({"/proc/": None, CGROUP: None})

# name: files, then the allowed CPUs, the quota and the memory limit that they mean
LAYOUTS = {
    "v2 seen from the host's root": (
        {
            "/proc/self/cgroup": "0::/pods/a/ctr",
            "/proc/self/mountinfo": "1 0 0:1 / /cg rw shared:9 - cgroup2 none rw",
            "/cg/cpuset.cpus.effective": "0-31",
            "/cg/pods/a/cpuset.cpus.effective": "4-7",
            "/cg/pods/cpu.max": "150000 50000",
            "/cg/pods/a/ctr/cpu.max": "400000 100000",
            "/cg/pods/a/memory.max": "4096",
            "/cg/pods/a/ctr/memory.max": "max",
        },
        ("4-7", 3, 4096),
    ),
    "v1 mounted at the container's own folder": (
        {
            "/proc/self/cgroup": "3:cpuset:/docker/x\n2:cpu,cpuacct:/docker/x\n1:memory:/docker/x",
            "/proc/self/mountinfo": "1 0 0:1 /docker/x /cg/set ro - cgroup cgroup rw,cpuset\n"
            "2 0 0:2 /docker/x /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
            "3 0 0:3 /docker/x /cg/mem ro - cgroup cgroup rw,memory",
            "/cg/set/cpuset.cpus": "16-19",
            "/cg/cpu/cpu.cfs_quota_us": "250000",
            "/cg/cpu/cpu.cfs_period_us": "100000",
            "/cg/mem/memory.limit_in_bytes": "9223372036854771712",
        },
        ("16-19", 2.5, None),
    ),
    "mixed, with a space in a mount point and a colon in a name": (
        {
            "/proc/self/cgroup": "1:cpuset:/a:b\n0::/job",
            "/proc/self/mountinfo": "1 0 0:1 / /my\\040cg rw - cgroup cgroup rw,cpuset\n"
            "2 0 0:2 / /unified rw - cgroup2 cgroup2 rw",
            "/my cg/a:b/cpuset.cpus": "2-3",
            "/unified/job/cpu.max": "100000 100000",
        },
        ("2-3", 1, None),
    ),
    "legacy cpuset mount": (
        {"/proc/self/cpuset": "/job", "/proc/mounts": "none /dev/cpuset cpuset rw 0 0", "/dev/cpuset/job/cpus": "8-9"},
        ("8-9", None, None),
    ),
    "a mount that shows another cgroup": (
        {
            "/proc/self/cgroup": "0::/mine",
            "/proc/self/mountinfo": "1 0 0:1 /mineral /cg rw - cgroup2 none rw",
            "/cg/cpu.max": "100000 100000",
        },
        ("0-31", None, None),
    ),
    "no cgroup": ({}, ("0-31", None, None)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_cgroup_layouts(name):
    files, expected = LAYOUTS[name]
    machine = probe(BARE.with_files(files).reader())
    assert (str(machine.allowed), machine.quota, machine.memory_limit) == expected


def test_each_limit_names_its_file():
    limits = plan(BARE.with_files(LAYOUTS["v2 seen from the host's root"][0]))["limits"]
    assert {"name": "quota", "value": "3 CPUs", "source": "/cg/pods/cpu.max"} in limits
    assert {"name": "cpuset", "value": "4-7", "source": "/cg/pods/a/cpuset.cpus.effective"} in limits


def test_hex_masks_and_offline_cpus_without_lists(tmp_path):
    files = {"/proc/": None, "/sys/": None, f"{CPU}/cpu1/online": "0\n\0"}
    files |= {f"{CPU}/cpu{cpu}/topology/thread_siblings": f"00000000,{0x11 << cpu % 4:08x}" for cpu in range(8)}
    files |= {f"{NODE}/node0/cpumap": "00000000,00000033", f"{NODE}/node70/cpumap": "00000000,000000cc"}
    machine = probe(open_machine(str(LAPTOP.with_files(files).write(tmp_path))))
    assert [(core.cpus, core.node) for core in machine.cores] == [((0, 4), 0), ((2, 6), 70), ((3, 7), 70), ((5,), 0)]


def test_distance_columns_follow_the_online_list():
    shape = Shape({0: "0-1", 4: "2-3", 65: "4-5"}, sockets=((0, 65),), cpuset="0-1", mems="4,65")
    assert plan(shape).memory == "bind:65"


def test_without_nodes_vllm_is_given_the_allowed_one():
    got = plan(LAPTOP.but(mems="1").with_files({NODE: None}))
    assert (got.each("cpus"), got.memory, got["env"]["CPU_VISIBLE_MEMORY_NODES"]) == ("0-6", "none", "1")


def test_memory_is_not_bound_to_a_guessed_node():
    got = plan(TWO_NODES.but(cpuset="16-19").with_files({f"{NODE}/node1/cpulist": "?"}))
    assert (got.each("cpus"), got.memory) == ("16-18", "none")


def test_where_sysfs_says_nothing_psutil_gives_the_count(monkeypatch):
    class NoFiles(LiveReader):
        def __init__(self):
            self._root = "/nonexistent"

    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 12)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 12 if logical else 6)
    got = plan(None, "--engine generic ./app", reader=NoFiles())
    assert (got["pinned"], got["env"]["OMP_NUM_THREADS"], got.memory) == (False, "6", "none")


def test_only_the_files_that_the_plan_needs_are_read():
    reader = TWO_SOCKETS_SMT.but(cpuset="60-63,180-183").reader()
    plan(None, reader=reader)
    assert len(reader.read) == len(set(reader.read))
    assert sorted(path.removeprefix(f"{CPU}/") for path in reader.read if path.startswith(f"{CPU}/cpu")) == [
        "cpu60/cache/index3/level",
        "cpu60/cache/index3/shared_cpu_list",
        "cpu60/topology/physical_package_id",
        *(f"cpu{cpu}/topology/thread_siblings_list" for cpu in range(60, 64)),
    ]


def test_a_sibling_list_that_lacks_its_own_cpu_is_ignored():
    machine = probe(SMT_VM.but(cpuset="0-3").with_files({f"{CPU}/cpu0/topology/thread_siblings_list": "2-3"}).reader())
    assert [core.cpus for core in machine.cores] == [(0,), (1,), (2, 3)]
