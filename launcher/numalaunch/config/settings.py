"""Read the options from flags, NUMALAUNCH_* variables and the settings file, in that order of precedence."""

from collections.abc import Iterable, Mapping

from ..model import parsers, redact
from ..model.errors import LaunchError
from ..model.notes import Note, info, warning
from ..model.options import OPTIONS, Given, Option, Options, variable
from ..model.phrases import nearest
from ..model.redact import HIDDEN

_TYPO = 0.75  # how like a name a word must be to count as a slip of the hand
# A process's index on its host, and the number of processes there. The innermost kind of launcher comes first.
_LOCAL_RANKS = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
)


def file_value(text: str, source: str, choices: Iterable[str] = ()) -> Given:
    """Return a value from a file, where a slip of indentation or an alias can put a secret under any key."""
    return Given(text, source, from_file=True, may_be_secret=not is_safe_to_show(text, choices))


def is_safe_to_show(text: str, expected: Iterable[str]) -> bool:
    """Return whether a file's text is a short number, a CPU list, a switch, or nearly one of the expected names."""
    return redact.is_small(text) or nearest(_setting_name(text), expected, cutoff=_TYPO) is not None


def _setting_name(key: str) -> str:
    """Return the option that a key means, also where it is written as a flag or a variable."""
    return parsers.name_of(key).removeprefix("--").removeprefix("numalaunch-")


def read_options(flags: Mapping[str, Given], env: Mapping[str, str], engine: Option) -> tuple[Options, list[Note]]:
    """Return the options of every source, and the notes on reading them. `engine` is --engine with its values."""
    from_env = {name: given for name, option in OPTIONS.items() if (given := variable(env, option.variable))}
    options = Options().filled_from(flags).filled_from(from_env)
    if options.settings:
        from_file = _read_settings(options.settings, options.given["settings"].source, engine)
        options = options._replace(stored_replicas=from_file.pop("replicas", None))
        options = options.filled_from(from_file)
    if given_engine := options.given.get("engine"):
        options = options._replace(engine=str(given_engine.parse(engine.parser)))
    notes = _misspelt_variables(env)
    if isinstance(options.replica, str):
        found = _local_rank(env)
        options = options._replace(replica=found or (0, 1))
        if not found:
            notes.append(info("no-replica-variables", "--replica auto found no torchrun, Slurm or MPI rank; using 0/1"))
    return options, notes


def _read_settings(path: str, source: str, engine: Option) -> dict[str, Given]:
    """Return the values of a settings file by the names of their options."""
    from .yamlfile import load_text_pairs  # only a launch with a file needs PyYAML

    known = OPTIONS | {engine.name: engine}
    names = ["replicas", *(name for name in OPTIONS if name != "settings")]
    found: dict[str, Given] = {}
    for key, text, line in load_text_pairs(path, source):
        name = _setting_name(key)
        shown = key if is_safe_to_show(key, names) else HIDDEN
        where = f"{path}, line {line}, key {shown}"
        if name not in names:
            raise LaunchError(f"{where} is not a setting; the nearest is {nearest(name, names)}")
        if text is None:
            raise LaunchError(f"{where} holds nested keys; write one value, as in `{name}: VALUE`")
        choices = known[name].choices if name in known else ()
        given = file_value(text, where, choices)
        if name in found and parsers.clean(found[name].text) != parsers.clean(text):
            raise LaunchError(f"{given} contradicts {found[name]}; keep one of them")
        found[name] = given
    return {name: given for name, given in found.items() if parsers.clean(given.text)}


def _misspelt_variables(env: Mapping[str, str]) -> list[Note]:
    """Warn of near misses only, since Kubernetes makes variables such as NUMALAUNCH_PORT from a Service's name."""
    known = {option.variable for option in OPTIONS.values()}
    notes = []
    for name in env:
        prefix, _, rest = name.partition("_")
        looks_like_ours = prefix.upper() == "NUMALAUNCH" and name not in known
        if not looks_like_ours or not variable(env, name):
            continue
        if meant := nearest(parsers.name_of(rest), OPTIONS, cutoff=_TYPO):
            message = f"{name} is not an option and is ignored; the nearest is {OPTIONS[meant].variable}"
            notes.append(warning("unknown-variable", message))
    return notes


def _local_rank(env: Mapping[str, str]) -> tuple[int, int] | None:
    """Return this process's index on its host and the count there, from torchrun's, MPI's or Slurm's variables."""
    for index_name, count_name in _LOCAL_RANKS:
        if (index := variable(env, index_name)) and (count := variable(env, count_name)):
            return _checked(index, count.parse(parsers.whole(1)), count)
    if found := _slurm_rank(env):
        return found
    for index_name, count_name in _LOCAL_RANKS:
        if index := variable(env, index_name):
            raise _no_count(index, count_name)
    return None


def _slurm_rank(env: Mapping[str, str]) -> tuple[int, int] | None:
    index = variable(env, "SLURM_LOCALID")
    is_batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    if index is None or is_batch_script:
        return None  # a batch script has an index too, but is no replica
    if tasks := variable(env, "SLURM_STEP_TASKS_PER_NODE") or variable(env, "SLURM_TASKS_PER_NODE"):
        host = variable(env, "SLURM_NODEID")
        host_index = host.parse(parsers.whole(0)) if host else 0
        return _checked(index, tasks.parse(lambda text: _tasks_on_host(text, host_index)), tasks)
    one_host = env.get("SLURM_NNODES", env.get("SLURM_JOB_NUM_NODES")) == "1"
    tasks = variable(env, "SLURM_NTASKS_PER_NODE")
    if not tasks and one_host:
        tasks = variable(env, "SLURM_NTASKS")
    if tasks is None:
        raise _no_count(index, "SLURM_STEP_TASKS_PER_NODE")
    return _checked(index, tasks.parse(parsers.whole(1)), tasks)


def _no_count(index: Given, count_name: str) -> LaunchError:
    return LaunchError(f"--replica auto found {index} but no {count_name}; set that, or write --replica I/N")


def _checked(index: Given, count: int, count_given: Given) -> tuple[int, int]:
    number = index.parse(parsers.whole(0))
    if number >= count:
        raise LaunchError(f"{index} is not below {count_given}; write --replica I/N instead of auto")
    return number, count


def _tasks_on_host(text: str, host: int) -> int:
    """Return one host's count. Slurm writes `2(x3),1` for two tasks on each of three hosts and one on the fourth."""
    for part in text.split(","):
        tasks, _, times = part.strip().removesuffix(")").partition("(x")
        host -= parsers.whole(1)(times or "1")
        if host < 0:
            return parsers.whole(1)(tasks)
    raise ValueError("it has no entry for SLURM_NODEID; write --replica I/N instead of auto")
