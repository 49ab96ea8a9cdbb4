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
from .moves import plan_moves
from .observation import Server
from .replan import options_of, record_after, replan

_ENGINES = {engine.name: engine for engine in all_engines()}


def remedy_for(finding: Finding, server: Server) -> str:
    try:
        if finding.code == "too-many-threads":
            return restart_advice(server)
        if finding.code == "idle-cores":
            return f"if it is still loading, check again later; otherwise {restart_advice(server)}"
        return _lift_throttling(server) if finding.code == "throttled" else _repin_if_it_helps(finding, server)
    except LaunchError as error:  # no plan fits what is left, and the error says what to change
        return str(error)


def _repin_if_it_helps(finding: Finding, server: Server) -> str:
    plan, launch = replan(server), server.launch
    moves = plan_moves(server, plan)
    pid = launch.pid if launch and (len(launch.plan.ranks) > 1 or finding.code != "threads-stacked") else server.pid
    repin = f"run `numalaunch repin {pid}`"
    if finding.code == "remote-pages":
        return f"{repin}, or restart the server{'' if server.may_be_launched else ' through numalaunch'}"
    repin += " under load" if server.is_idle and finding.code != "outside-plan" else ""
    if finding.code == "cpuset-changed":
        if not (moves.would_stack or quota_shrank(server)):
            return f"{repin}, or restart the server, which also fits its thread count"
    elif server.is_idle or not finding.tids.isdisjoint(moves.masks):
        if server.may_be_launched:
            return f"{repin}; if it comes back, look for what else sets the server's affinity"
        return f"{repin}; to prevent it, start the server through numalaunch"
    elif not moves.would_stack:
        return "give each of these threads a CPU of its own with `taskset -pc CPU THREAD`"
    replanned = replace(server, launch=launch and record_after(launch, plan, server.machine))
    return f"only a new thread count can help: {restart_advice(replanned)}"


def _lift_throttling(server: Server) -> str:
    quota, stalled = server.machine.quota or 0, server.throttling.stalled if server.throttling else 0
    limit = max(math.ceil(server.used + stalled), len(server.busy), int(quota) + 1)
    advice = f"raise the CPU limit to {limit} or more, or give the server a cpuset instead"
    return f"{advice}; or {restart_advice(server)}" if 1 <= quota < len(server.computing) else advice


def restart_advice(server: Server) -> str:
    """Name the variable or flag that gives each worker the threads that fit, and the launcher where it would."""
    engine, plan, workers = _engine_of(server), fitting_plan(server), server.worker_count
    count = min(rank.threads for rank in plan.ranks)
    setting = _setting(server, engine, plan, count)
    given = {f"{name}={value}" for name, value in server.plan.env.items()} if server.plan else set()
    # A launch of vLLM gives it a list, and removes the counts.
    was_given = given.issuperset(shlex.split(setting)[: 1 if engine.name == "vllm" else None])
    each = f" for each of its {workers} workers" if workers > 1 else ""
    room = max(1, min(len(server.own_cpus), int(server.machine.quota or workers)))
    if workers > room:
        each, workers = f" and at most {plural(room, 'worker')}", room
    elif was_given and len(server.computing) not in (0, count * workers):
        return f"it does not follow {setting.split()[0]}, so restart with its own thread count set to {count}{each}"
    advice = f"restart with `{setting}`{each}, or"
    # The launcher cannot count the workers that a program starts by itself, as uvicorn.run and LitServe do.
    if engine is Generic and workers > (len(server.plan.ranks) if server.plan else 1):
        advice += f" through `numalaunch --ranks {workers}`"
    elif not server.may_be_launched:
        advice += " through numalaunch"
    return f"{advice} with no thread count of your own"


def fitting_plan(server: Server) -> Plan:
    """The plan that a launch with no thread count would make for this server's workers, on its CPUs."""
    engine, cpus = _engine_of(server), server.compute_cpus & given_cpus(server)
    # The reserve of its launch is left out of those CPUs already, and SGLang cannot run unpinned.
    reserve = None if server.compute_cpus == server.own_cpus else 0
    options = Options(cpus=cpus, reserve=reserve, pin="always" if engine.name == "sglang" else "auto")
    if server.launch and not server.launch.plan.pinned:  # only its options tell its part of the shared CPUs
        options = options_of(server.launch)._replace(cpus=cpus, replica=server.launch.plan.replica, pin="never")
    return make_plan(server.machine, Job(engine.plain_workload(server.worker_count), options))


def _engine_of(server: Server) -> type[Engine]:
    """The launch's engine, or else the one that a command or a title shows."""
    names = server.plan.engine if server.plan else "", server.command.engine if server.command else ""
    return next((_ENGINES[name] for name in names if name in _ENGINES and name != Generic.name), Generic)


def _setting(server: Server, engine: type[Engine], plan: Plan, count: int) -> str:
    if server.command and server.command.count_flag:  # it beats any variable
        return f"{server.command.count_flag}{count}"
    if engine.name == "ollama" and not any(process.name == "llama-server" for process in server.processes):
        return f"PARAMETER num_thread {count}"
    if engine.name == "spyre":  # it divides this among its workers
        return " ".join(f"{name}_NUM_CPUS={count * len(plan.ranks)}" for name in ("SENDNN_INFERENCE", "VLLM_SPYRE"))
    words = [Generic.thread_setting(count)]
    if engine.thread_setting(count) not in ("", *words):
        return engine.thread_setting(count)
    # SGLang crashes with nobind.
    if issubclass(engine, BindingEngine) and not server.accelerated and (plan.pinned or engine.name == "vllm"):
        groups = "|".join(str(rank.cpus) for rank in plan.ranks) if plan.pinned else "nobind"
        words.insert(0, f"{engine.bind_variable}={shlex.quote(groups)}")
    libraries = {name for process in server.processes if process.busy for name in process.count_variables}
    return " ".join([*words, *(f"{name}={count}" for name in sorted(libraries))])
