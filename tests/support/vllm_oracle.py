"""What a release of vLLM does with an environment, by running its own binding code on a made-up x86 host.

vLLM's code slices the lists among data-parallel engines, picks each worker's CPUs and picks its memory node. This
file supplies the host, the parallel configuration and the loops over engines and workers, and stops each worker at
the native call that would bind it.
"""

import enum
import io
import json
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from support.foreign import ForeignProcess, source_of
from support.launcher import cpu_ids

VERSIONS = ["0.10.2", "0.11.0", "0.19.1", "0.20.0", "0.21.0", "0.30.0", "0.35.0", "0.36.0"]

_MANAGER = "vllm.utils.ompmultiprocessing"  # from 0.20; before that each worker binds itself
_WORKER = "vllm.v1.worker.cpu_worker"
_REAL = ("vllm.envs", "vllm.platforms.cpu", "vllm.utils.cpu_resource_utils", _MANAGER, _WORKER)
_IMAGE_ENV = {"LD_PRELOAD": "libtcmalloc_minimal.so.4:libiomp5.so"}
_Arch = enum.Enum("CpuArchEnum", "X86 ARM POWERPC S390X RISCV OTHER UNKNOWN")


@pytest.fixture(params=VERSIONS)
def vllm_version(request):
    source_of("vllm", request.param)
    return request.param


@dataclass(frozen=True)
class Host:
    """Each CPU's core and node."""

    core_of: dict
    node_of: dict

    @classmethod
    def read(cls, root):
        """From the sysfs under `root`: a made-up machine's folder, or /."""
        system = root / "sys/devices/system"
        lists = {int(path.parent.name[4:]): path.read_text() for path in system.glob("node/node*/cpulist")}
        node_of = dict(sorted((cpu, node) for node, text in lists.items() for cpu in cpu_ids(text.strip())))
        siblings = {cpu: (system / f"cpu/cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in node_of}
        return cls({cpu: cpu_ids(text.strip())[0] for cpu, text in siblings.items()}, node_of)

    def lscpu(self):
        return json.dumps(
            {"cpus": [{"cpu": c, "core": self.core_of[c], "node": self.node_of[c]} for c in self.core_of]}
        )


@dataclass(frozen=True)
class Parallel:
    """One host's part of a deployment: `dp` engines here, or one that is spread over `nnodes` hosts."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    nnodes: int = 1
    node_rank: int = 0
    # With this many engines in all, each over `nnodes` hosts, a host other than an engine's first is headless.
    engines_in_all: int = 1

    @property
    def workers_per_engine(self):
        return self.tp * self.pp // self.nnodes

    @property
    def command(self):
        flags = {"-tp": self.tp, "-pp": self.pp, "-dp": self.dp}
        if self.nnodes > 1:
            hosts = self.nnodes * self.engines_in_all
            flags |= {"-dp": self.dp * self.engines_in_all, "--nnodes": hosts, "--node-rank": self.node_rank}
        return ["vllm", "serve", "model", *(str(word) for flag in flags.items() for word in flag)]


@dataclass(frozen=True)
class Worker:
    """`cpus` is None for a worker that binds no threads, and `nodes` for one that binds no memory."""

    cpus: list | None
    nodes: list | None


def planned_workers(plan):
    """The workers that a pinned plan promises."""
    return [Worker(cpu_ids(rank["cpus"]), cpu_ids(rank["nodes"])) for rank in plan["ranks"]]


def start_vllm(version, host, affinity, env, parallel):
    """Every worker on this host, data-parallel rank outermost. Raises whatever vLLM raises."""
    workers = []
    for dp_rank in range(parallel.dp):
        engine = _Process(version, host, affinity, _IMAGE_ENV | env)
        config = _config(parallel, dp_rank)
        if parallel.dp > 1:
            engine.take_data_parallel_slice(config.parallel_config)
        for local_rank in range(parallel.workers_per_engine):
            rank = parallel.node_rank * parallel.workers_per_engine + local_rank
            workers.append(engine.start_worker(config, rank, local_rank))
    return workers


def _config(parallel, dp_rank):
    parallel_config = SimpleNamespace(
        world_size=parallel.tp * parallel.pp,
        local_world_size=parallel.workers_per_engine,
        data_parallel_rank_local=None if parallel.engines_in_all > 1 and parallel.node_rank else dp_rank,
        data_parallel_size_local=parallel.dp,
        _api_process_count=parallel.dp,
        assigned_physical_gpu_ids=None,
    )
    return SimpleNamespace(parallel_config=parallel_config, kv_transfer_config=None, speculative_config=None)


class _Bound(Exception):
    """Carries the argument of the native call that binds a worker, or None if the worker got past it."""


def _stop(argument=None):
    raise _Bound(argument)


class _Process(ForeignProcess):
    def __init__(self, version, host, affinity, env):
        super().__init__(source_of("vllm", version), env, real=_REAL, affinity=affinity)
        self.version, self.host = version, host
        self.platform = self._platform_class()()
        self.builtins["open"] = self._open_status
        self.fakes |= {
            "subprocess": SimpleNamespace(check_output=lambda *_, **__: host.lscpu()),
            "torch": self._torch(),
            "vllm.v1.worker.gpu_worker.Worker": type("Worker", (), {}),
            "vllm.v1.worker.gpu_worker.init_worker_distributed_environment": lambda *_: _stop(),
            "vllm.platforms.current_platform": self.platform,
            "vllm.platforms.CpuArchEnum": _Arch,
            "vllm.platforms.interface.CpuArchEnum": _Arch,
            "vllm.platforms.interface.Platform": type(self.platform),
        }

    def take_data_parallel_slice(self, parallel):
        """Give this engine its part of the memory nodes: in its configuration where vLLM can, else in the variable."""
        names = ["get_physical_gpu_ids_for_local_dp_rank", "get_device_indices"]
        slicers = self.lift("vllm.v1.engine.utils", names, current_platform=self.platform)
        variable = self.platform.device_control_env_var
        arguments = (variable, parallel.data_parallel_rank_local, parallel.world_size, parallel.local_world_size)
        if by_config := slicers.get(names[0]):
            parallel.assigned_physical_gpu_ids = by_config(*arguments)
        else:
            by_variable = slicers[names[1]]
            self.env[variable] = by_variable(*arguments[: by_variable.__code__.co_argcount])

    def start_worker(self, config, rank, local_rank):
        if not self.has(_MANAGER):
            return self._bind_self(config, rank, local_rank)
        manager = self.get(_MANAGER).OMPProcessManager(config)
        with manager.configure_omp_envs(rank, local_rank):
            cpus = _proclist(self.env.get("KMP_AFFINITY"))
            # Intel's runtime has put the worker's main thread on its first usable CPU before vLLM asks where it is.
            mask = [cpu for cpu in cpus or () if cpu in self.affinity][:1] or self.affinity
            worker = _Process(self.version, self.host, mask, self.env)
        nodes = _native_argument(lambda: worker.get(_WORKER).CPUWorker(config, local_rank, rank, "tcp://host:1"))
        return Worker(cpus, nodes)

    def _bind_self(self, config, rank, local_rank):
        worker = object.__new__(self.get(_WORKER).CPUWorker)
        vars(worker).update(vllm_config=config, parallel_config=config.parallel_config, rank=rank)
        vars(worker).update(local_rank=local_rank, distributed_init_method="tcp://host:1")
        text = _native_argument(worker.init_device)
        if text is None:
            return Worker(None, None)
        # The C++ binder binds memory to the nodes of the CPUs that it is handed.
        return Worker(cpu_ids(text), sorted({self.host.node_of[cpu] for cpu in cpu_ids(text)}))

    def _platform_class(self):
        names = ["device_id_to_physical_device_id", "device_control_id_to_physical_device_id"]
        members = self.lift("vllm.platforms.interface", names, _assigned_physical_gpu_ids=None)
        members.update(device_control_env_var="CPU_VISIBLE_MEMORY_NODES", dist_backend="gloo")
        members.update(is_cpu=lambda self: True, get_cpu_architecture=classmethod(lambda cls: _Arch.X86))
        return type("Platform", (), members)

    def _open_status(self, path):
        assert path.endswith("/status"), f"the made-up host has no {path}"
        return io.StringIO(f"Mems_allowed_list:\t{','.join(map(str, sorted(set(self.host.node_of.values()))))}\n")

    @staticmethod
    def _torch():
        native = SimpleNamespace(init_cpu_memory_env=_stop, init_cpu_threads_env=_stop)
        return MagicMock(ops=SimpleNamespace(_C=native, _C_utils=native))


def _native_argument(start):
    try:
        start()
    except _Bound as bound:
        return bound.args[0]
    raise AssertionError("the worker ran to its end without reaching a native call")


def _proclist(kmp_affinity):
    return None if kmp_affinity is None else cpu_ids(kmp_affinity.partition("proclist=[")[2].rstrip("]"))
