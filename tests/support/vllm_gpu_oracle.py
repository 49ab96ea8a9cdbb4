"""Where a release of vLLM puts its GPU workers, by running its own `numa_utils` on a made-up host.

vLLM's code decides whether to bind and writes numactl's arguments. This file supplies the host, the command's
parallel configuration, the loops over engines and workers, and what numactl does with those arguments.
"""

import argparse
import copy
import ctypes
from dataclasses import dataclass, replace
from pathlib import Path
from types import MethodType, SimpleNamespace
from unittest.mock import MagicMock

from support.foreign import ForeignProcess, source_of
from support.machines import ids

_MODULE = "vllm.utils.numa_utils"
_SUPERVISOR = "vllm.entrypoints.launchers.dp_supervisor"


@dataclass(frozen=True)
class Place:
    """A process's mask, and its memory policy with that policy's nodes."""

    cpus: frozenset
    policy: str = "none"
    nodes: frozenset = frozenset()


class Refused(Exception):
    """numactl would exit with an error."""


def start_workers(version, shape, place, command):
    """The GPU's node and the place of each worker. Raises whatever vLLM or numactl would."""
    flags = _parse(command)
    gpus = [shape.gpus[index] for index in flags.device_ids or range(len(shape.gpus))]
    if not (source_of("vllm", version) / "vllm/utils/numa_utils.py").exists():
        assert not flags.numa_bind and not flags.numa_bind_nodes, "this release has no such flags"
        return [(gpus[index], place) for index in range(flags.tp * flags.dp)]
    if not flags.dpm:
        return _start_server(version, shape, place, flags, gpus)
    names = ["_build_vllm_dp_server_args", "_build_device_ids", "_devices_per_rank"]
    supervisor = _Process(version, shape, place).lift(
        _SUPERVISOR, names, copy=copy, infer_multi_port_external_lb_start_rank=lambda args: 0
    )
    sizes = {"tensor_parallel_size": flags.tp, "pipeline_parallel_size": 1, "prefill_context_parallel_size": 1}
    given = argparse.Namespace(**vars(flags) | sizes | {"dp": 1, "port": 8000, "numa_bind_cpus": None})
    workers = []
    for child in (supervisor[names[0]](given, index) for index in range(flags.dp)):
        workers += _start_server(version, shape, place, child, [shape.gpus[index] for index in child.device_ids])
    return workers


def _start_server(version, shape, place, flags, gpus):
    front, workers = _Process(version, shape, place), []
    config = front.config(flags)
    for engine_index in range(flags.dp):
        engine_place = front.spawn(config, 0, engine_index, "EngineCore")
        engine = _Process(version, shape, engine_place)
        inherited = SimpleNamespace(**vars(config) | {"data_parallel_rank_local": engine_index})
        for rank in range(flags.tp):
            # A sole worker runs inside its engine.
            worker = engine.spawn(inherited, rank, None, "worker") if flags.tp > 1 else engine_place
            workers.append((gpus[engine_index * flags.tp + rank], worker))
    return workers


def _parse(command):
    parser = argparse.ArgumentParser()
    parser.add_argument("-tp", type=int, default=1)
    parser.add_argument("-dp", type=int, default=1)
    parser.add_argument("-dpm", action="store_true")
    parser.add_argument("--numa-bind", action=argparse.BooleanOptionalAction)
    parser.add_argument("--numa-bind-nodes", type=int, nargs="+")
    parser.add_argument("--device-ids", type=lambda text: list(map(int, text.split(","))))
    return parser.parse_args(command[3:])


class _Process(ForeignProcess):
    def __init__(self, version, shape, place):
        super().__init__(source_of("vllm", version), {}, real=[_MODULE])
        self.shape, self.place, self.executable = shape, place, "python"
        self.cpuset = ids(shape.cpuset) or shape.online
        spawn = SimpleNamespace(get_executable=lambda: self.executable, set_executable=self._set_executable)
        self.get("os").path = SimpleNamespace(isdir=lambda path: f"{path}/cpulist" in shape.files())
        self.builtins["open"] = MagicMock(side_effect=OSError)
        self.fakes |= {
            "ctypes": SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: self._libnuma()}),
            "multiprocessing": SimpleNamespace(spawn=spawn),
            "pathlib": SimpleNamespace(Path=self._file),
            "psutil": MagicMock(
                Process=lambda pid: SimpleNamespace(cpu_affinity=lambda: sorted(place.cpus)),
                cpu_count=lambda: len(shape.online),
            ),
            "shutil": SimpleNamespace(which=lambda name: f"/usr/bin/{name}"),
            "subprocess": SimpleNamespace(run=self._run),
            "vllm.envs": SimpleNamespace(VLLM_WORKER_MULTIPROC_METHOD="spawn"),
            "vllm.platforms.current_platform": SimpleNamespace(
                is_cuda_alike=lambda: True,
                get_all_device_numa_nodes=lambda: list(shape.gpus),
                device_count=lambda: len(shape.gpus),
            ),
            "vllm.utils.cpu_resource_utils.parse_id_list": lambda text: list(ids(text)),
        }
        self.module = self.get(_MODULE)
        self.module.__file__ = "numa_utils.py"

    def config(self, flags):
        binds_unasked = hasattr(self.module, "_can_auto_bind")
        return SimpleNamespace(
            numa_bind=flags.numa_bind if binds_unasked else bool(flags.numa_bind),
            numa_bind_nodes=flags.numa_bind_nodes,
            numa_bind_cpus=None,
            _numa_bind_auto=False,
            assigned_physical_gpu_ids=flags.device_ids,
            distributed_executor_backend="mp" if flags.tp > 1 else "uni",
            data_parallel_backend="mp",
            data_parallel_size_local=flags.dp,
            data_parallel_rank_local=0,
            nnodes_within_dp=1,
            pipeline_parallel_size=1,
            **dict.fromkeys(("tensor_parallel_size", "world_size", "local_world_size"), flags.tp),
        )

    def spawn(self, config, rank, engine_index, kind):
        for name, method in self.lift("vllm.config.parallel", ["get_local_gpu_index"]).items():
            setattr(config, name, MethodType(method, config))
        with self.module.configure_subprocess(SimpleNamespace(parallel_config=config), rank, engine_index, kind):
            wrapped = self.executable != "python"
            return self._numactl(self.env["_VLLM_INTERNAL_NUMACTL_ARGS"].split() if wrapped else [])

    def _numactl(self, arguments):
        """A node's CPUs are limited by the cpuset alone, not by the inherited mask."""
        place = self.place
        for option, _, text in (argument.partition("=") for argument in arguments):
            if not ids(text) <= (ids(self.shape.mems) or set(self.shape.nodes)):
                raise Refused(option)
            if option == "--cpunodebind":
                place = replace(place, cpus=ids(",".join(self.shape.nodes[node] for node in ids(text))) & self.cpuset)
            else:
                place = replace(place, policy="bind" if option == "--membind" else "preferred", nodes=ids(text))
        if not place.cpus:
            raise Refused("--cpunodebind")
        return place

    def _run(self, command, **_):
        try:
            self._numactl(command[1:-1])
        except Refused:
            return SimpleNamespace(returncode=1)
        return SimpleNamespace(returncode=0)

    def _libnuma(self):
        def get_mempolicy(mode, *_):
            mode._obj.value = int(self.place.policy != "none")
            return 0

        return SimpleNamespace(numa_available=lambda: 0, get_mempolicy=get_mempolicy)

    def _file(self, path):
        files = self.shape.files()
        return SimpleNamespace(read_text=lambda: files[path]) if path in files else Path(path)

    def _set_executable(self, path):
        self.executable = path
