"""The servers that need only a thread count. Each is a row of SERVERS, and gets the generic counts too."""

import re

from ..command.program import Program
from ..model.machine import Machine
from ..model.options import Given, Options
from ..model.parsers import natural
from ..model.plan import Note, Plan, Rank, Threads, Translation, Workload
from .generic import Generic
from .thread_notes import NO_KNOB, cpus_of_a_rank, too_many_threads

_HAS_A_COUNT = re.compile("intra_op_thread_count|INFERENCE_NUM_THREADS")


class Counted(Generic):
    # The flags for threads that no variable reaches, which would displace each model's own count if they were added.
    flags_by_hand = ""
    # Whether those threads are one for each core of the host, whatever the mask and the quota.
    counts_the_host = False
    # The subcommands and flags with which its program runs no model.
    other_uses = ""

    def __init_subclass__(cls) -> None:
        cls.spellings = {"threads": " ".join(cls.threads_flags).replace("_", "-")}

    @classmethod
    def recognises(cls, program: Program) -> bool:
        uses = {*program.words[1:2], *(word.partition("=")[0] for word in program.words if word.startswith("--"))}
        return program.name in cls.programs and uses.isdisjoint(cls.other_uses.split())

    @classmethod
    def thread_setting(cls, count: int) -> str:
        return " and ".join(filter(None, (super().thread_setting(count), cls.flags_by_hand.replace("{}", str(count)))))

    def workload(self, options: Options, accelerated: bool) -> Workload:
        workload = super().workload(options, accelerated)
        if given := self._count_flag():
            workload = workload._replace(threads=Threads(preset=int(given.text)))
        return workload._replace(notes=()) if workload.ranks else workload

    def translate(self, placement: Plan, machine: Machine, workload: Workload, options: Options) -> Translation:
        fitting, threads = cpus_of_a_rank(placement, machine, options), placement.ranks[0].threads
        translation = super().translate(placement, machine, workload, options)
        translation = translation.noted(*too_many_threads(self._count_flag(), fitting))
        within_limits = min(len(placement.affinity), int(machine.quota or len(placement.affinity)))
        seen = max(len(machine.all_cpus), machine.host_cpu_count) if self.counts_the_host else within_limits
        if not self.flags_by_hand or seen <= fitting or _HAS_A_COUNT.search(self.scripts.text):
            return translation
        remedy = self.flags_by_hand.replace("{}", str(threads))
        message = f"{self.programs[0]} sizes a pool for {seen} CPUs, unless a model's config sets it; add {remedy}"
        return translation.noted(Note(NO_KNOB, "info" if workload.accelerated else "warning", message, "line"))

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        """Name the variable, since a model's config can still override it."""
        count = None if self._count_flag() else plan.env.get(self.threads_variable)
        return f"{self.threads_variable}={count}" if count else ""

    def _count_flag(self) -> Given | None:
        """The flag that beats the variable. A count of 0 chooses none."""
        given = self.flags.get("threads")
        return given if given and natural(given.text) else None


def _row(name: str, program: str, variable: str, port: int, health_path: str, **facts: object) -> type[Counted]:
    """Make a server's class. `facts` are further attributes of Engine, Generic or Counted."""
    columns = {"programs": (program,), "threads_variable": variable, "port": port, "health_path": health_path}
    return type(name, (Counted,), {"name": name, **columns, **facts})


# fmt: off
SERVERS = (
    _row("localai", "local-ai", "LOCALAI_THREADS", 8080, "/readyz",
         threads_flags=("--threads", "-t"), key_variables=("LOCALAI_API_KEY",), port_flags=("--address",),
         host_flags=("--address",), port_variable="LOCALAI_ADDRESS", host_variable="LOCALAI_ADDRESS",
         env_files=(".env", "localai.env", "~/localai.env", "~/.config/localai.env", "/etc/localai.env"),
         other_uses="addons backends benchmark chat cluster explorer federated library mcp-server models p2p util"),
    _row("tei", "text-embeddings-router", "RAYON_NUM_THREADS", 3000, "/health",
         other_counts=("TOKENIZATION_WORKERS",), key_variables=("API_KEY",), port_flags=("--port", "-p"),
         host_flags=("--hostname",), port_variable="PORT", host_variable="HOSTNAME"),
    _row("triton", "tritonserver", "OMP_NUM_THREADS", 8000, "/v2/health/ready",
         port_flags=("--http-port",), host_flags=("--http-address",), has_other_ports=True, counts_the_host=True,
         flags_by_hand="--backend-config=onnxruntime,enable-global-threadpool=1 "
                       "--backend-config=onnxruntime,intra_op_thread_count={}"),
    _row("ovms", "ovms", "", 8000, "/v2/health/ready",
         port_flags=("--rest_port",), host_flags=("--rest_bind_address",),
         other_uses="--pull --list_models --add_to_config --remove_from_config",
         flags_by_hand="""--plugin_config '{"INFERENCE_NUM_THREADS": "{}"}'"""),
    _row("tfserving", "tensorflow_model_server", "TF_NUM_INTRAOP_THREADS", 8501, "/v1/models/model",
         threads_flags=("--tensorflow_intra_op_parallelism", "--tensorflow_session_parallelism"),
         port_flags=("--rest_api_port",), host_flags=(), has_other_ports=True),
)
# fmt: on
