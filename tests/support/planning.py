"""Plan in this process for a made-up machine, as `numalaunch plan --json --machine` would."""

import shlex

import pytest

from numalaunch.config.arguments import parse_run
from numalaunch.model.errors import LaunchError
from numalaunch.render.explain import as_document
from numalaunch.resolve.resolution import resolve
from numalaunch.resolve.subject import read_subject


class Planned(dict):
    def each(self, field):
        """A field of every rank, joined by |."""
        return "|".join(str(rank[field]) for rank in self["ranks"])

    @property
    def memory(self):
        return ":".join(filter(None, self["memory"].values()))

    @property
    def warnings(self):
        return [note["code"] for note in self["notes"] if note["level"] == "warning"]

    def note(self, code):
        return next(note["message"] for note in self["notes"] if note["code"] == code)


def resolved(shape, line, env=None, reader=None):
    """`line` is what follows `numalaunch` on a command line."""
    flags, command = parse_run(shlex.split(line))
    reader = reader or shape.reader()
    return resolve(read_subject(flags, command, env or {}, live=reader.live), reader)


def plan(shape, line="vllm serve m", env=None, reader=None):
    return Planned(as_document(resolved(shape, line, env, reader).plan))


def refusal(shape, line, env=None):
    with pytest.raises(LaunchError) as caught:
        plan(shape, line, env)
    assert caught.value.status == 125
    return str(caught.value)


def installed(shape, prefix, *releases):
    """A reader and a PATH under which releases such as "vllm-0.19.1+cpu" count as installed."""
    for release in releases:
        (prefix / f"lib/python3.12/site-packages/{release}.dist-info").mkdir(parents=True)
    (prefix / "bin").mkdir()
    (prefix / "pyvenv.cfg").write_text("include-system-site-packages = false\n")
    for name in ("vllm", "sglang", "python3", "numactl"):
        (prefix / "bin" / name).write_text(f"#!{prefix}/bin/python3\n")
        (prefix / "bin" / name).chmod(0o755)
    reader = shape.reader()
    reader.live = True
    return reader, {"PATH": str(prefix / "bin")}


def sparse_file(path, gib):
    """Weights of any size that take no room on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(int(gib * (1 << 30)))
    return path
