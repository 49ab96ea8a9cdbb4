"""Arms whose nginx and replicas are local processes."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial

import psutil

from ...deploy import address
from ...engines.base import Engine
from ...engines.pools import Pool
from ...launch.process import self_command
from ...model.cpuset import NO_CPUS
from ...model.errors import LaunchError
from ...model.options import Given
from ...model.phrases import plural, quoted
from ...replicas import nginx
from ...replicas.count import read_flags_and_replicas
from ...replicas.shares import as_words, fill, plan_host, replica_name, warnings_of, with_ranks
from ...resolve.resolution import read_job
from ...system.reader import LiveReader
from ..request import BenchRequest, find_nginx, require_program
from ..results.stored import DEFAULT, PLANNED, Output
from ..tasks import run_all
from .base import NGINX, Arm, Testbed, loopback
from .resources import FreeMemory, MemoryNeed, ports_for_arms, require_free, until_idle
from .supervisor import slug

_LONGEST_WAIT_FOR_WORKERS = 60
ONE_AT_A_TIME = "leave out --interleave and --precision, or give the servers a smaller cache"


class LocalArm(Arm):
    """A replica for each of the `commands`, behind nginx. The first of the `ports` is nginx's."""

    def __init__(
        self, bed: Testbed, name: str, engine: Engine, commands: Sequence[Sequence[str]], ports: Sequence[int]
    ) -> None:
        self.engine = engine
        self.port = ports[0]
        self.replica_ports = {replica_name(index): port for index, port in enumerate(ports[1:])}
        env = bed.request.server_env
        if not (engine.serving.listens_on_loopback or address.given_host(engine)):
            added, variables = address.listening_on(engine, "127.0.0.1", engine.serving.port, set_port=False)
            commands = [[*words, *added] for words in commands]
            env |= variables
        filled = {replica_name(index): fill(words, index, ports[1 + index]) for index, words in enumerate(commands)}
        super().__init__(bed, name, loopback(self.port), filled, env)
        self.health_paths = (
            [bed.request.health_path] if bed.request.health_path else [engine.serving.health_path, "/v1/models"]
        )

    async def start(self) -> None:
        for port in (self.port, *self.replica_ports.values()):
            require_free(port)
        # nginx goes first, so that a fault of its own shows before any model loads.
        self.proxies = [self.supervisor.start(NGINX, self._nginx_command()).pid]
        self.pids = {name: self.supervisor.start(name, command).pid for name, command in self.commands.items()}
        await run_all(
            self.wait_until(name, partial(self.healthy, loopback(port))) for name, port in self.replica_ports.items()
        )
        await self.wait_until(NGINX, partial(self.healthy, self.url))
        if isinstance(self.engine, Pool):  # it answers once its first worker has loaded
            await until_idle(self.pids.values(), _LONGEST_WAIT_FOR_WORKERS)
        if self._is_reachable_from_outside():
            self.bed.progress.warn(
                f"other hosts can reach the {self.name} arm's replicas; have them listen on 127.0.0.1"
            )

    def _is_reachable_from_outside(self) -> bool:
        listening = [each.laddr for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        hosts = [at.ip for at in listening if at and at.port in self.replica_ports.values()]
        return not all(map(address.is_loopback, hosts))

    def _nginx_command(self) -> list[str]:
        addresses = {name: f"127.0.0.1:{port}" for name, port in self.replica_ports.items()}
        config = nginx.config(addresses, self.engine, f"127.0.0.1:{self.port}", workers=1)
        folder = self.supervisor.write_scratch(nginx.CONFIG, config).parent
        # Started by root, nginx's workers run as nobody, and put large bodies here.
        folder.chmod(0o711)
        program = find_nginx(self.bed.request.nginx)
        return [program, "-e", "stderr", "-p", f"{folder}/", "-c", nginx.CONFIG, "-g", "daemon off;"]


def local_arms(request: BenchRequest, output: Output) -> list[Arm]:
    """Plan the replicas, and build the default arm, the planned one and the user's own."""
    flags, wanted = read_flags_and_replicas(request.flags, request.env, request.replicas)
    flags.pop("replica", None)
    request.check_command()
    reader = LiveReader()
    host = plan_host(flags, request.command, request.env, wanted, reader)
    count = len(host.plans)
    prefixes: dict[str, list[list[str]]] = {}
    if not request.without_default:
        prefixes[DEFAULT] = [[]] * count
    prefixes[PLANNED] = launcher_prefixes(flags, count)
    prefixes |= _own_prefixes(request.own_arms, count)
    # --cpus narrows every arm, or the default would have more of the machine than the plan.
    confined = host.plans[0].allowed if "cpus" in flags else NO_CPUS
    bed = Testbed(request, output, request.key_for(request.command, request.env), host.machine, confined)
    for note in (*host.notes, *warnings_of(host.plans)):
        tell = bed.progress.warn if note.level == "warning" else bed.progress.say
        tell(f"{note.message} [{note.code}]")
    need = MemoryNeed.of(read_job(subject, reader) for subject in host.subjects)
    arms_at_once = len(prefixes) if request.takes_turns else 1
    _require_memory(FreeMemory.on(host.machine), need, count, arms_at_once)
    command = with_ranks(request.command, flags)
    arms: list[Arm] = []
    for name, ports in zip(prefixes, ports_for_arms(request, len(prefixes), 1 + count), strict=True):
        commands = [[*prefix, *command] for prefix in prefixes[name]]
        arms.append(LocalArm(bed, name, host.subjects[0].engine, commands, ports))
    return arms


def _require_memory(memory: FreeMemory, need: MemoryNeed, replicas: int, arms: int) -> None:
    """Refuse arms that cannot fit. One arm whose replicas size their own caches is only warned, and may yet start."""
    if shortage := memory.shortage(MemoryNeed(need.private, need.mapped)):
        raise LaunchError(
            f"the memory is too small for {plural(replicas, 'replica')}: {shortage}; "
            "lower --replicas, or give the servers a smaller cache"
        )
    if arms > 1 and (shortage := memory.shortage(MemoryNeed.together([need] * arms))):
        raise LaunchError(f"the memory is too small for {arms} arms at once: {shortage}; {ONE_AT_A_TIME}")


def launcher_prefixes(flags: Mapping[str, Given], replicas: int) -> list[list[str]]:
    """Return the words that go before each replica's command, so that numalaunch places it."""
    launcher = [*self_command(), "run", *as_words(flags)]
    return [[*launcher, "--replica", f"{index}/{replicas}", "--"] for index in range(replicas)]


def _own_prefixes(texts: Sequence[str], replicas: int) -> dict[str, list[list[str]]]:
    """Return the words that go before each replica's command, for each arm that --arm names."""
    found: dict[str, list[list[str]]] = {}
    for text in texts:
        name, words = _parse_arm(text)
        if name not in found and slug(name) in map(slug, (DEFAULT, PLANNED, *found)):
            raise LaunchError(f"the name {quoted(name)} from --arm is taken; choose another")
        found.setdefault(name, []).append(words)
    for name, groups in found.items():
        if len(groups) not in (1, replicas):
            raise LaunchError(
                f"--arm names {quoted(name)} {len(groups)} times for {plural(replicas, 'replica')}; "
                "give it once, or once for each replica"
            )
    return {name: groups * (replicas // len(groups)) for name, groups in found.items()}


def _parse_arm(text: str) -> tuple[str, list[str]]:
    name, equals, prefix = (part.strip() for part in text.partition("="))
    is_usable_name = slug(name) and name.isprintable() and len(name) <= 40
    if not (equals and is_usable_name):
        raise LaunchError(
            "--arm needs NAME=PREFIX with a name of up to 40 characters, as in 'by hand=taskset -c {replica}'"
        )
    try:
        words = shlex.split(prefix)
    except ValueError as error:
        raise LaunchError(f"the prefix of {quoted(name)} from --arm is not valid: {error}; quote as in sh") from None
    starts_with_a_variable = words and "=" in words[0]
    if starts_with_a_variable:
        words.insert(0, "env")
    if words:
        require_program(words[0], "--arm")
    return name, words
