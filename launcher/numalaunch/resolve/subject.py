"""Read what is to be placed: the command, its options and its engine, each once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..command.program import Program
from ..command.reading import Command
from ..command.wrappers import find_engine, see_through
from ..config.settings import read_options
from ..engines.base import Engine
from ..engines.registry import ENGINE_OPTION, engine_for, engine_named, is_engine
from ..model.notes import Note, info
from ..model.options import OPTIONS, RANKS, Given, Options
from .nesting import Before, find_outer_launch, options_under, with_inner_flags


class Subject(NamedTuple):
    """What is to be placed, before any machine is known. `compose` and `bench` make several jobs from one."""

    engine: Engine
    options: Options
    before: Before
    notes: tuple[Note, ...]


def read_subject(
    flags: Mapping[str, Given],
    words: Sequence[str],
    env: Mapping[str, str],
    *,
    live: bool,
    mounts: Mapping[str, str] | None = None,
) -> Subject:
    """Read a command that is only to be planned, and so may be a forecast.

    With `live` off, nothing counts as installed or as launched before. `mounts` gives the host's path for each that a
    container will mount.
    """
    before = find_outer_launch(env) if live else Before(env)
    program = see_through(words, before.env, is_engine)
    return subject_of(flags, program, before, live=live, mounts=mounts)


def subject_of(
    flags: Mapping[str, Given],
    program: Program,
    before: Before,
    *,
    live: bool,
    handed_over: bool = False,
    mounts: Mapping[str, str] | None = None,
) -> Subject:
    """Read a program's options, choose its engine, and let that read its own flags and config.

    A program that is `handed_over` is an engine's real start, which a hook has brought back.
    """
    program, flags = with_inner_flags(program, flags, before.env)
    outer_read_settings = before.outer is not None and "settings" in before.outer.options
    options, notes = read_options(flags, _option_variables(program, outer_read_settings), ENGINE_OPTION)
    options, before = options_under(before, options, flags)
    if options.ranks and (options.settings or outer_read_settings):
        program = program.filled(RANKS, str(options.ranks))
    program, options = _with_named_engine(program, options, handed_over)

    command = Command.of(program, live=live, mounts=mounts)
    engine_class = engine_for(command, options.engine)
    switches = engine_class.own_switches(options.switches)
    engine = engine_class(command.with_defaults(switches))

    if handed_over and not engine.count_is_hidden():
        options = options._replace(ranks=None)  # it described a script, and now the engine's own flags are known
    if len(switches) < len(options.switches) and not engine.wants_hooks(options):
        notes.append(_unknown_switch(engine, options))
    if program.certainty == "forecast":
        notes.append(_forecast(options))
    return Subject(engine, options, before, tuple(notes))


def _option_variables(program: Program, outer_read_settings: bool) -> Mapping[str, str]:
    """Return the variables to read options from.

    A settings file is read only once. It may be a pipe, or lie in another folder, and the outer record has its values.
    """
    if outer_read_settings:
        return {**program.env, OPTIONS["settings"].variable: ""}
    return program.env


def _with_named_engine(program: Program, options: Options, handed_over: bool) -> tuple[Program, Options]:
    """Follow --engine into an unknown wrapper's arguments, or drop it if a hook has met another engine."""
    named = engine_named(options.engine) if options.engine else None
    if named is None or not named.programs:
        return program, options
    if handed_over and not named.recognises(program):
        options = options._replace(engine=None, ranks=None)
    return find_engine(program, is_engine), options


def _unknown_switch(engine: Engine, options: Options) -> Note:
    source = options.given["switches"].source
    return info(
        "unknown-switch", f"{source} names a switch or value that {engine.name} does not have, which is ignored"
    )


def _forecast(options: Options) -> Note:
    if options.hook == "never":
        outcome = "under --hook never the launch will not follow it"
    else:
        outcome = "the engine is planned when it starts, from its real arguments"
    return info("forecast", f"this is a forecast from the shell text; {outcome}")
