"""vLLM: which commands start it, and with how many workers. vllm_cpu.py and vllm_gpu.py place those."""

from collections.abc import Sequence

from ..command.program import Program
from ..model import parsers
from ..model.machine import Machine
from ..model.notes import info, warning
from ..model.options import Options, Span
from ..model.plan import Placement, Translation
from ..model.workload import Binding, MemoryUse, Workload
from .serving import Serving
from .vllm_cpu import CpuWorkers
from .vllm_flags import Layout, VllmCommand, device_ids_of, layout_of
from .vllm_gpu import bind_workers, divides_its_mask, gpu_workload, with_worker_cores
from .vllm_store import refusals_on_cpu, with_store_cores

_CLIENTS = (
    ("chat",),
    ("complete",),
    ("collect-env",),
    ("bench", "serve"),
    ("bench", "sweep"),
    ("--version",),
    ("--help",),
)
_OTHER_PLATFORMS = ("tpu_inference", "vllm_gaudi", "vllm_neuron", "vllm_ascend", "vllm_xpu_kernels", "vllm_metal")
_OTHER_BUILDS = ("xpu", "tpu", "neuron", "gaudi", "rocm")


class Vllm(VllmCommand):
    name = "vllm"
    programs = ("vllm",)
    script_phrases = ("import vllm", "from vllm", "vllm serve", "vllm.entrypoints")
    reserve = 1
    span: Span = "node"
    process_title = "VLLM::"
    worker_title = "VLLM::Worker"
    serving = Serving(key_variables=("VLLM_API_KEY",))
    switches = {"VLLM_ENABLE_V1_MULTIPROCESSING": ("1", "0")}
    bind_variable = "VLLM_CPU_OMP_THREADS_BIND"

    @classmethod
    def recognises(cls, program: Program) -> bool:
        args = program.words[1:]
        named = program.name in cls.programs or program.name.startswith("vllm.entrypoints.")
        return named and args[:1] not in _CLIENTS and args[:2] not in _CLIENTS

    def set_to_cpu(self) -> bool:
        device = parsers.clean(self.env.get("VLLM_TARGET_DEVICE", "")).lower()
        return "cpu" in self.build or "cpu" in (device, self.flags.text("device"))

    def device_indices(self, workload: Workload, options: Options) -> Sequence[int] | None:
        if self._is_one_worker_of_torchrun(options):
            return None
        return device_ids_of(self.flags) or range(workload.ranks)

    def workload(self, options: Options, accelerated: bool) -> Workload:
        layout = self._layout(options, accelerated)
        if self.cannot_count_ranks(options, accelerated):
            return self.left_alone(options, self.unreadable)
        if not layout.ranks or self._runs_no_worker():
            return Workload(ranks=0, notes=(info("no-local-workers", "this vLLM runs no worker here"),))
        common = self.plain_workload(layout.ranks)
        if self.flags.get("kv-transfer-config") or "kv-transfer-config" in self.flags.dotted:
            common = common._replace(reserve=self.reserve + 1)
        if accelerated:
            return gpu_workload(self, common, options)
        if options.device == "auto" and not self.set_to_cpu() and self._for_other_accelerator():
            message = (
                "this vLLM is for an accelerator that was not found, so it starts unchanged; name it with --device"
            )
            return Workload(ranks=0, notes=(warning("device-node-unknown", message),))
        return CpuWorkers(self, layout).workload(common, options)

    def on_machine(self, workload: Workload, machine: Machine) -> Workload:
        if not (workload.accelerated and divides_its_mask(machine)):
            return workload
        return workload._replace(binding=Binding(keeps_mask=True), memory=MemoryUse(follows_threads=True))

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        layout = self._layout(options, workload.accelerated)
        if workload.accelerated:
            translation = bind_workers(self, placement, machine, options)
        else:
            translation = CpuWorkers(self, layout).translate(placement, machine, workload, options)
            translation = translation.noted(*refusals_on_cpu(self))
        if any(rank.store for rank in placement.ranks):
            translation = with_store_cores(self, translation, placement)
            if workload.accelerated and self.can_edit_command():
                translation = with_worker_cores(self, translation, placement, layout)
        return translation

    def _runs_no_worker(self) -> bool:
        first = self.flags.args[:1] if self.recognises(self.program) else ()
        return first in (("launch",), ("download-kernels",)) or ".render" in self.program.name

    def _layout(self, options: Options, accelerated: bool) -> Layout:
        """Return the workers on this host. Where the command hides them, the user's bind list may count them."""
        layout = layout_of(self.flags, options.ranks)
        may_count_by_list = not options.ranks and not accelerated and self.count_is_hidden()
        if may_count_by_list and (groups := self.own_groups()):
            layout = Layout(engines=1, world=len(groups))
        if self._is_one_worker_of_torchrun(options):
            return Layout(engines=1, world=layout.world, hosts=layout.world)
        return layout

    def _is_one_worker_of_torchrun(self, options: Options) -> bool:
        return self.flags.text("distributed-executor-backend") == "external_launcher" and options.replica[1] > 1

    def _for_other_accelerator(self) -> bool:
        is_other_build = any(build in self.build for build in _OTHER_BUILDS)
        return is_other_build or any(map(self.installation.release, _OTHER_PLATFORMS))
