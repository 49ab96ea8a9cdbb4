"""See through wrappers such as env, tini, sh -c, python -m and uv run to the program that will really run."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile

from ..config.arguments import parse_run
from .clients import container_client
from .program import SHELLS, Program
from .shell import through_shell

# No real command has more wrappers than this. The limit bounds the work on an absurd one.
_MAX_WRAPPERS = 32
# Wrappers that change nothing that a plan depends on: their options that take a value, and their operands.
_PLAIN_WRAPPERS = {
    "tini": ("-p -e", 0),
    "tini-static": ("-p -e", 0),
    "docker-init": ("-p -e", 0),
    "dumb-init": ("-r --rewrite", 0),
    "catatonit": ("", 0),
    "exec": ("-a", 0),
    "nohup": ("", 0),
    "setsid": ("", 0),
    "nice": ("-n --adjustment", 0),
    "stdbuf": ("-i -o -e", 0),
    "timeout": ("-s -k --signal --kill-after", 1),
}
# Of the wrappers that change the user, only those that take the user as their first word are seen through.
_TAKE_A_USER = ("gosu", "su-exec")
_CHANGE_USER = (*_TAKE_A_USER, "sudo", "su", "runuser", "setpriv", "chroot", "chpst", "s6-setuidgid")
# Python's options of one letter that take no value, and those of them that make it ignore PYTHONPATH or site hooks.
_PYTHON_SWITCHES = "bBdEiIOPqRsSuvx"
_ISOLATING_SWITCHES = frozenset("EIS")
# uv's options that take a value.
_UV_VALUED = (
    "-p --python -w --with --with-editable --with-requirements --extra --no-extra --group --no-group --only-group "
    "--package --project --directory --env-file --index --default-index -i --index-url --extra-index-url -f "
    "--find-links --index-strategy --cache-dir --config-file --color --link-mode --prerelease --resolution -C "
    "--config-setting --exclude-newer --python-platform --keyring-provider -P --upgrade-package --refresh-package "
    "--reinstall-package --no-binary-package --no-build-package --no-build-isolation-package --allow-insecure-host"
)


def see_through(
    command: Sequence[str], env: Mapping[str, str], is_engine: Callable[[Program], object], *, forecast: bool = True
) -> Program:
    """Return the program behind all wrappers.

    With `forecast` off, a shell text is followed only if it is one plain command.
    """
    return _unwrap(Program(tuple(command), env, tuple(command)), is_engine, forecast)


def past_wrappers(command: Sequence[str], env: Mapping[str, str]) -> Program:
    """Return the program behind all wrappers but a shell. It opens no file, so the command may be another user's."""
    return _unwrap_to_a_shell(Program(tuple(command), env, tuple(command)), _MAX_WRAPPERS)[0]


def find_engine(program: Program, is_engine: Callable[[Program], object]) -> Program:
    """Look among the arguments of an unknown wrapper, such as `conda run`, for an engine that the user has named."""
    if program.kind != "program" or is_engine(program) or container_client(program):
        return program
    for start in range(1, _MAX_WRAPPERS):
        changes_user = any(os.path.basename(word) in _CHANGE_USER for word in program.words[:start])
        tail = program._replace(words=program.words[start:], user=None if changes_user else program.user)
        if is_engine(found := _unwrap(tail, is_engine, forecast=False)):
            return found
    return program


def _unwrap(
    program: Program, is_engine: Callable[[Program], object], forecast: bool, budget: int = _MAX_WRAPPERS
) -> Program:
    """Remove up to `budget` wrappers. Each shell halves what is left, since its text may hold many commands."""
    program, budget = _unwrap_to_a_shell(program, budget)
    is_shell = program.kind == "program" and program.name in SHELLS
    if not budget or not is_shell:
        return program

    def unwrap_inner(inner: Program) -> Program:
        return _unwrap(inner, is_engine, forecast, budget // 2)

    return through_shell(program, unwrap_inner, is_engine, forecast)


def _unwrap_to_a_shell(program: Program, budget: int) -> tuple[Program, int]:
    """Remove wrappers other than shells, and return the program with what is left of the budget."""
    while budget:
        inner = _unwrap_once(program)
        if inner is None or not inner.words:
            break
        program = inner
        budget -= 1
    return program, budget


def _unwrap_once(program: Program) -> Program | None:
    """Return what a wrapper starts, or None if the program is no known wrapper."""
    name = program.name
    args = program.words[1:]
    if name in ("numalaunch", "numalaunch.pyz"):
        return _through_launcher(program)
    if program.kind != "program":
        return None
    if name in _PLAIN_WRAPPERS:
        valued, operands = _PLAIN_WRAPPERS[name]
        _, words = _split_options(args, valued)
        return program._replace(words=words[operands:])
    if name in _TAKE_A_USER:
        user_and_group = args[0] if args else ""
        return program._replace(words=args[1:], user=user_and_group.partition(":")[0])
    if name == "env":
        return _through_env(program)
    if name == "uv":
        return _through_uv(program)
    if name.rstrip("0123456789.t") in ("python", "pypy"):
        return _through_python(program)
    return None


def _through_launcher(program: Program) -> Program | None:
    """Return what a further numalaunch in the command starts, and keep its flags."""
    args = program.words[1:]
    parsed = parse_run(args)
    if parsed is None:
        return None
    flags, words = parsed
    following = len(args) - 1 if args[:1] == ("run",) else len(args)
    return program._replace(
        words=words,
        kind="program",
        python="",
        isolated=False,
        inner_flags={**(program.inner_flags or {}), **flags},
        inner_words=program.inner_words or following,
    )


def _split_options(args: Sequence[str], valued: str) -> tuple[list[tuple[str, str]], tuple[str, ...]]:
    """Return the leading options with their values, and the words after them. `valued` lists those that take one."""
    takes_value = valued.split()
    options = []
    at = 0
    while at < len(args) and args[at].startswith("-"):
        word = args[at]
        at += 1
        if word == "--":
            break
        if word in takes_value:
            options.append((word, args[at] if at < len(args) else ""))
            at += 1
        elif word[:2] in takes_value:  # as in -n5
            options.append((word[:2], word[2:]))
        else:
            flag, _, value = word.partition("=")
            options.append((flag, value))
    return options, tuple(args[at:])


def _through_env(program: Program) -> Program | None:
    options, words = _split_options(program.words[1:], "-u --unset -C --chdir -S --split-string -a --argv0")
    for flag, value in options:
        if flag in ("-", "-i", "--ignore-environment"):
            program = program._replace(env={}, clears_env=True)
        elif flag in ("-u", "--unset"):
            program = program.with_variables({value: None})
        elif flag in ("-C", "--chdir"):
            program = program._replace(cwd=program.path(value))
        elif flag in ("-S", "--split-string"):
            return program._replace(words=("sh", "-c", f'{value} "$@"', "env", *words))
    assignments = list(takewhile(lambda word: "=" in word, words))
    variables = dict(word.split("=", 1) for word in assignments)
    return program.with_variables(variables)._replace(words=words[len(assignments) :])


def _through_uv(program: Program) -> Program | None:
    """Return what `uv run` starts, with the project's environment first on its PATH."""
    before, words = _split_options(program.words[1:], _UV_VALUED)
    if words[:1] != ("run",):
        return None
    after, words = _split_options(words[1:], _UV_VALUED)
    options = dict(before + after)
    env_files = (*program.env_files, options.get("--env-file") or program.env.get("UV_ENV_FILE", ""))
    program = program._replace(cwd=program.path(options.get("--directory", "")), env_files=env_files)
    project = os.path.join(options.get("--project", ""), program.env.get("UV_PROJECT_ENVIRONMENT", ".venv"))
    env = {**program.env, "PATH": f"{program.path(project)}/bin:{program.env.get('PATH', '')}"}
    if "-m" in options or "--module" in options:
        words = ("python", "-m", *words)
    elif words and words[0].endswith(".py"):
        words = ("python", *words)
    return program._replace(words=words, env=env)


def _through_python(program: Program) -> Program | None:
    """Return the module, code or file that a Python runs."""
    python, *args = program.words
    while args and args[0].startswith("-") and args[0] != "-":
        word = args.pop(0)
        if word.startswith("--"):
            if word == "--check-hash-based-pycs":
                args = args[1:]
            continue
        # One word may hold switches, then an option, then that option's value, as in -Iumvllm.
        rest = word[1:].lstrip(_PYTHON_SWITCHES)
        switches = word.removesuffix(rest)
        if not _ISOLATING_SWITCHES.isdisjoint(switches):
            program = program._replace(isolated=True)
        option = rest[:1]
        value = rest[1:]
        if option in ("m", "c"):
            words = (value, *args) if value else tuple(args)
            return program._replace(words=words, python=python, kind="module" if option == "m" else "code")
        if option in ("W", "X") and not value:
            args = args[1:]
    return program._replace(words=tuple(args), python=python, kind="file")
