"""What to do about a finding: `repin` where a trial shows that it helps, or else the setting and its number. Pure."""

import math
import shlex
from dataclasses import replace

from ..engines.base import Engine
from ..engines.binding import BindingEngine
from ..engines.generic import Generic
from ..engines.registry import all_engines
from ..model.errors import LaunchError
from ..model.options import Options
from ..model.phrases import plural
from ..model.plan import Plan
from ..resolve.planning import Job, make_plan
from .contention import given_cpus
from .drift import quota_shrank
from .findings import Finding
from .moves import Status, plan_moves
from .observation import Server
from .replan import options_of, record_after, replan

_ENGINES = {engine.name: engine for engine in all_engines()}


def remedy_for(finding: Finding, server: Server) -> str:
    """Say what to do about a finding of this server."""
    try:
        match finding.code:
            case "too-many-threads":
                return restart_advice(server)
            case "idle-cores":
                return f"if it is still loading, check again later; otherwise {restart_advice(server)}"
            case "throttled":
                return _lift_throttling(server)
            case _:
                return _repin_if_it_helps(finding, server)
    except LaunchError as error:  # no plan fits what is left, and the error says what to change
        return str(error)


def _repin_if_it_helps(finding: Finding, server: Server) -> str:
    """Advise `repin` if a trial of it moves what was found, and otherwise what would."""
    plan = replan(server)
    moves = plan_moves(server, plan)
    repin = _repin_advice(finding, server)
    threads_fit = moves.status is not Status.TOO_FEW_CPUS
    if finding.code == "remote-pages":
        return f"{repin}, or restart the server{_with_a_policy(server)}"
    if finding.code == "cpuset-changed":
        if threads_fit and not quota_shrank(server):
            return f"{repin}, or restart the server, which also fits its thread count"
        return _recount_advice(server, plan)
    moves_what_was_found = not finding.tids.isdisjoint(moves.masks)
    if server.is_idle or moves_what_was_found:
        # The launcher gives an unknown program only counts, which would not undo a stack.
        if server.may_be_launched or _engine_of(server) is Generic:
            return f"{repin}; if it comes back, look for what else sets the server's affinity"
        return f"{repin}; to prevent it, start the server through numalaunch"
    if threads_fit:
        return "give each of these threads a CPU of its own with `taskset -pc CPU THREAD`"
    return _recount_advice(server, plan)


def _with_a_policy(server: Server) -> str:
    """Return the words that say how to start the server so that its memory stays near it, if any are needed."""
    has_a_policy = server.plan is not None and server.plan.memory.policy != "none"
    if _engine_of(server) is Generic and not has_a_policy:  # an unknown program gets one only on request
        return " through `numalaunch --mem-policy preferred`"
    return "" if server.may_be_launched else " through numalaunch"


def _repin_advice(finding: Finding, server: Server) -> str:
    """Name the `repin` command. It takes the whole launched server, unless only a stack in a sole rank must end."""
    pid = server.pid
    if server.launch and (len(server.launch.plan.ranks) > 1 or finding.code != "threads-stacked"):
        pid = server.launch.pid
    advice = f"run `numalaunch repin {pid}`"
    needs_load = finding.code in ("cpuset-changed", "threads-stacked")
    return f"{advice} under load" if server.is_idle and needs_load else advice


def _recount_advice(server: Server, plan: Plan) -> str:
    if server.launch:
        server = replace(server, launch=record_after(server.launch, plan, server.machine))
    return f"only a new thread count can help: {restart_advice(server)}"


def _lift_throttling(server: Server) -> str:
    """Name a limit that would stop the throttling, and a thread count too if a smaller one would."""
    quota = server.machine.quota or 0
    stalled = server.throttling.stalled if server.throttling else 0
    limit = max(math.ceil(server.used + stalled), len(server.busy), int(quota) + 1)
    advice = f"raise the CPU limit to {limit} or more, or give the server a cpuset instead"
    fewer_threads_would_fit = 1 <= quota < len(server.computing)
    return f"{advice}; or {restart_advice(server)}" if fewer_threads_would_fit else advice


def restart_advice(server: Server) -> str:
    """Name the variable or flag that gives each worker the threads that fit, and the launcher where it would."""
    engine = _engine_of(server)
    plan = fitting_plan(server)
    count = min(rank.threads for rank in plan.ranks)
    setting = _setting(server, engine, plan, count)
    workers = server.worker_count
    room = max(1, min(len(server.own_cpus), int(server.machine.quota or workers)))
    each = f" for each of its {workers} workers" if workers > 1 else ""
    has_another_count = len(server.computing) not in (0, count * workers)
    if workers > room:
        workers = room
        each = f" and at most {plural(room, 'worker')}"
    elif has_another_count and _launch_gave(server, engine, setting):
        return f"it does not follow {setting.split()[0]}, so restart with its own thread count set to {count}{each}"
    launcher = _through_the_launcher(server, engine, workers)
    return f"restart with `{setting}`{each}, or{launcher} with no thread count of your own"


def _launch_gave(server: Server, engine: type[Engine], setting: str) -> bool:
    """Tell whether the server was launched with this very setting."""
    given = {f"{name}={value}" for name, value in server.plan.env.items()} if server.plan else set()
    words = shlex.split(setting)
    if engine.name == "vllm":  # a launch gives it the list, which comes first, and removes the counts
        words = words[:1]
    return given.issuperset(words)


def _through_the_launcher(server: Server, engine: type[Engine], workers: int) -> str:
    """Return the words that say how to start the server so that the launcher sets its count, if any are needed."""
    planned_ranks = len(server.plan.ranks) if server.plan else 1
    # The launcher cannot count the workers that a program starts by itself, as uvicorn.run and LitServe do.
    if engine is Generic and workers > planned_ranks:
        return f" through `numalaunch --ranks {workers}`"
    # With no limit, an unknown program starts untouched unless the counts are asked for.
    has_a_limit = server.machine.is_limited or given_cpus(server) != server.machine.allowed
    if engine is Generic and not has_a_limit and not server.launch:
        return " through `numalaunch --engine generic`"
    return "" if server.may_be_launched else " through numalaunch"


def fitting_plan(server: Server) -> Plan:
    """Return the plan that a launch with no thread count would make for this server's workers, on its CPUs."""
    engine = _engine_of(server)
    cpus = server.compute_cpus & given_cpus(server)
    # The reserve of its launch is left out of those CPUs already, and SGLang cannot run unpinned.
    reserve = None if server.compute_cpus == server.own_cpus else 0
    options = Options(cpus=cpus, reserve=reserve, pin="always" if engine.name == "sglang" else "auto")
    if server.launch and not server.launch.plan.pinned:  # only its options tell its part of the shared CPUs
        options = options_of(server.launch)._replace(cpus=cpus, replica=server.launch.plan.replica, pin="never")
    return make_plan(server.within_lease, Job(engine.plain_workload(server.worker_count), options))


def _engine_of(server: Server) -> type[Engine]:
    """Return the launch's engine, or else the one that a command or a title shows."""
    for witness in (server.plan, server.command):
        if witness and witness.engine in _ENGINES and witness.engine != Generic.name:
            return _ENGINES[witness.engine]
    return Generic


def _setting(server: Server, engine: type[Engine], plan: Plan, count: int) -> str:
    """Return the flag or the variables that give each worker of this engine so many threads."""
    if server.command and server.command.count_flag:  # it beats any variable
        return f"{server.command.count_flag}{count}"
    if engine.name == "ollama" and not any(process.name == "llama-server" for process in server.processes):
        return f"PARAMETER num_thread {count}"
    if engine.name == "spyre":  # it divides this among its workers
        return " ".join(f"{name}_NUM_CPUS={count * len(plan.ranks)}" for name in ("SENDNN_INFERENCE", "VLLM_SPYRE"))
    words = [Generic.thread_setting(count)]
    if engine.thread_setting(count) not in ("", *words):
        return engine.thread_setting(count)
    has_a_value_to_bind = plan.pinned or engine.name == "vllm"  # SGLang crashes with nobind
    if issubclass(engine, BindingEngine) and not server.accelerated and has_a_value_to_bind:
        groups = "|".join(str(rank.cpus) for rank in plan.ranks) if plan.pinned else "nobind"
        words.insert(0, f"{engine.bind_variable}={shlex.quote(groups)}")
    libraries = {name for process in server.processes if process.busy for name in process.count_variables}
    return " ".join([*words, *(f"{name}={count}" for name in sorted(libraries))])
