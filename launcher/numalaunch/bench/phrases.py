"""A result in words and cells, shared by the table, the report and the charts."""

from __future__ import annotations

from dataclasses import dataclass

from ..model.phrases import plural
from .result import ArmResult, Comparison, Percentiles, ReplicaFigures, Result

COLUMNS = ("", "tokens/s", "rounds", "spread", "first token p50 / p99", "between tokens p50 / p99", "failed")
# A shared host's speed can change by this factor within minutes.
_DRIFT = 1.25


@dataclass(frozen=True)
class Row:
    """`kind` is arm, replica or slow."""

    kind: str
    cells: tuple[str, ...]


@dataclass(frozen=True)
class Remark:
    text: str
    warning: bool = False


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"


def rows(arm: ArmResult) -> list[Row]:
    rates = [each["tokens_per_second"] for each in arm["rounds"]]
    span = f"{rate(min(rates))}\N{EN DASH}{rate(max(rates))}" if len(rates) > 1 else ""
    spread = "" if arm["spread"] is None else f"{arm['spread']:.0%}"
    found = [Row("arm", (arm["name"], rate(arm["tokens_per_second"]), span, spread, *_last_cells(arm)))]
    for replica in arm["replicas"] if len(arm["replicas"]) > 1 else ():
        cells = (replica["name"], rate(replica["tokens_per_second"]), "", "SLOW" if replica["slow"] else "")
        found.append(Row("slow" if replica["slow"] else "replica", (*cells, *_last_cells(replica))))
    return found


def _last_cells(figures: ArmResult | ReplicaFigures) -> tuple[str, str, str]:
    failed = f"{figures['failures']}/{figures['requests']}"
    return _pair(figures["time_to_first_token"]), _pair(figures["time_between_tokens"]), failed


def _pair(times: Percentiles | None) -> str:
    return f"{duration(times['p50'])} / {duration(times['p99'])}" if times else ""


def verdict(comparison: Comparison) -> str:
    text = f"{comparison['arm']} gives {comparison['ratio']:.2f} times the throughput of {comparison['baseline']}"
    if not comparison["interval"]:
        return f"{text}; one round cannot tell that from noise."
    low, high = comparison["interval"]
    side = "within" if comparison["within_noise"] else "beyond"
    return f"{text}, {side} the rounds' noise (95% interval {low:.2f} to {high:.2f})."


def verdicts(result: Result) -> list[str]:
    found = [verdict(comparison) for comparison in result["comparisons"]]
    ratios = [each["ratio"] for each in result["comparisons"] if each["interval"] and not each["within_noise"]]
    if not result["load"]["interleave"] and any(1 / _DRIFT < ratio < _DRIFT for ratio in ratios):
        found.append("The arms ran one after another, so a small difference may be drift; --interleave cancels that.")
    return found


def remarks(arm: ArmResult) -> list[Remark]:
    fastest = max((replica["tokens_per_second"] for replica in arm["replicas"]), default=0)
    found = []
    for replica in arm["replicas"]:
        if replica["slow"]:
            share = replica["tokens_per_second"] / fastest
            found.append(Remark(f"{replica['name']} is slow: it runs at {share:.0%} of the fastest replica.", True))
        elif not replica["requests"]:
            found.append(Remark(f"{replica['name']} answered no request.", True))
    found += [Remark(f"{plural(count, 'request')} failed: {error}", True) for error, count in arm["errors"].items()]
    if arm["findings"] is None:
        return [*found, Remark(f"not checked: {arm['not_checked']}.")]
    for finding in arm["findings"]:
        where = f" ({', '.join(finding['replicas'])})" if finding["replicas"] else ""
        text = f"{finding['code']}{where}: {finding['message'].rstrip('.')}. Remedy: {finding['remedy']}"
        found.append(Remark(text, finding["level"] == "warning"))
    return found if arm["findings"] else [*found, Remark("check found nothing wrong under load.")]


def load_line(result: Result) -> str:
    load = result["load"]
    lengths = " to ".join(map(str, dict.fromkeys(load["output_tokens"])))
    return (
        f"{plural(load['rounds'], 'round')} of {plural(load['requests'], 'request')}, {load['concurrency']} at once, "
        f"{plural(load['prompt_words'], 'word')} in and {lengths} tokens out"
    )


def host_line(result: Result) -> str:
    if not (host := result["host"]):
        return ""
    quota = f", a quota of {plural(host['quota'], 'CPU')}" if host["quota"] else ""
    return f"{host['cpu']}, {plural(host['cores'], 'core')}, {plural(host['nodes'], 'NUMA node')}{quota}"
