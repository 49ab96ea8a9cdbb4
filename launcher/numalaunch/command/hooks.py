"""The two hooks: where they lie, when each may be left, whether an engine will meet one, and how to take them out.

One is a `sitecustomize` at the front of PYTHONPATH. The other is a shim at the front of PATH for each engine's program.
Both are files of the installation.
"""

import os
import re
import stat
from collections.abc import Mapping

from ..model.patterns import lazy_pattern
from . import hook_variables, pythonpath
from .interpreter import python_version
from .scripts import Scripts

PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
SITE = f"{PACKAGE}/launch/hook"
SHIMS = f"{PACKAGE}/launch/shims"

# An older Python runs the `sitecustomize` before it has set `sys.argv`.
_OLDEST_PYTHON = (3, 8)
_OUR_FOLDER = lazy_pattern(r"/numalaunch/launch/(hook|shims/[^/]+)$")
_READS_PYTHONPATH = lazy_pattern(r"\$\{?PYTHONPATH")
_SETS_PYTHONPATH = lazy_pattern(r"""PYTHONPATH["']?\]?\s*=(?!=)|unset\s+PYTHONPATH""")
_CLEARS_ALL = lazy_pattern(r"\b(env +(-i|-|--ignore-environment)|exec +-c|sudo) ")
_ISOLATED = lazy_pattern(r"\bpython[\d.]*t? +-[bBdOPqsuv]*[EIS]")
# The first puts its own sitecustomize before ours and runs no other. The rest run a program inside their own Python.
_HIDES_FROM_SITE = lazy_pattern(
    r"\bopentelemetry-instrument\b|-m +(pdb|debugpy|c?[pP]rofile)\b|\b(coverage|memray) run\b"
)
# They need the real file, and not a script in its place.
_DEBUGGERS = lazy_pattern(r"(?<![\w.-])(gdb|cuda-gdb|gdbserver|lldb|rr|valgrind|ltrace|heaptrack|ldd)\s")
_CHANGES_PATH = lazy_pattern(r"(?<!\w)PATH=|[/ ]activate\b")


def why_no_hook(scripts: Scripts, name: str, *, in_python: bool, by_shim: bool = True) -> str:
    """Return why the program or module `name`, which the command starts, will probably meet no hook, or ""."""
    all_lines = scripts.all_text.replace("\\\n", " ").splitlines()
    lines = "\n".join(line for line in all_lines if name in line)
    if scripts.program.clears_env or _CLEARS_ALL.search(lines):
        return "the command clears the environment"
    no_site = _why_site_is_missed(scripts, lines) if in_python else "it is no Python program"
    if not no_site or not by_shim:
        return no_site
    no_shim = _why_shim_is_missed(scripts, name)
    if no_shim in ("", no_site):
        return no_shim
    return f"{no_site}, and {no_shim}"


def _why_site_is_missed(scripts: Scripts, lines: str) -> str:
    """Return why the Python program that these lines start will not run our `sitecustomize`, or ""."""
    program = scripts.program
    if program.isolated or _ISOLATED.search(f"{scripts.shebang}\n{lines}"):
        return "its Python ignores PYTHONPATH"
    sets_pythonpath = "PYTHONPATH" in program.overrides or _SETS_PYTHONPATH.search(scripts.all_text)
    if sets_pythonpath and not _READS_PYTHONPATH.search(scripts.all_text):
        return "the command replaces PYTHONPATH"
    if wrapper := _HIDES_FROM_SITE.search(lines):
        return f"{wrapper[0]} hides its start"
    return why_python_is_too_old(scripts) or why_site_is_withheld(scripts)


def _why_shim_is_missed(scripts: Scripts, name: str) -> str:
    """Return why the start of this program will not pass through its shim, or ""."""
    is_path_or_module = "." in name or re.search(rf"(/|-\w*m +){re.escape(name)}(\s|$)", scripts.all_text)
    if is_path_or_module:
        return "it is not started by a bare name"
    if "PATH" in scripts.program.overrides or _CHANGES_PATH.search(scripts.all_text):
        return "the command changes PATH"
    return why_shim_is_withheld(scripts, name.partition(" ")[0])


def why_python_is_too_old(scripts: Scripts) -> str:
    """Return why the command's own Python cannot run the hook, or ""."""
    version = python_version(scripts.program)
    if version and version < _OLDEST_PYTHON:
        return "its Python is {}.{} and the hook needs {}.{}".format(*version, *_OLDEST_PYTHON)
    return ""


def why_site_is_withheld(scripts: Scripts) -> str:
    """Return why the launch must not put SITE on PYTHONPATH, or ""."""
    if pythonpath.Use.UNKNOWN in pythonpath.uses_in(scripts):
        return "a script or an env file depends on the value of PYTHONPATH"
    return why_unsafe(SITE)


def why_shim_is_withheld(scripts: Scripts, name: str) -> str:
    """Return why the launch must not put this program's shim on PATH, or ""."""
    if not (os.access(f"{SHIMS}/{name}/{name}", os.X_OK) and os.access("/bin/sh", os.X_OK)):
        return "only an installed launcher, with /bin/sh, has shims"
    if re.search(rf"[(`.]\s*(which|command -v|type -[pP])\W+{re.escape(name)}\b", scripts.all_text):
        return "the script keeps the program's path"
    if debugger := _DEBUGGERS.search(scripts.all_text):
        return f"{debugger[1]} needs the program itself"
    # The shim needs /proc, sed and env to restore such variables, so where they are in sight it is not relied on.
    has_odd_variables = not all(map(str.isidentifier, scripts.program.env)) or "export -f" in scripts.all_text
    if has_odd_variables:
        return "a shim's shell would drop some of its variables"
    return why_unsafe(f"{SHIMS}/{name}")


def why_unsafe(folder: str) -> str:
    """Return why another user could change what this folder holds, or ""."""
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
        is_sticky_parent = found.st_mode & stat.S_ISVTX and path in above
        is_open = found.st_mode & writers and not is_sticky_parent
        is_foreign = found.st_uid not in (0, os.geteuid())
        if (is_open or is_foreign) and not os.statvfs(path).f_flag & os.ST_RDONLY:
            return f"another user can change {path}"
    return ""


def without_hooks(env: Mapping[str, str]) -> dict[str, str]:
    """Return the environment as it would be had no hook been left."""
    clean = {name: value for name, value in env.items() if not name.startswith(hook_variables.PREFIX)}
    if "PATH" in env:
        clean["PATH"] = ":".join(folder for folder in env["PATH"].split(":") if not _OUR_FOLDER.search(folder))
    if any(map(_OUR_FOLDER.search, env.get("PYTHONPATH", "").split(":"))):
        del clean["PYTHONPATH"]
        if (original := _pythonpath_without_site(env)) is not None:
            clean["PYTHONPATH"] = original
    return clean


def _pythonpath_without_site(env: Mapping[str, str]) -> str | None:
    """Return what PYTHONPATH would hold without our folder, or None if it would be unset."""
    folders = env["PYTHONPATH"].split(":")
    facts = hook_variables.words(env, hook_variables.PYTHONPATH)
    if len(folders) == 1:
        return "" if hook_variables.WAS_EMPTY in facts else None
    if hook_variables.EMPTY_ENTRY in facts:
        return ":".join("" if _OUR_FOLDER.search(folder) else folder for folder in folders)
    kept = [folder for folder in folders if not _OUR_FOLDER.search(folder)]
    is_named_by_the_user = hook_variables.LAUNCHER not in env
    if is_named_by_the_user and not any(kept):  # as in `HOOK:$(PYTHONPATH)` in a pod's spec
        return None
    return ":".join(kept)
