"""A result in words and cells, shared by the table, the report and the charts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ...model.phrases import plural
from .stats import percent_of
from .stored import ArmResult, Comparison, HostFacts, Measure, Percentiles, ReplicaFigures, Result

Latency = Literal["time_to_first_token", "time_between_tokens", "request_latency"]
UNITS: dict[Measure, str] = {"tokens_per_second": "tokens/s", "requests_per_second": "requests/s"}
_LATENCIES: dict[Latency, str] = {
    "time_to_first_token": "first token",
    "time_between_tokens": "between tokens",
    "request_latency": "request",
}
# Other work that takes more than this share of the servers' CPUs disturbs a measurement.
_MOST_OTHER_WORK = 0.05
# A shared host's speed can change by this factor within minutes.
_DRIFT = 1.25
_UNCLEAR = "no clear difference"
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


RowKind = Literal["arm", "replica", "slow", "layout"]


@dataclass(frozen=True)
class Row:
    kind: RowKind
    cells: tuple[str, ...]
    indented: bool = False


@dataclass(frozen=True)
class Remark:
    text: str
    warning: bool = False


def printable(text: str) -> str:
    """Return a server's text without the codes that would steer a terminal, or that no encoding has."""
    return _CONTROL.sub("", text)


def rate(value: float) -> str:
    if value >= 1000:
        return f"{value:,.0f}"
    if value >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    decimals = 1 if seconds < 0.01 else 0
    return f"{seconds * 1000:.{decimals}f} ms"


def shown_replicas(arm: ArmResult) -> list[ReplicaFigures]:
    """Return the replicas that get a row of their own. A sole one would repeat its arm's."""
    return arm["replicas"] if len(arm["replicas"]) > 1 else []


def measure_of(result: Mapping[str, Any]) -> Measure:
    measure: Measure = result.get("measure", "tokens_per_second")
    return measure


def latencies(result: Result) -> list[Latency]:
    """Return the latencies to show: those of streams, and a whole request's where it decides or is the only one."""
    found = [name for name in _LATENCIES if any(arm.get(name) for arm in result["arms"])]
    streams_suffice = measure_of(result) == "tokens_per_second" and not result["load"].get("max_latency")
    return found[:2] if streams_suffice else found


def columns(result: Result) -> list[str]:
    times = (f"{_LATENCIES[name]} p50 / p99" for name in latencies(result))
    return ["", UNITS[measure_of(result)], "rounds", "spread", *times, "failed"]


def rows(result: Result) -> list[Row]:
    """Return a row for each arm, followed by one for each of its replicas."""
    measure = measure_of(result)
    found = []

    def cells(figures: ArmResult | ReplicaFigures, span: str, spread: str) -> tuple[str, ...]:
        times = (p50_and_p99(figures[name]) for name in latencies(result))
        failed = f"{figures['failures']}/{figures['requests']}"
        return figures["name"], rate(figures[measure]), span, spread, *times, failed

    for arm in result["arms"]:
        rates = [each[measure] for each in arm["rounds"]]
        span = f"{rate(min(rates))}\N{EN DASH}{rate(max(rates))}" if len(rates) > 1 else ""
        spread = "" if arm["spread"] is None else f"{arm['spread']:.0%}"
        found.append(Row("arm", cells(arm, span, spread)))
        for replica in shown_replicas(arm):
            if replica["slow"]:
                found.append(Row("slow", cells(replica, "", "SLOW"), indented=True))
            else:
                found.append(Row("replica", cells(replica, "", ""), indented=True))
    return found


def p50_and_p99(times: Percentiles | None) -> str:
    return f"{duration(times['p50'])} / {duration(times['p99'])}" if times else ""


def headline(comparison: Comparison) -> str:
    """Return the ratio for large type, if its interval excludes 1: anything less would claim too much."""
    return f"{comparison['ratio']:.2f}\N{MULTIPLICATION SIGN}" if comparison["within_noise"] is False else _UNCLEAR


def ratio_cell(comparison: Comparison) -> str:
    """Return the ratio and its interval for a table in Markdown, in bold when the interval excludes 1."""
    bold = "**" if comparison["within_noise"] is False else ""
    interval = " ({:.2f}\N{EN DASH}{:.2f})".format(*comparison["interval"]) if comparison["interval"] else ""
    return f"{bold}{comparison['ratio']:.2f}{bold}{interval}"


def verdict(comparison: Comparison, measure: str = "throughput") -> str:
    text = f"{comparison['arm']} gives {comparison['ratio']:.2f} times the {measure} of {comparison['baseline']}"
    if not comparison["interval"]:
        return f"{text}; one round cannot tell that from noise."
    low, high = comparison["interval"]
    interval = f"the rounds' noise (95% interval {low:.2f} to {high:.2f})"
    if comparison["within_noise"]:
        return f"{text}, within {interval}: {_UNCLEAR}."
    return f"{text}, beyond {interval}."


def verdicts(result: Result) -> list[str]:
    """Return a sentence for each comparison, and those that say how far to trust them."""
    load = result["load"]
    comparisons = result["comparisons"]
    found = [verdict(comparison) for comparison in comparisons]
    ratios = [each["ratio"] for each in comparisons if each["interval"] and not each["within_noise"]]
    has_small_difference = any(1 / _DRIFT < ratio < _DRIFT for ratio in ratios)
    if not load["interleave"] and has_small_difference:
        found.append("The arms ran one after another, so a small difference may be drift; --interleave cancels that.")
    wanted = load.get("precision")
    is_imprecise = wanted and any(percent_of(each) > wanted for each in comparisons)
    if is_imprecise and result["status"] == "complete":
        found.append(f"The time budget ended before a precision of {wanted:g}% was reached; raise --time-budget.")
    if load.get("rate"):
        found.append("At a fixed rate all arms that keep up have the same throughput, so judge them by latency.")
    return found


def is_disturbed(other_work: float) -> bool:
    return other_work > _MOST_OTHER_WORK


def cautions(parts: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return what a reader must know before trusting the figures of these arms or layouts."""

    def most(name: str) -> float:
        return max((part.get(name) or 0 for part in parts), default=0)

    other_work = most("other_work")
    repeated = most("repeated_requests")
    short = most("short_answers")
    found = []
    if is_disturbed(other_work):
        found.append(f"Other work took up to {other_work:.0%} of the CPUs, so measure again on a quiet host.")
    if repeated:
        found.append(f"Requests repeat (up to {repeated} for an arm), so a prefix cache may help; use a longer file.")
    if short:
        found.append(f"Answers were shorter than asked for (up to {short} for an arm), so the load was lighter.")
    return found


def misses_bound(arm: ArmResult, bound: float | None) -> bool:
    return bool(bound and arm["request_latency"] and arm["request_latency"]["p99"] > bound)


def remarks(arm: ArmResult, bound: float | None) -> list[Remark]:
    """Return what is said about an arm below the table: its slow replicas, its failures and what `check` found."""
    measure = measure_of(arm)
    fastest = max((replica[measure] for replica in arm["replicas"]), default=0)
    found = []
    if misses_bound(arm, bound):
        found.append(Remark(f"its requests' p99 is over the {bound:g} s from --max-latency.", warning=True))
    for replica in arm["replicas"]:
        if replica["slow"]:
            share = replica[measure] / fastest
            text = f"{replica['name']} is slow: it runs at {share:.0%} of the fastest replica."
            found.append(Remark(text, warning=True))
        elif not replica["requests"]:
            found.append(Remark(f"{replica['name']} answered no request.", warning=True))
    for error, count in arm["errors"].items():
        found.append(Remark(f"{plural(count, 'request')} failed: {error}", warning=True))
    return [*found, *_check_remarks(arm)]


def _check_remarks(arm: ArmResult) -> list[Remark]:
    if arm["findings"] is None:
        return [Remark(f"not checked: {arm['not_checked']}.")]
    if not arm["findings"]:
        return [Remark("check found nothing wrong under load.")]
    found = []
    for finding in arm["findings"]:
        where = f" ({', '.join(finding['replicas'])})" if finding["replicas"] else ""
        text = f"{finding['code']}{where}: {finding['message'].rstrip('.')}. Remedy: {finding['remedy']}"
        found.append(Remark(text, finding["level"] == "warning"))
    return found


def load_line(result: Result) -> str:
    rounds = max((len(arm["rounds"]) for arm in result["arms"]), default=result["load"]["rounds"])
    return f"{plural(rounds, 'round')} of {round_line(result['load'])}"


def round_line(load: Mapping[str, Any]) -> str:
    """Describe a round, as in "48 requests, 32 at once, 32 words in and 32 to 96 tokens out"."""
    lengths = " to ".join(map(str, dict.fromkeys(load["output_tokens"])))
    arriving = f"{load['rate']:g} a second" if load.get("rate") else f"{load['concurrency']} at once"
    words = plural(load["prompt_words"], "word")
    kind = {"chat": "chat request", "embeddings": "embedding request"}.get(load.get("api", ""), "request")
    if load.get("own_requests"):
        content = f"from a file of {load['own_requests']}"
    elif load.get("api") == "embeddings":
        content = f"{words} in"
    else:
        content = f"{words} in and {lengths} tokens out"
    return f"{plural(load['requests'], kind)}, {arriving}, {content}"


def host_line(host: HostFacts | None) -> str:
    if not host:
        return ""
    quota = f", a quota of {plural(host['quota'], 'CPU')}" if host["quota"] else ""
    return f"{host['cpu']}, {plural(host['cores'], 'core')}, {plural(host['nodes'], 'NUMA node')}{quota}"
