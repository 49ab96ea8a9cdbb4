"""The servers that need only a thread count. Each is a class of facts, and gets the generic counts too."""

from collections.abc import Mapping

from ..command.program import Program, head_of
from ..model.machine import Machine
from ..model.notes import Note
from ..model.options import Given, Options
from ..model.parsers import natural
from ..model.patterns import lazy_pattern
from ..model.plan import Placement, Plan, Rank, Translation
from ..model.workload import Threads, Workload
from .generic import Generic
from .serving import Serving
from .thread_notes import NO_KNOB, cpus_of_a_rank, too_many_threads

_HAS_A_COUNT = lazy_pattern("intra_op_thread_count|INFERENCE_NUM_THREADS")


class Counted(Generic):
    """A server that needs only a thread count. The flags that its facts name are added to its `spellings`."""

    kind = "counted"
    # Further variables of its own that take the same count, each with the most that the server would choose itself.
    capped_counts: Mapping[str, int] = {}
    # The flags for threads that no variable reaches, which would displace each model's own count if they were added.
    flags_by_hand = ""
    # Whether those threads are one for each core of the host, whatever the mask and the quota.
    counts_the_host = False
    # Whether they follow the quota only where the server finds the marks of Docker or Podman.
    needs_docker_marks = False
    # The flag for a config file beside which `flags_by_hand` are refused, and what to write in that file instead.
    config_flag = ""
    config_by_hand = ""
    # The subcommands and flags with which its program runs no model.
    other_uses = ""

    def __init_subclass__(cls) -> None:
        flags = {"threads": " ".join(cls.threads_flags), "config": cls.config_flag}
        named = {name: spelling.replace("_", "-") for name, spelling in flags.items()}
        cls.spellings = {**cls.spellings, **named}
        cls.other_counts = tuple(cls.capped_counts)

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

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        fitting = cpus_of_a_rank(placement, machine, options)
        translation = self._capped(super().translate(placement, machine, workload, options))
        translation = translation.noted(*too_many_threads(self._count_flag(), fitting))
        seen = self._cpus_that_it_sees(placement, machine)
        if not self.flags_by_hand or seen <= fitting or self._has_own_count():
            return translation
        remedy = self._remedy().replace("{}", str(placement.ranks[0].threads))
        message = f"{self.programs[0]} sizes a pool for {seen} CPUs, unless a model's config sets it; {remedy}"
        return translation.noted(Note(NO_KNOB, "info" if workload.accelerated else "warning", message, "line"))

    def _capped(self, translation: Translation) -> Translation:
        """Lower each count that the user has not set to the most that the server would choose itself."""
        env = dict(translation.env)
        for name, most in self.capped_counts.items():
            if (count := env.get(name)) and not self.is_set(name):
                env[name] = str(min(int(count), most))
        return translation._replace(env=env)

    def _cpus_that_it_sees(self, placement: Placement, machine: Machine) -> int:
        """Return the number of CPUs for which it sizes the pools that no variable reaches."""
        if self.counts_the_host:
            return max(len(machine.all_cpus), machine.host_cpu_count)
        sees_the_quota = machine.has_docker_marks or not self.needs_docker_marks
        if machine.quota and sees_the_quota:
            return min(len(placement.affinity), int(machine.quota))
        return len(placement.affinity)

    def _config_file(self) -> str:
        return self.flags.text("config") if self.config_flag else ""

    def _has_own_count(self) -> bool:
        """Return whether the command, or the config file that it names, sizes those pools."""
        path = self._config_file()
        config = head_of(self.program.path(path)) if path else None
        return any(_HAS_A_COUNT.search(text) for text in (self.scripts.text, config or ""))

    def _remedy(self) -> str:
        """Say what to add, with {} in place of the count."""
        if self.config_flag and self.config_flag in self.scripts.text:
            return f"add {self.config_by_hand} to each model in the file of {self.config_flag}"
        return f"add {self.flags_by_hand}"

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        """Name the variable, since a model's config can still override it."""
        count = None if self._count_flag() else plan.env.get(self.threads_variable)
        return f"{self.threads_variable}={count}" if count else ""

    def _count_flag(self) -> Given | None:
        """Return the flag that beats the variable. A count of 0 chooses none."""
        given = self.flags.get("threads")
        return given if given and natural(given.text) else None


class LocalAi(Counted):
    name = "localai"
    programs = ("local-ai",)
    other_uses = "addons backends benchmark chat cluster explorer federated library mcp-server models p2p util"
    threads_variable = "LOCALAI_THREADS"
    threads_flags = ("--threads", "-t")
    env_files = (".env", "localai.env", "~/localai.env", "~/.config/localai.env", "/etc/localai.env")
    serving = Serving(
        port=8080,
        port_flags=("--address",),
        host_flags=("--address",),
        port_variable="LOCALAI_ADDRESS",
        host_variable="LOCALAI_ADDRESS",
        health_path="/readyz",
        key_variables=("LOCALAI_API_KEY",),
    )


class TextEmbeddingsInference(Counted):
    name = "tei"
    programs = ("text-embeddings-router",)
    threads_variable = "RAYON_NUM_THREADS"
    capped_counts = {"TOKENIZATION_WORKERS": 64}
    serving = Serving(
        port=3000,
        port_flags=("--port", "-p"),
        host_flags=("--hostname",),
        port_variable="PORT",
        host_variable="HOSTNAME",
        key_variables=("API_KEY",),
    )


class Triton(Counted):
    name = "triton"
    programs = ("tritonserver",)
    counts_the_host = True
    flags_by_hand = (
        "--backend-config=onnxruntime,enable-global-threadpool=1 --backend-config=onnxruntime,intra_op_thread_count={}"
    )
    serving = Serving(
        port_flags=("--http-port",),
        host_flags=("--http-address",),
        has_other_ports=True,
        health_path="/v2/health/ready",
    )


class OpenVinoModelServer(Counted):
    name = "ovms"
    programs = ("ovms",)
    other_uses = "--pull --list_models --add_to_config --remove_from_config"
    threads_variable = ""
    needs_docker_marks = True
    flags_by_hand = """--plugin_config '{"INFERENCE_NUM_THREADS": "{}"}'"""
    config_flag = "--config_path"
    config_by_hand = '"plugin_config": {"INFERENCE_NUM_THREADS": "{}"}'
    serving = Serving(port_flags=("--rest_port",), host_flags=("--rest_bind_address",), health_path="/v2/health/ready")


class TensorFlowServing(Counted):
    name = "tfserving"
    programs = ("tensorflow_model_server",)
    threads_variable = "TF_NUM_INTRAOP_THREADS"
    threads_flags = ("--tensorflow_intra_op_parallelism", "--tensorflow_session_parallelism")
    serving = Serving(
        port=8501,
        port_flags=("--rest_api_port",),
        host_flags=(),
        has_other_ports=True,
        health_path="/v1/models/model",
    )


SERVERS = (LocalAi, TextEmbeddingsInference, Triton, OpenVinoModelServer, TensorFlowServing)
