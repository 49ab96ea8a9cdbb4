"""Find what a shell will start. One plain command is a fact, and anything more is at best a forecast.

A forecast decides no launch. The one exception is a text that leaves no doubt and whose engine can meet no hook, such
as `cd /app && ./llama-server`, which would otherwise never be placed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..model.errors import LaunchError
from .hooks import why_no_hook
from .program import Program
from .scripts import Scripts
from .shell_words import Command, Opaque, Scanner

_PLAIN_FLAGS = ("--noprofile", "--norc", "--posix", "--")
_PLAIN_LETTERS = "ceuvxo"
_PLAIN_SETTINGS = ("errexit", "nounset", "pipefail", "verbose", "xtrace")
# Keywords, and builtins that can end the text, skip a part of it or change what a word means.
_NOT_MODELLED = (
    "if for while until case select function coproc time { ! [[ exit return alias shopt enable hash builtin command "
    "pushd popd setopt emulate trap exec"
)
_SETS_VARIABLES = "source . eval read declare typeset local readonly shift let getopts mapfile readarray printf wait"
_HARMLESS = "set trap ulimit umask echo printf true : sleep mkdir ls date tee cat"
# The shell sets these itself, whatever it inherited.
_OWN_VARIABLES = (
    "_ PWD OLDPWD SHLVL IFS PPID UID EUID GROUPS HOSTNAME HOSTTYPE OSTYPE MACHTYPE RANDOM SRANDOM SECONDS LINENO "
    "OPTIND OPTARG OPTERR PIPESTATUS SHELLOPTS EPOCHSECONDS EPOCHREALTIME PS1 PS2 PS4"
)


class _Invocation(NamedTuple):
    """What a shell's own flags say."""

    operands: tuple[str, ...]
    # The first operand is a text, as after -c, and not a script's path.
    has_text: bool
    # The shell behaves as usual and reads no profile.
    is_plain: bool


def through_shell(
    shell: Program, unwrap: Callable[[Program], Program], is_engine: Callable[[Program], object], forecast: bool
) -> Program:
    """Return the program that a shell starts, or else the shell's script or text."""
    invocation = _read_flags(shell)
    if not invocation.operands:
        return shell
    if not invocation.has_text:
        return shell._replace(words=invocation.operands, kind="script", certainty="opaque")
    try:
        program = _program_in_text(shell, invocation, unwrap, is_engine, forecast)
    except (Opaque, LaunchError):  # a numalaunch in the text will say itself what is wrong with its flags
        program = None
    return program or shell._replace(words=invocation.operands, kind="text", certainty="opaque")


def _program_in_text(
    shell: Program,
    invocation: _Invocation,
    unwrap: Callable[[Program], Program],
    is_engine: Callable[[Program], object],
    forecast: bool,
) -> Program | None:
    """Return the program that a shell's text is sure to start or, with `forecast`, will probably start."""
    text = invocation.operands[0]
    parameters = invocation.operands[1:] or shell.words[:1]
    if invocation.is_plain and (program := _one_plain_command(_Shell(shell, text, parameters), unwrap)):
        return program
    if not invocation.is_plain and not forecast:
        return None
    reader = _Shell(shell, text, parameters, invocation.is_plain)
    server = _first_server(reader, unwrap, is_engine)
    if server is None:
        return None
    if not _meets_a_hook(server):
        return server if not server.isolated and reader.is_certain() else None
    if forecast:
        # It is planned when it starts, when no wrapper can undo the plan any more.
        return server._replace(certainty="forecast", overrides=frozenset(), clears_env=False)
    return None


def _read_flags(shell: Program) -> _Invocation:
    """Read the flags that stand before a shell's operands."""
    words = shell.words
    reads_settings = any(name.startswith(("BASH_ENV", "BASH_FUNC_", "SHELLOPTS")) for name in shell.env)
    is_plain = shell.name != "zsh" and not reads_settings
    has_text = False
    at = 1
    while at < len(words) and words[at][:1] in ("-", "+"):
        flag = words[at]
        at += 1
        if flag.startswith("--"):
            is_plain &= flag in _PLAIN_FLAGS
            if flag in ("--rcfile", "--init-file"):
                at += 1
            continue
        has_text |= "c" in flag
        is_plain &= not flag[1:].strip(_PLAIN_LETTERS)
        if flag[-1] in "oO":
            is_plain &= "".join(words[at : at + 1]) in _PLAIN_SETTINGS
            at += 1
    return _Invocation(words[at:], has_text, is_plain)


def _one_plain_command(shell: _Shell, unwrap: Callable[[Program], Program]) -> Program | None:
    """Return the program of a text that is one command and nothing else."""
    command = shell.scanner.next_command()
    if not command or not command.words or command.guessed:
        return None
    if command.then != ";" or not shell.scanner.at_end():
        return None
    if command.words[0] != "exec" and shell.is_builtin(command.words[0]):
        return None
    program = unwrap(shell.program(command))
    # A variable that the text sets could undo a plan made now, so that plan waits for a hook where one will be met.
    sets_variables = program.overrides > shell.start.overrides
    if sets_variables and _meets_a_hook(program):
        return None
    return program


def _meets_a_hook(program: Program) -> bool:
    """Say whether this program's start will come back to a launcher."""
    scripts = Scripts(program)
    # What cannot be read is in another image, where it is most likely a console script.
    in_python = scripts.is_python or scripts.own is None
    return program.inner_flags is not None or not why_no_hook(scripts, program.name, in_python=in_python)


def _first_server(
    shell: _Shell, unwrap: Callable[[Program], Program], is_engine: Callable[[Program], object]
) -> Program | None:
    """Follow the text up to its first engine or launcher, and return that unless it is only a fallback."""
    while command := shell.scanner.next_command():
        # Without the environment, whose copy for each command would make the cost quadratic.
        bare = unwrap(shell.start._replace(words=command.words, env={}, shell_text=""))
        if is_engine(bare) or bare.inner_flags is not None:
            shell.doubted |= command.guessed
            return None if command.after == "||" else unwrap(shell.program(command))
        shell.run(command)
    return None


class _Shell:
    """The variables and the folder of a shell, as far as plain assignments, `export`, `unset` and `cd` change them."""

    def __init__(self, start: Program, text: str, parameters: Sequence[str], variables_known: bool = True) -> None:
        self.start = start._replace(shell_text=f"{start.shell_text}\n{text}")
        self.scanner = Scanner(text, self._value, parameters)
        self._values = dict(start.env)
        self._exported = set(start.env)
        self._cwd = start.cwd
        self._known = variables_known
        # What `a && X=1` sets is certain only for as long as the chain of && goes on.
        self._conditional = False
        self._changed: set[str] = set()
        # Something has run that could have started a server of its own, or written the engine's config.
        self.doubted = False

    def is_certain(self) -> bool:
        """Read on to the end, and say whether the command that was read last is surely the text's only server."""
        while command := self.scanner.next_command():
            self.doubted |= not set(command.words[:1]) <= set(_HARMLESS.split())
        return self._known and not self.doubted

    @staticmethod
    def is_builtin(name: str) -> bool:
        return name in f"{_NOT_MODELLED} {_SETS_VARIABLES} export unset cd set".split()

    def program(self, command: Command) -> Program:
        """Return a command as the program that this shell would start for it now."""
        env = {name: value for name, value in self._values.items() if name in self._exported}
        overrides = self.start.overrides | self._changed
        program = self.start._replace(words=command.words, env=env, cwd=self._cwd, overrides=overrides)
        return program.with_variables(command.assigned)

    def run(self, command: Command) -> None:
        """Follow what a command does to the variables and the folder."""
        name, *args = command.words or ("",)
        only_redirects = name == "exec" and not args
        if name in _NOT_MODELLED.split() and name != "trap" and not only_redirects:
            raise Opaque
        only_assigns = not name and bool(command.assigned)
        changes_state = only_assigns or name in ("export", "unset", "cd", "source", ".")
        is_in_a_subshell = not {command.after, command.then}.isdisjoint(("|", "&"))
        if changes_state and is_in_a_subshell:
            raise Opaque
        self._conditional |= changes_state and command.after in ("&&", "||")
        leaves_the_chain = command.after == "||" or command.then != "&&"
        if self._conditional and leaves_the_chain:
            self._known = False
        self.doubted |= not changes_state and name not in _HARMLESS.split()
        if name:
            self._builtin(name, args)
        else:
            self._assign(command.assigned)

    def _builtin(self, name: str, args: Sequence[str]) -> None:
        """Follow a command if it is a builtin that changes the shell."""
        if name in ("export", "unset", "cd") and any(arg.startswith("-") for arg in args):
            raise Opaque
        only_prints_or_waits = name in ("printf", "wait") and {"-v", "-p"}.isdisjoint(args)
        if name == "cd":
            self._cwd = self._path(args[-1] if args else self._value("HOME") or "")
        elif name == "export":
            self._export(args)
        elif name == "unset":
            self._unset(args)
        elif name in ("source", ".") and args and args[0].endswith("/bin/activate"):
            folder = self._path(args[0]).rpartition("/")[0]
            self._assign({"PATH": f"{folder}:{self._values.get('PATH', '')}"})
        elif name == "set":
            self._known &= all(map(_is_plain_setting, args))
        elif name in _SETS_VARIABLES.split() and not only_prints_or_waits:
            self._known = False

    def _export(self, args: Sequence[str]) -> None:
        for variable, equals, value in (arg.partition("=") for arg in args):
            if equals:
                self._assign({variable: value})
            self._exported.add(variable)

    def _unset(self, args: Sequence[str]) -> None:
        for variable in (arg.partition("=")[0] for arg in args):
            self._values.pop(variable, None)
            self._changed.add(variable)
            self._exported.discard(variable)

    def _path(self, relative: str) -> str:
        return self.start._replace(cwd=self._cwd).path(relative)

    def _assign(self, values: dict[str, str]) -> None:
        if "IFS" in values or not all(name.isidentifier() for name in values):
            raise Opaque
        self._values.update(values)
        self._changed.update(values)

    def _value(self, name: str) -> str | None:
        """Return a variable's value. For a parameter such as $1, it only raises Opaque if those are not known."""
        if not self._known or name in _OWN_VARIABLES.split() or name.startswith("BASH"):
            raise Opaque
        return self._values.get(name)


def _is_plain_setting(word: str) -> bool:
    """Say whether this argument of `set` leaves the parameters and the meaning of words as they are."""
    is_plain_flag = len(word) > 1 and not word[1:].strip("euvxo")
    return is_plain_flag or word in _PLAIN_SETTINGS
