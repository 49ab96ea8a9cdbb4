"""The variables that set up malloc, for a program that will follow them and whose user has chosen nothing else."""

import os
import re
import struct
from collections.abc import Mapping
from functools import cache

from ..model.notes import Harm, Note
from ..model.options import Allocator
from ..model.patterns import lazy_pattern
from ..model.plan import Translation
from .scripts import Scripts

_KEEP = {
    # No block gets a mapping of its own.
    "MALLOC_MMAP_MAX_": "0",
    # The heap never shrinks.
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    # Every thread uses that heap. Any other arena is made of heaps of 64 MiB, which ignore the two settings above:
    # glibc maps a larger block by itself (sysmalloc), and unmaps a heap as soon as it is empty (heap_trim).
    "MALLOC_ARENA_MAX": "1",
}
# glibc raises these two by itself as a program frees large blocks, and these are the highest that it then reaches.
STEADY_HEAP = {
    # A block below this size comes from the heap.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    # So much free memory stays at the heap's top.
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
# That much stays in each arena, and a server's 40 threads would take one each. So the threads share one. They seldom
# meet at its lock, since such a process has only one CPU's worth of time.
ARENA_LIMIT = "MALLOC_ARENA_MAX"
ALLOCATOR_VARIABLES = frozenset((*_KEEP, *STEADY_HEAP, "LD_PRELOAD"))
# With any of these, glibc stops moving the two thresholds, and the user has decided when memory goes back.
_THRESHOLD_SETTING = lazy_pattern(r"MALLOC_(TRIM_|MMAP_|TOP_PAD)|glibc\.malloc\.(trim_|mmap_|top_pad)|\bmallopt\b")
_TCMALLOCS = ("libtcmalloc_minimal.so.4", "libtcmalloc.so.4")
_OTHER_ALLOCATOR = lazy_pattern(r"\blib(?!absl)[\w.-]*(malloc|hoard|scudo|[alt]san\b)[\w.-]*")
_SETTING = lazy_pattern(r"\b(MALLOC_\w+|GLIBC_TUNABLES|LD_PRELOAD|mallopt)\b")
_GLIBC_LOADER = lazy_pattern(r"/ld(-linux[\w-]*|64)?\.so\.\d$")
_LOADER_SECONDS = 10
# From a 64-bit ELF file's header: its magic, and where its program headers start, their size and their number.
_ELF_HEADER = struct.Struct("=5s27xQ14xHH")
_ELF_64_MAGIC = b"\x7fELF\x02"
# From a program header: its type, and where its contents start.
_PROGRAM_HEADER = struct.Struct("=I4xQ")
_PT_INTERP = 3
_PATH_MAX = 4096
# Every descendant inherits LD_PRELOAD, and a musl program dies of a library for glibc. This path is the root folder
# to glibc's loader, which expands $LIB. musl's loader does not, finds no such file, and silently goes on without it.
_ROOT_FOR_GLIBC_ONLY = "/$LIB/../../.."


def choose_allocator(choice: Allocator, scripts: Scripts, live: bool) -> Translation:
    """Return the variables for an allocator, or a note on why there are none.

    Without `live`, the image's files cannot be looked at.
    """
    if choice in ("auto", "default"):  # no program has earned `keep` by default: see docs/benchmarks.md
        return Translation()
    program = scripts.program
    executable = _executable_of(scripts)
    search_path = program.env.get("LD_LIBRARY_PATH", "")
    preloaded = program.env.get("LD_PRELOAD", "")
    libraries = _libraries(executable, search_path, preloaded) if live else ""

    def unchanged(why: str, warns: bool = True) -> Translation:
        message = f"the allocator is not changed to {choice}: {why}"
        note = Note("allocator-unchanged", "warning" if warns else "info", message, "line", Harm.SAME_ALLOCATOR)
        return Translation(notes=(note,))

    if own := _own_choice(scripts, f"{preloaded} {libraries}"):
        return unchanged(f"your own {own} decides", warns=False)
    needed = set(_KEEP) if choice == "keep" else {"LD_PRELOAD"}
    if program.clears_env or program.overrides & needed:
        return unchanged("the command itself resets its variables; put numalaunch directly before the server")
    runs_on_glibc = "libc.so.6" in libraries and "ld-musl" not in libraries
    if live and not runs_on_glibc:
        return unchanged(f"{program.title} is static, or does not run on glibc; leave out --allocator")
    if choice == "keep":
        return Translation(_KEEP)
    if not live:
        return unchanged("only a launch can look for its library", warns=False)
    if tcmalloc := _find_tcmalloc(executable, search_path, preloaded):
        return Translation({"LD_PRELOAD": ":".join(filter(None, (preloaded, tcmalloc)))})
    return unchanged(f"{program.title} can load no {_TCMALLOCS[0]}; install it (libtcmalloc-minimal4, gperftools-libs)")


def steady_heap_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a steady heap, which keep the user's own limit on arenas."""
    if env.get(ARENA_LIMIT) or "glibc.malloc.arena_max" in env.get("GLIBC_TUNABLES", ""):
        return STEADY_HEAP
    return {**STEADY_HEAP, ARENA_LIMIT: "1"}


def sets_own_thresholds(scripts: Scripts) -> bool:
    """Say whether another allocator, a variable, a script or the app's own code decides when memory goes back."""
    env = scripts.program.env
    if _OTHER_ALLOCATOR.search(env.get("LD_PRELOAD", "")):
        return True
    names = [name for name, value in env.items() if value]
    code = [source.text for source in scripts.python_sources()]
    texts = [*names, env.get("GLIBC_TUNABLES", ""), scripts.all_text, *code]
    return bool(_THRESHOLD_SETTING.search("\n".join(texts)))


def _find_tcmalloc(executable: str, search_path: str, preloaded: str) -> str:
    """Return the entry for LD_PRELOAD with which the program's loader loads tcmalloc, or ""."""
    for name in _TCMALLOCS:
        libraries = _libraries(executable, search_path, f"{preloaded} {name}")
        found = re.search(rf"{name} => (/[^\s:]+) \(", libraries)
        if not found or "not found" in libraries:
            continue
        entry = _ROOT_FOR_GLIBC_ONLY + found[1]
        if name in _libraries(executable, search_path, f"{preloaded} {entry}"):
            return entry
    return ""


def _own_choice(scripts: Scripts, libraries: str) -> str:
    """Name the variable or library by which the user, a script or the program has set up malloc, or return ""."""
    env = scripts.program.env
    if "glibc.malloc." in env.get("GLIBC_TUNABLES", ""):
        return "GLIBC_TUNABLES"
    for name, value in env.items():
        if value and name.startswith("MALLOC_"):
            return name
    found = _OTHER_ALLOCATOR.search(libraries) or _SETTING.search(scripts.all_text)
    return found[0] if found else ""


def _executable_of(scripts: Scripts) -> str:
    """Return the compiled program that will run. For one that cannot be found, the shell stands for the image."""
    program = scripts.program
    interpreters = [word for word in scripts.shebang.removeprefix("#!").split() if not word.endswith("/env")]
    names = [program.python, *interpreters]
    is_compiled = scripts.own == ""
    if is_compiled:
        names += program.words[:1]
    found = filter(None, map(program.which, names))
    return os.path.realpath(next(found, "/bin/sh"))


@cache
def _libraries(executable: str, search_path: str, preloaded: str) -> str:
    """List what the program's own glibc loader would load, as `ldd` does, or return "".

    None of the program's code runs.
    """
    import subprocess  # only a launch with --allocator pays for it

    env = {"LD_LIBRARY_PATH": search_path, "LD_PRELOAD": preloaded}
    try:
        loader = _loader_of(executable)
        if not _GLIBC_LOADER.search(loader):
            return ""
        done = subprocess.run([loader, "--list", executable], env=env, capture_output=True, timeout=_LOADER_SECONDS)
    except (OSError, ValueError, struct.error, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout) if done.returncode == 0 else ""


def _loader_of(executable: str) -> str:
    """Return the dynamic loader that a 64-bit ELF file names, or ""."""
    with open(executable, "rb") as file:
        magic, table, entry_size, entries = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
        if magic != _ELF_64_MAGIC:
            return ""
        for index in range(entries):
            file.seek(table + index * entry_size)
            kind, offset = _PROGRAM_HEADER.unpack(file.read(_PROGRAM_HEADER.size))
            if kind == _PT_INTERP:
                file.seek(offset)
                return os.fsdecode(file.read(_PATH_MAX).partition(b"\0")[0])
    return ""
