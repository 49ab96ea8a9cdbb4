"""The two hooks: where they lie, when each may be left, whether an engine will meet one, and how to take them out.

One is a `sitecustomize` at the front of PYTHONPATH. The other is a shim at the front of PATH for each engine's program.
Both are files of the installation.
"""

import os
import re
import stat
from collections.abc import Mapping
from typing import Literal

from .scripts import Scripts

PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
SITE, SHIMS = f"{PACKAGE}/launch/hook", f"{PACKAGE}/launch/shims"

# The hooks' variables. Each value is hex or plain words, so that no script can trip over one.
FILTER = "_NUMALAUNCH_HOOK"  # STEMS:WAS:POOL, for how engines' names begin, a `Was`, and the pool to be placed
LAUNCHER = f"{FILTER}_LAUNCHER"  # the words that run the launcher, joined by colons
RECORD = f"{FILTER}_RECORD"  # the launch record, from which an inner launch undoes this one
COUNTS = f"{FILTER}_COUNTS"  # NAME=VALUE,... for the thread counts that are only defaults
FOLLOWING = f"{FILTER}_FOLLOWING"  # NAME,... for the counts that yield to a program's own OpenMP count
VISIBLE = f"{FILTER}_VISIBLE"  # NAME,... for the counts that their libraries look for in `os.environ`
# What SITE stands for in PYTHONPATH: nothing, or the empty entry that an empty or unset PYTHONPATH would have given.
Was = Literal["nothing", "empty", "unset"]

_OUR_FOLDER = re.compile(r"/numalaunch/launch/(hook|shims/[^/]+)$|/numalaunch-hooks-[^/]*$")
_HAS_A_DEFAULT = re.compile(
    r"""\$\{PYTHONPATH:?[-=][^}] | -[zn]\s+"?\$\{?PYTHONPATH | PYTHONPATH\s*\?=
    | setdefault\(\s*.PYTHONPATH | PYTHONPATH.\s+not\s+in""",
    re.VERBOSE,
)
_READS_PYTHONPATH = re.compile(r"\$\{?PYTHONPATH")
_SETS_PYTHONPATH = re.compile(r"""PYTHONPATH["']?\]?\s*=(?!=)|unset\s+PYTHONPATH""")
_CLEARS_ALL = re.compile(r"\b(env +(-i|-|--ignore-environment)|exec +-c|sudo) ")
_ISOLATED = re.compile(r"\bpython[\d.]*t? +-[bBdOPqsuv]*[EIS]")
# The first puts its own sitecustomize before ours and runs no other. The rest run a program inside their own Python.
_HIDES_FROM_SITE = re.compile(
    r"\bopentelemetry-instrument\b|-m +(pdb|debugpy|c?[pP]rofile)\b|\b(coverage|memray) run\b"
)
# They need the real file, and not a script in its place.
_DEBUGGERS = re.compile(r"(?<![\w.-])(gdb|cuda-gdb|gdbserver|lldb|rr|valgrind|ltrace|heaptrack|ldd)\s")
_CHANGES_PATH = re.compile(r"(?<!\w)PATH=|[/ ]activate\b")


def why_no_hook(scripts: Scripts, name: str, *, in_python: bool, by_shim: bool = True) -> str:
    """Why the program or module `name`, which the command starts, will probably meet no hook, or ""."""
    program, text = scripts.program, scripts.all_text
    replaces = "PYTHONPATH" in program.overrides or _SETS_PYTHONPATH.search(text)
    lines = "\n".join(line for line in text.replace("\\\n", " ").splitlines() if name in line)
    if program.clears_env or _CLEARS_ALL.search(lines):
        return "the command clears the environment"
    if not in_python:
        no_site = "it is no Python program"
    elif program.isolated or _ISOLATED.search(f"{scripts.shebang}\n{lines}"):
        no_site = "its Python ignores PYTHONPATH"
    elif replaces and not _READS_PYTHONPATH.search(text):
        no_site = "the command replaces PYTHONPATH"
    elif wrapper := _HIDES_FROM_SITE.search(lines):
        no_site = f"{wrapper[0]} hides its start"
    else:
        no_site = why_site_is_withheld(scripts)
    if not (no_site and by_shim):
        return no_site
    if "." in name or re.search(rf"(/|-\w*m +){re.escape(name)}(\s|$)", text):
        no_shim = "it is not started by a bare name"
    elif "PATH" in program.overrides or _CHANGES_PATH.search(text):
        no_shim = "the command changes PATH"
    else:
        no_shim = why_shim_is_withheld(scripts, name.partition(" ")[0])
    return f"{no_site}, and {no_shim}" if no_shim and no_shim != no_site else no_shim


def why_site_is_withheld(scripts: Scripts) -> str:
    """Why the launch must not put SITE on PYTHONPATH, or ""."""
    if not scripts.program.env.get("PYTHONPATH") and _HAS_A_DEFAULT.search(scripts.all_text):
        return "the script has a default for PYTHONPATH"
    return why_unsafe(SITE)


def why_shim_is_withheld(scripts: Scripts, name: str) -> str:
    """Why the launch must not put this program's shim on PATH, or ""."""
    if not (os.access(f"{SHIMS}/{name}/{name}", os.X_OK) and os.access("/bin/sh", os.X_OK)):
        return "only an installed launcher, with /bin/sh, has shims"
    if re.search(rf"[(`.]\s*(which|command -v|type -[pP])\W+{re.escape(name)}\b", scripts.all_text):
        return "the script keeps the program's path"
    if debugger := _DEBUGGERS.search(scripts.all_text):
        return f"{debugger[1]} needs the program itself"
    if not all(map(str.isidentifier, scripts.program.env)) or "export -f" in scripts.all_text:
        return "a shim's shell would drop some of its variables"
    return why_unsafe(f"{SHIMS}/{name}")


def why_unsafe(folder: str) -> str:
    """Why another user could change what this folder holds, or ""."""
    if folder in os.environ.get("PYTHONPATH", "").split(":"):
        return ""  # the user has named it, as our Kubernetes component does
    if ":" in folder:
        return "the launcher's path has a colon"
    inside = [f"{folder}/{name}" for name in os.listdir(folder)] if os.path.isdir(folder) else []
    parts = folder.split("/")
    above = ["/".join(parts[:length]) or "/" for length in range(1, len(parts))]
    for path in filter(os.path.exists, (*above, folder, *inside)):
        found = os.stat(path)
        # A group with the owner's number is that user's own, or root's.
        writers = stat.S_IWOTH if found.st_gid == found.st_uid else stat.S_IWOTH | stat.S_IWGRP
        is_open = found.st_mode & writers and not (found.st_mode & stat.S_ISVTX and path in above)
        if (is_open or found.st_uid not in (0, os.geteuid())) and not os.statvfs(path).f_flag & os.ST_RDONLY:
            return f"another user can change {path}"
    return ""


def what_site_stands_for(scripts: Scripts, env: Mapping[str, str]) -> Was:
    """In `/app:$PYTHONPATH` an empty PYTHONPATH leaves an empty entry, which is the current folder."""
    if "PYTHONPATH" in env:
        return "nothing" if env["PYTHONPATH"] else "empty"
    extends = _READS_PYTHONPATH.search(scripts.all_text) and "PYTHONPATH:+" not in scripts.all_text
    return "unset" if extends else "nothing"


def without_hooks(env: Mapping[str, str]) -> dict[str, str]:
    """The environment as it would be had no hook been left."""
    clean = {name: value for name, value in env.items() if not name.startswith(FILTER)}
    if "PATH" in env:
        clean["PATH"] = ":".join(folder for folder in env["PATH"].split(":") if not _OUR_FOLDER.search(folder))
    folders = env.get("PYTHONPATH", "").split(":")
    if any(map(_OUR_FOLDER.search, folders)):
        was = [*env.get(FILTER, "").split(":"), ""][1]
        if was in ("empty", "unset"):
            kept = ["" if _OUR_FOLDER.search(folder) else folder for folder in folders]
        else:
            kept = [folder for folder in folders if not _OUR_FOLDER.search(folder)]
        clean["PYTHONPATH"] = ":".join(kept)
        if (len(folders) == 1 and was != "empty") or (not was and not any(kept)):
            del clean["PYTHONPATH"]
    return clean
