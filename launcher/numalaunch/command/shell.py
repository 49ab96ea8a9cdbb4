"""Find what a shell will start. One plain command is a fact, and anything more is at best a forecast.

A forecast decides no launch. The one exception is a text that leaves no doubt and whose engine can meet no hook, such
as `cd /app && ./llama-server`, which would otherwise never be placed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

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


def through_shell(
    shell: Program, unwrap: Callable[[Program], Program], is_engine: Callable[[Program], object], forecast: bool
) -> Program:
    """The program that a shell starts, or else the shell's script or text."""
    args, inline, plain_start = _read_flags(shell)
    if not args:
        return shell
    if not inline:
        return shell._replace(words=args, kind="script")
    text, parameters = args[0], args[1:] or shell.words[:1]
    try:
        if plain_start and (program := _one_plain_command(_Shell(shell, text, parameters), unwrap)):
            return program
        if plain_start or forecast:
            reader = _Shell(shell, text, parameters, plain_start)
            program = _first_server(reader, unwrap, is_engine)
            if program and _meets_a_hook(program) and forecast:
                # It is planned when it starts, when no wrapper can undo the plan any more.
                return program._replace(forecast=True, overrides=frozenset(), clears_env=False)
            if program and not _meets_a_hook(program) and not program.isolated and reader.is_certain():
                return program
    except (Opaque, LaunchError):  # a numalaunch in the text will say itself what is wrong with its flags
        pass
    return shell._replace(words=args, kind="text")


def _read_flags(shell: Program) -> tuple[tuple[str, ...], bool, bool]:
    """The operands, whether the first is a text, and whether the shell starts as usual and reads no profile."""
    words, at, inline = shell.words, 1, False
    plain = shell.name != "zsh" and not any(
        name.startswith(("BASH_ENV", "BASH_FUNC_", "SHELLOPTS")) for name in shell.env
    )
    while at < len(words) and words[at][:1] in ("-", "+"):
        flag = words[at]
        at += 1
        if flag.startswith("--"):
            plain &= flag in _PLAIN_FLAGS
            at += flag in ("--rcfile", "--init-file")
            continue
        inline |= "c" in flag
        plain &= not flag[1:].strip(_PLAIN_LETTERS)
        if flag[-1] in "oO":
            plain &= "".join(words[at : at + 1]) in _PLAIN_SETTINGS
            at += 1
    return words[at:], inline, plain


def _one_plain_command(shell: _Shell, unwrap: Callable[[Program], Program]) -> Program | None:
    command = shell.scanner.next_command()
    if not command or not command.words or command.then != ";" or command.guessed or not shell.scanner.at_end():
        return None
    if command.words[0] != "exec" and shell.is_builtin(command.words[0]):
        return None
    program = unwrap(shell.program(command))
    # A variable that the text sets could undo a plan made now, so that plan waits for a hook where one will be met.
    return None if program.overrides > shell.start.overrides and _meets_a_hook(program) else program


def _meets_a_hook(program: Program) -> bool:
    scripts = Scripts(program)
    # What cannot be read is in another image, where it is most likely a console script.
    in_python = scripts.is_python or scripts.own is None
    return program.inner_flags is not None or not why_no_hook(scripts, program.name, in_python=in_python)


def _first_server(
    shell: _Shell, unwrap: Callable[[Program], Program], is_engine: Callable[[Program], object]
) -> Program | None:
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
        self._values, self._exported = dict(start.env), set(start.env)
        self._cwd, self._known = start.cwd, variables_known
        # What `a && X=1` sets is certain only for as long as the chain of && goes on.
        self._conditional = False
        self._changed: set[str] = set()
        # Something has run that could have started a server of its own, or written the engine's config.
        self.doubted = False

    def is_certain(self) -> bool:
        """Whether the command that was read last is surely the text's only server. It reads on, to the end."""
        while command := self.scanner.next_command():
            self.doubted |= not set(command.words[:1]) <= set(_HARMLESS.split())
        return self._known and not self.doubted

    @staticmethod
    def is_builtin(name: str) -> bool:
        return name in f"{_NOT_MODELLED} {_SETS_VARIABLES} export unset cd set".split()

    def program(self, command: Command) -> Program:
        env = {name: value for name, value in self._values.items() if name in self._exported}
        overrides = self.start.overrides | self._changed
        return self.start._replace(words=command.words, env=env, cwd=self._cwd, overrides=overrides).with_variables(
            command.assigned
        )

    def run(self, command: Command) -> None:
        name, *args = command.words or ("",)
        if name in _NOT_MODELLED.split() and not (name == "trap" or (name == "exec" and not args)):
            raise Opaque
        changes_state = name in ("export", "unset", "cd", "source", ".") if name else bool(command.assigned)
        if changes_state and {command.after, command.then} & {"|", "&"}:
            raise Opaque  # a subshell
        self._conditional |= changes_state and command.after in ("&&", "||")
        if self._conditional and (command.after == "||" or command.then != "&&"):
            self._known = False
        self.doubted |= not changes_state and name not in _HARMLESS.split()
        if not name:
            self._assign(command.assigned)
        elif name in ("export", "unset", "cd"):
            self._builtin(name, args)
        elif name in ("source", ".") and args and args[0].endswith("/bin/activate"):
            folder = self.start._replace(cwd=self._cwd).path(args[0]).rpartition("/")[0]
            self._assign({"PATH": f"{folder}:{self._values.get('PATH', '')}"})
        elif name == "set":
            self._known &= all(arg in _PLAIN_SETTINGS or (len(arg) > 1 and not arg[1:].strip("euvxo")) for arg in args)
        elif name in _SETS_VARIABLES.split() and (name not in ("printf", "wait") or {"-v", "-p"} & set(args)):
            self._known = False

    def _builtin(self, name: str, args: Sequence[str]) -> None:
        if any(arg.startswith("-") for arg in args):
            raise Opaque
        if name == "cd":
            self._cwd = self.start._replace(cwd=self._cwd).path(args[-1] if args else self._value("HOME") or "")
        for variable, equals, value in (arg.partition("=") for arg in args if name != "cd"):
            if name == "unset":
                self._values.pop(variable, None)
                self._changed.add(variable)
                self._exported.discard(variable)
            else:
                self._assign({variable: value} if equals else {})
                self._exported.add(variable)

    def _assign(self, values: dict[str, str]) -> None:
        if "IFS" in values or not all(name.isidentifier() for name in values):
            raise Opaque
        self._values.update(values)
        self._changed.update(values)

    def _value(self, name: str) -> str | None:
        """For a parameter such as $1 it only says whether those are still known."""
        if not self._known or name in _OWN_VARIABLES.split() or name.startswith("BASH"):
            raise Opaque
        return self._values.get(name)
