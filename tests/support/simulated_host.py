"""A host for autotune's search whose best layout is known. The plans are real; the speeds are made up."""

import asyncio
import math
import random
from dataclasses import dataclass, field

from numalaunch.bench.arms.resources import FreeMemory
from numalaunch.bench.autotune.layouts import Layout, LayoutPlanner, Space
from numalaunch.bench.autotune.search import Search
from numalaunch.bench.autotune.trials import Goal, LayoutFailed, Score, TrialRunner
from numalaunch.model.options import Given
from numalaunch.system.probe import probe
from support.machines import Shape

CORES_256 = Shape(
    {node: f"{32 * node}-{32 * node + 31},{256 + 32 * node}-{256 + 32 * node + 31}" for node in range(8)},
    smt_offset=256,
    sockets=((0, 1, 2, 3), (4, 5, 6, 7)),
    gib=dict.fromkeys(range(8), 128),
)
VLLM = ["vllm", "serve", "m", "--port", "{port}", "-tp", "{ranks}"]
START_SECONDS, ROUND_SECONDS = 60, 10


def space_on(shape, command=VLLM, env=None, concurrency=64, replicas=None, **options):
    reader = shape.reader()
    machine = probe(reader)
    memory = FreeMemory(sum(node.available for node in machine.nodes.values()), len(machine.nodes))
    flags = {name.replace("_", "-"): Given(str(value), name) for name, value in {"device": "cpu", **options}.items()}
    env = {"VLLM_CPU_KVCACHE_SPACE": "4"} if env is None else env
    planner = LayoutPlanner(machine, reader, memory, flags, command, env, concurrency, Layout(replicas or 1))
    return Space(planner, fixed_replicas=bool(replicas))


@dataclass(frozen=True)
class Optimum:
    """Speed falls with each doubling away from these. Replicas count beside workers and ranks, so choices interact."""

    replicas: int
    ranks: int = 1
    threads_per_core: int = 1
    computing: float = 1

    def speed(self, candidate):
        plan = candidate.plans[0]
        cores = [core for core in plan.cores if core.cpus[0] in plan.ranks[0].cpus]
        share = len(cores) + len(plan.ranks[0].reserved) // 2
        distances = (
            (0.3, candidate.workers / (self.replicas * self.ranks)),
            (0.05, len(candidate.plans) / self.replicas),
            (0.15, len(plan.ranks) / self.ranks),
            (0.15, len(plan.ranks[0].cpus) / len(cores) / self.threads_per_core),
            (0.35, len(cores) / share / self.computing),
            (0.3, len({core.node for core in cores})),
        )
        return 1000 * math.exp(-sum(weight * abs(math.log2(ratio)) for weight, ratio in distances))


@dataclass
class SimulatedHost:
    """Each round has its own noise, and the whole host drifts."""

    speed: object
    seed: int = 0
    noise: float = 0.04
    together: bool = True
    latency: object = lambda _: 1
    crashes: object = lambda _: False
    starts: int = 0
    clock: float = 0
    loaded: list = field(default_factory=list)
    rounds: list = field(default_factory=list)

    def __post_init__(self):
        self.chance = random.Random(self.seed)

    def seconds(self):
        return self.clock

    def fit_together(self, first, second):
        return self.together

    async def load(self, candidates, seconds):
        assert self.together or len(candidates) == 1
        self.loaded = [each for each in self.loaded if each in candidates]
        for candidate in candidates:
            if candidate not in self.loaded:
                self.starts, self.clock = self.starts + 1, self.clock + START_SECONDS
                self._crash_if_due(candidate)
                self.loaded.append(candidate)

    async def measure(self, candidate, batch, label):
        assert candidate in self.loaded and (candidate, batch) not in self.rounds
        self._crash_if_due(candidate)
        self.rounds.append((candidate, batch))
        self.clock += ROUND_SECONDS
        luck = self.chance.lognormvariate(0.03 * math.sin(self.clock / 300), self.noise)
        speed = self.speed(candidate) * luck
        latency = self.latency(candidate) / luck
        return Score(speed, latency, 0.05, latency, ROUND_SECONDS, peak_memory_bytes=candidate.workers << 30)

    def _crash_if_due(self, candidate):
        if self.crashes(candidate):
            self.loaded = [each for each in self.loaded if each is not candidate]
            raise LayoutFailed(candidate, "it was ended by signal 9")


def search_on(space, host, goal=None, seconds=1e6, most_starts=12, earlier=()):
    """With the defaults of the command. The winner, and the search."""
    search = Search(space, TrialRunner(host, goal or Goal(), 5), most_starts, seconds, earlier)
    return asyncio.run(search.run()), search
