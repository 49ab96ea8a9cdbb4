"""One use of `bench`, from the request to the last line on the terminal."""

from __future__ import annotations

import sys
from pathlib import Path

from jinja2 import TemplateError

from ..launch.process import say
from ..model.errors import LaunchError
from ..model.phrases import quoted
from . import report, result
from .output import REPORT, RESULT, Output
from .progress import Progress
from .setup import BenchRequest, prepare
from .table import print_result

_SOME_FAILED = 1


def measure(request: BenchRequest, out: str | None, force: bool, as_json: bool) -> int:
    output = Output.at(out, force)
    bench = prepare(request, output, Progress(quiet="quiet" in request.flags))
    found, failure = bench.run()
    try:
        output.save(found)
    except LaunchError:
        _show(found, as_json, None)
        raise
    _show(found, as_json, output)
    if failure:
        raise failure
    return _SOME_FAILED if any(arm["failures"] for arm in found["arms"]) else 0


def show_saved(path: str, out: str | None, force: bool, as_json: bool) -> int:
    found = result.read(Path(path) / RESULT if Path(path).is_dir() else Path(path))
    try:
        result.dumps(found)
        report.render(found)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, TemplateError):
        raise LaunchError(f"{quoted(path)} from --from is damaged; name a result.json as bench saved it") from None
    output = None if out is None else Output.at(out, force)
    if output:
        output.save(found)
    _show(found, as_json, output)
    return 0


def _show(found: result.Result, as_json: bool, output: Output | None) -> None:
    if found["arms"]:
        print_result(found, stderr=as_json)
        if output:
            say(f"\nSaved {output.folder / RESULT} and {output.folder / REPORT}")
    if as_json:
        sys.stdout.write(result.dumps(found))
        sys.stdout.flush()
