"""Made-up machines as /proc and /sys trees, in memory for table tests or in a folder for `--machine`."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from numalaunch.model.cpuset import CpuSet
from numalaunch.system.reader import Reader

CPU = "/sys/devices/system/cpu"
NODE = "/sys/devices/system/node"
CGROUP = "/sys/fs/cgroup"
ids = CpuSet.parse
CPU_INFO = {
    "amx": "processor\t: 0\nvendor_id\t: GenuineIntel\nflags\t\t: fpu avx2 avx512f amx_bf16 amx_tile",
    "arm": "processor\t: 0\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\n\nSerial\t\t: 00c0ffee",
    "other": "processor\t: 0\nvendor_id\t: AuthenticAMD\nflags\t\t: fpu sse2 avx avx2 fma",
}


@dataclass(frozen=True)
class Shape:
    """`nodes` maps a node to its CPUs. Siblings are `smt` neighbours, or CPUs that lie `smt_offset` apart."""

    nodes: dict
    smt: int = 1
    smt_offset: int = 0
    sockets: tuple = ()  # groups of nodes; by default each node is a socket
    l3: tuple = ()  # CPU lists; by default each node has one
    slow: str = ""
    isolated: str = ""
    gib: dict = field(default_factory=dict)  # by node; 64 by default
    gpus: tuple = ()  # the node of each NVIDIA GPU, in PCI order
    # The container's limits, under cgroup v2.
    cpuset: str = ""
    mems: str = ""
    quota: float = 0
    memory_limit_gib: int = 0
    denied: tuple = ()  # device files that are there, but may not be opened
    changes: dict = field(default_factory=dict)  # other files; None deletes those that start with the path

    def but(self, **changes):
        return replace(self, **changes)

    def with_files(self, files):
        return replace(self, changes={**self.changes, **files})

    def on(self, processor):
        return self.with_files({"/proc/cpuinfo": CPU_INFO.get(processor)})

    def siblings(self, cpu):
        if self.smt_offset:
            return CpuSet([cpu % self.smt_offset, cpu % self.smt_offset + self.smt_offset])
        return CpuSet(range(cpu - cpu % self.smt, cpu - cpu % self.smt + self.smt))

    def files(self):
        return dict(self._files)

    @cached_property
    def _files(self):
        files = {**self._cpu_files(), **self._node_files(), **self._cgroup_files(), **self._gpu_files()}
        for path, text in self.changes.items():
            if text is None:
                files = {name: kept for name, kept in files.items() if not name.startswith(path)}
            else:
                files[path] = text
        return {path: str(text) for path, text in files.items()}

    def reader(self):
        return TreeReader(self.files(), self.denied)

    def write(self, folder):
        files = {folder / path[1:]: text for path, text in self._files.items()}
        for parent in sorted({file.parent for file in files}):
            parent.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            file.write_text(text + "\n")
        return folder

    @property
    def online(self):
        return ids(",".join(self.nodes.values()))

    def _socket(self, node):
        return next((min(group) for group in self.sockets if node in group), node)

    def _cpu_files(self):
        files = {f"{CPU}/online": self.online}
        for node, cpus in self.nodes.items():
            for cpu in ids(cpus):
                files[f"{CPU}/cpu{cpu}/topology/thread_siblings_list"] = self.siblings(cpu)
                files[f"{CPU}/cpu{cpu}/topology/physical_package_id"] = self._socket(node)
        for cache in map(ids, self.l3 or self.nodes.values()):
            listed = str(cache)
            for cpu in cache:
                files[f"{CPU}/cpu{cpu}/cache/index3/level"] = 3
                files[f"{CPU}/cpu{cpu}/cache/index3/shared_cpu_list"] = listed
        if self.isolated:
            files[f"{CPU}/isolated"] = self.isolated
        if self.slow:
            files["/sys/devices/cpu_atom/cpus"] = self.slow
        return files

    def _node_files(self):
        files = {f"{NODE}/online": CpuSet(self.nodes), f"{NODE}/has_memory": self._with_memory()}
        for node, cpus in self.nodes.items():
            kib = self.gib.get(node, 64) << 20
            sizes = {"MemTotal": kib, "MemFree": kib // 2, "Inactive(file)": kib // 4}
            files[f"{NODE}/node{node}/cpulist"] = ids(cpus)
            files[f"{NODE}/node{node}/meminfo"] = "\n".join(f"Node {node} {k}:  {v} kB" for k, v in sizes.items())
            files[f"{NODE}/node{node}/distance"] = " ".join(
                "10" if other == node else "12" if self._socket(other) == self._socket(node) else "32"
                for other in sorted(self.nodes)
            )
        return files

    def _with_memory(self):
        return CpuSet(node for node in self.nodes if self.gib.get(node, 64))

    def _cgroup_files(self):
        cpus, mems = ids(self.cpuset) or self.online, ids(self.mems) or self._with_memory()
        return {
            "/proc/self/status": f"Name:\tpython3\nCpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{mems}",
            "/proc/self/cgroup": "0::/",
            "/proc/self/mountinfo": f"25 1 0:22 / {CGROUP} rw - cgroup2 cgroup2 rw",
            f"{CGROUP}/cpuset.cpus.effective": cpus,
            f"{CGROUP}/cpuset.mems.effective": mems,
            f"{CGROUP}/cpu.max": f"{round(self.quota * 100_000) or 'max'} 100000",
            f"{CGROUP}/memory.max": self.memory_limit_gib << 30 or "max",
        }

    def _gpu_files(self):
        files = {}
        for index, node in enumerate(self.gpus):
            address = gpu_address(index)
            files[f"/sys/bus/pci/devices/{address}/numa_node"] = node
            files[f"/proc/driver/nvidia/gpus/{address}/information"] = (
                f"Model: \t Made-up GPU\nGPU UUID: \t {gpu_uuid(index)}\nDevice Minor: \t {index}"
            )
            files[f"/dev/nvidia{index}"] = ""
        return files


def gpu_address(index):
    return f"0000:{0x21 + index:02x}:00.0"


def gpu_uuid(index):
    return f"GPU-{0xA0 + index:x}c0ffee-1234-5678-9abc-def012345678"


class TreeReader(Reader):
    """Remembers which files were read."""

    def __init__(self, files, denied=()):
        self.files, self.denied, self.read = files, denied, []

    def forbids(self, path):
        return path in self.denied

    def text(self, path):
        self.read.append(path)
        return self.files[path].strip() if path in self.files else None

    def names(self, path):
        folder = path + "/"
        return sorted({name[len(folder) :].partition("/")[0] for name in self.files if name.startswith(folder)})

    def exists(self, path):
        return path in self.files or bool(self.names(path))


LAPTOP = Shape({0: "0-7"})
SMT_VM = Shape({0: "0-15"}, smt=2)
TWO_NODES = Shape({0: "0-15", 1: "16-31"})
TWO_SOCKETS_SMT = Shape({0: "0-59,120-179", 1: "60-119,180-239"}, smt_offset=120)
SUB_NUMA = Shape({0: "0-7", 1: "8-15", 2: "16-23", 3: "24-31"}, sockets=((0, 1), (2, 3)))
ROUND_ROBIN = Shape({0: "0-14:2", 1: "1-15:2"})
HYBRID = Shape({0: "0-11"}, slow="4-11")
CHIPLETS = Shape({0: "0-15"}, l3=("0-1,8-9", "2-3,10-11", "4-5,12-13", "6-7,14-15"))
POWER = Shape({0: "0-23", 8: "24-47", 250: ""}, smt=8)
WITH_HBM = Shape({0: "0-7", 1: "8-15", 2: "", 3: ""}, sockets=((0, 2), (1, 3)))
GPU_HOST = TWO_NODES.but(gpus=(0, 0, 1, 1))
