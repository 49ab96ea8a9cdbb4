import json

import pytest

from numalaunch.bench.load import Load, Sample, round_calls
from numalaunch.bench.results.stats import busy_seconds, compare, percentiles, summarize
from numalaunch.bench.results.wording import verdicts


def served(replica, started, ended, tokens=10, chunks=None):
    chunks = chunks or tokens
    times = [started + (ended - started) * (index + 1) / chunks for index in range(chunks)]
    return Sample(started, ended, replica, times, tokens, counts_tokens=True)


def by_name(figures):
    return {replica["name"]: replica for replica in figures["replicas"]}


def test_the_total_is_the_mean_of_the_rounds_and_leaves_out_the_time_between_them():
    figures = summarize([[served("a", 0, 1), served("a", 0, 2)], [served("a", 100, 100.5)]])
    assert [each["tokens_per_second"] for each in figures["rounds"]] == [10, 20]
    assert (figures["tokens_per_second"], figures["tokens"], figures["requests"]) == (15, 30, 3)


def test_a_slow_replica_stands_out_though_least_conn_gave_it_a_third_of_the_requests():
    fast = [served("fast", wave, wave + 1) for wave in (0, 1) for _ in range(16)]
    figures = summarize([fast + [served("slow", 0, 10) for _ in range(16)]])
    rates = {name: (replica["tokens_per_second"], replica["slow"]) for name, replica in by_name(figures).items()}
    assert rates == {"fast": (160, False), "slow": (16, True)}
    assert figures["spread"] == pytest.approx(0.9)


def test_equal_replicas_show_no_spread_though_one_drew_the_longest_request():
    first = [served("a", 0, 1), served("a", 0, 1)]
    figures = summarize([[*first, served("b", 0, 1), served("b", 0, 4, tokens=40)]])
    assert [replica["tokens_per_second"] for replica in figures["replicas"]] == [20, 20]


def test_a_replica_that_only_got_smaller_batches_is_not_called_slow():
    figures = summarize([[*(served("a", 0, 1) for _ in range(12)), *(served("b", 0, 1) for _ in range(4))]])
    assert not any(replica["slow"] for replica in figures["replicas"])


def test_a_replica_that_served_nothing_still_has_a_row():
    figures = summarize([[served("a", 0, 1)]], expected=["a", "b"])
    assert (by_name(figures)["b"]["requests"], figures["spread"]) == (0, 1)


def test_a_failed_request_costs_its_time_and_gives_no_tokens_or_latency():
    failed = Sample(0, 4, "a", [3, 3.5], error="cut off")
    figures = summarize([[served("a", 0, 1), failed]])
    assert (figures["tokens_per_second"], figures["failures"], figures["errors"]) == (2.5, 1, {"cut off": 1})
    assert figures["time_to_first_token"] == pytest.approx({"p50": 0.1, "p99": 0.1})


def test_the_gap_between_chunks_is_divided_among_their_tokens():
    figures = summarize([[served("a", 0, 2, tokens=20, chunks=5)]])
    assert figures["time_between_tokens"] == pytest.approx({"p50": 0.1, "p99": 0.1})


def test_busy_time_counts_overlaps_once_and_gaps_never():
    assert busy_seconds([Sample(5, 6), Sample(0, 3), Sample(1, 2), Sample(2, 4)]) == 5


def test_percentiles():
    assert percentiles(range(101)) == {"p50": 50, "p99": 99}
    assert percentiles([]) is None


@pytest.mark.parametrize(
    ("planned", "default", "ratio", "within_noise"),
    [
        ([52, 61, 54], [30, 32, 31], 1.796, False),
        ([50, 57, 75], [54, 50, 59], 1.117, True),
        ([20, 21, 20], [30, 32, 31], 0.656, False),
        ([10, 10], [10, 10], 1, True),
        ([20], [10], 2, None),
    ],
)
def test_a_difference_is_judged_against_the_rounds_noise(planned, default, ratio, within_noise):
    found = compare("planned", planned, "default", default)
    assert (found["ratio"], found["within_noise"]) == (pytest.approx(ratio, abs=1e-3), within_noise)


@pytest.mark.parametrize(
    ("planned", "interleave", "doubted"),
    [([110, 111, 112], False, True), ([110, 111, 112], True, False), ([199, 200, 201], False, False)],
)
def test_a_small_difference_between_arms_in_a_row_may_be_drift(planned, interleave, doubted):
    comparison = compare("planned", planned, "default", [99, 100, 101])
    first, *rest = verdicts({"comparisons": [comparison], "load": {"interleave": interleave}})
    assert "beyond the rounds' noise" in first
    assert ["drift" in line for line in rest] == [True] * doubted


def test_the_interval_is_students():
    # Each mean has a relative standard error of 0.1 / sqrt(3), and t is 2.776 at four degrees of freedom.
    assert compare("a", [18, 20, 22], "b", [9, 10, 11])["interval"] == pytest.approx([1.594, 2.509], abs=1e-3)


def generated(field, batch, **load):
    return [json.loads(call.body)[field] for call in round_calls(Load(**load), None, batch, 0)]


def test_prompts_follow_the_seed_and_differ_between_rounds():
    prompts = generated("prompt", "round 1")
    assert prompts == generated("prompt", "round 1")
    assert {len(prompt.split()) for prompt in prompts} == {32}
    assert len({*prompts, *generated("prompt", "round 2"), *generated("prompt", "round 1", seed=1)}) == 144


def test_every_round_asks_for_the_same_lengths_and_no_two_streams_end_together():
    first, second = (generated("max_tokens", batch) for batch in "ab")
    assert first == second
    assert (len(set(first)), min(first), max(first), sum(first)) == (48, 33, 95, 48 * 64)
