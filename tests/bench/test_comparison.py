"""The intervals, on made-up rounds whose true ratio is known."""

import random

import pytest

from numalaunch.bench.results.stats import compare, compare_paired, is_precise, percent_of
from numalaunch.bench.results.wording import headline, verdict

RUNS = 1000


def test_the_paired_interval_is_students():
    # The rounds differ by -0.1, 0 and 0.1 of their means, and t is 4.303 at two degrees of freedom.
    found = compare_paired("a", [18, 20, 22], "b", [10, 10, 10])
    assert [found["ratio"], *found["interval"]] == pytest.approx([2, 1.560, 2.564], abs=1e-3)


def test_pairing_cancels_a_drift_that_hides_the_difference():
    ours, theirs = [110, 166, 76, 133, 54], [100, 150, 70, 120, 50]
    assert compare("a", ours, "b", theirs)["within_noise"]
    assert compare_paired("a", ours, "b", theirs)["interval"] == pytest.approx([1.1, 1.1], abs=0.02)


def test_a_round_that_only_one_arm_finished_is_left_out():
    assert compare_paired("a", [20, 22, 900], "b", [10, 11]) == compare_paired("a", [20, 22], "b", [10, 11])
    assert compare_paired("a", [20, 22], "b", [10])["interval"] is None


def run_identical_arms(chance, noise, stops_early):
    ours, theirs = [], []
    while True:
        drift = chance.uniform(0.8, 1.2)
        for rates in (ours, theirs):
            rates.append(drift * chance.lognormvariate(0, noise))
        found = compare_paired("a", ours, "b", theirs, stops_early)
        if is_precise([found], len(ours), 5):
            return found


def coverage(noise, stops_early):
    chance = random.Random(12)
    runs = [run_identical_arms(chance, noise, stops_early) for _ in range(RUNS)]
    assert max(map(percent_of, runs)) <= 5
    return sum(run["within_noise"] for run in runs) / RUNS


@pytest.mark.parametrize("noise", [0.02, 0.05, 0.08])
def test_the_interval_of_identical_arms_covers_1_although_the_run_stops_early(noise):
    assert 0.945 <= coverage(noise, stops_early=True) <= 0.995


def test_the_plain_interval_would_not():
    assert coverage(0.07, stops_early=False) < 0.94


@pytest.mark.parametrize(
    ("ours", "shown"),
    [([100, 200, 153], "no clear difference"), ([151], "no clear difference"), ([150, 151, 152], "1.51")],
)
def test_only_a_clear_difference_is_a_headline(ours, shown):
    found = compare("planned", ours, "default", [100] * len(ours))
    assert headline(found).startswith(shown) and "1.51 times" in verdict(found)
