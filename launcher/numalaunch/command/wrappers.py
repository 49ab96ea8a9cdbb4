"""See through wrappers such as env, tini, sh -c, python -m and uv run to the program that will really run."""

import os
from collections.abc import Callable, Mapping, Sequence

from ..config.arguments import parse_run
from .clients import container_client
from .program import SHELLS, Program
from .shell import through_shell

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
# The first two take the user as their first word. The others are not seen through.
_CHANGE_USER = ("gosu", "su-exec", "sudo", "su", "runuser", "setpriv", "chroot", "chpst", "s6-setuidgid")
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
    """With `forecast` off, a shell text is followed only if it is one plain command."""
    return _unwrap(Program(tuple(command), env, tuple(command)), is_engine, forecast)


def past_wrappers(command: Sequence[str], env: Mapping[str, str]) -> Program:
    """The program behind all wrappers but a shell. It opens no file, so the command may be another user's."""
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
    program, budget = _unwrap_to_a_shell(program, budget)
    if not (budget and program.kind == "program" and program.name in SHELLS):
        return program
    return through_shell(program, lambda inner: _unwrap(inner, is_engine, forecast, budget // 2), is_engine, forecast)


def _unwrap_to_a_shell(program: Program, budget: int) -> tuple[Program, int]:
    while budget and (inner := _unwrap_once(program)) and inner.words:
        program, budget = inner, budget - 1
    return program, budget


def _unwrap_once(program: Program) -> Program | None:
    name, args = program.name, program.words[1:]
    if name in ("numalaunch", "numalaunch.pyz"):
        parsed = parse_run(args)
        if parsed is None:
            return None
        flags = {**(program.inner_flags or {}), **parsed[0]}
        following = program.inner_words or len(args) - (args[0] == "run")
        return program._replace(
            words=parsed[1],
            kind="program",
            python="",
            isolated=False,
            inner_flags=flags,
            inner_words=following,
        )
    if program.kind != "program":
        return None
    if name in _PLAIN_WRAPPERS:
        valued, operands = _PLAIN_WRAPPERS[name]
        return program._replace(words=_split_options(args, valued)[1][operands:])
    if name in _CHANGE_USER[:2]:
        return program._replace(words=args[1:], user="".join(args[:1]).partition(":")[0])
    if name == "env":
        return _through_env(program)
    if name == "uv":
        return _through_uv(program)
    if name.rstrip("0123456789.t") in ("python", "pypy"):
        return _through_python(program)
    return None


def _split_options(args: Sequence[str], valued: str) -> tuple[list[tuple[str, str]], tuple[str, ...]]:
    """Leading options with their values, and the words after them."""
    takes_value = valued.split()
    options, at = [], 0
    while at < len(args) and args[at].startswith("-"):
        word = args[at]
        at += 1
        if word == "--":
            break
        if word in takes_value:
            options.append((word, "".join(args[at : at + 1])))
            at += 1
        else:
            options.append((word[:2], word[2:]) if word[:2] in takes_value else word.partition("=")[::2])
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
    count = next((index for index, word in enumerate(words) if "=" not in word), len(words))
    return program.with_variables(dict(word.partition("=")[::2] for word in words[:count]))._replace(
        words=words[count:]
    )


def _through_uv(program: Program) -> Program | None:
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
    python, *args = program.words
    while args and args[0].startswith("-") and args[0] != "-":
        word = args.pop(0)
        letters = "" if word.startswith("--") else word[1:].lstrip("bBdEiIOPqRsSuvx")
        if not word.startswith("--") and set("EIS") & set(word[: len(word) - len(letters)]):
            program = program._replace(isolated=True)
        if letters[:1] in ("m", "c"):
            words = (letters[1:], *args) if letters[1:] else tuple(args)
            return program._replace(words=words, python=python, kind="module" if letters[0] == "m" else "code")
        if letters in ("W", "X") or word == "--check-hash-based-pycs":
            args = args[1:]
    return program._replace(words=tuple(args), python=python, kind="file")
