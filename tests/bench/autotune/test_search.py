"""The search on a simulated host."""

import math

import pytest

from numalaunch.bench.autotune.result import settings_of
from numalaunch.bench.autotune.session import LocalServers
from numalaunch.bench.autotune.trials import Goal
from support.machines import GPU_HOST, LAPTOP, SMT_VM, TWO_NODES
from support.simulated_host import CORES_256, VLLM, Optimum, SimulatedHost, search_on, space_on

pytestmark = pytest.mark.xdist_group("simulated-host")
LLAMA = ["llama-server", "-m", "m.gguf", "--port", "{port}"]
FLASH = "LLAMA_ARG_FLASH_ATTN"
OPTIMA = [
    Optimum(8),
    Optimum(16),
    Optimum(32, threads_per_core=2),
    Optimum(64),
    Optimum(4, ranks=2),
    Optimum(2, ranks=4),
    Optimum(8, ranks=2, threads_per_core=2),
    Optimum(8, computing=0.5),
]


@pytest.fixture(scope="module")
def large():
    return space_on(CORES_256)


@pytest.fixture(scope="module")
def small():
    return space_on(LAPTOP, LLAMA, env={FLASH: "on"})


def best_at(replicas):
    return lambda each: 100 * len(each.plans) * each.threads / 2 ** abs(math.log2(len(each.plans) / replicas))


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("best", OPTIMA, ids=str)
def test_it_finds_the_best_layout_of_256_cores_within_12_starts(large, best, together):
    for seed in range(5):
        host = SimulatedHost(best.speed, seed, together=together)
        winner, _ = search_on(large, host)
        found = len(winner.plans), winner.layout.ranks, winner.layout.threads_per_core or 1
        assert found == (best.replicas, best.ranks, best.threads_per_core)
        assert (winner.layout.reserve == 0.5) == (best.computing == 0.5)
        assert host.starts <= 12


def test_where_all_layouts_are_equal_the_plain_plan_stays(small):
    winners = [search_on(small, SimulatedHost(lambda _: 100, seed, noise=0.1))[0] for seed in range(100)]
    assert winners.count(small.plain) >= 96


def test_a_lucky_trial_is_not_confirmed(small):
    host = SimulatedHost(lambda each: 200 if len(each.plans) == 4 and len(host.rounds) < 7 else 100)
    winner, search = search_on(small, host)
    last = search.runner.trials[-1]
    assert (winner, last.kind, last.won, len(last.scores[small.plain.name])) == (small.plain, "confirmation", False, 10)


def test_a_weak_layout_gets_one_round_and_a_close_one_all(small):
    _, search = search_on(small, SimulatedHost(lambda each: 30 if len(each.plans) > 1 else 100, noise=0.001))
    rounds = {trial.challenger: len(trial.scores[trial.challenger]) for trial in search.runner.trials}
    assert (rounds["2 replicas"], rounds["1 replica, reserve 2"]) == (1, 5)


def test_the_fastest_layout_within_the_latency_bound_wins(small):
    def host():
        return SimulatedHost(best_at(8), latency=lambda each: len(each.plans) * 8 / (len(each.plans) * each.threads))

    assert len(search_on(small, host())[0].plans) == 8
    assert len(search_on(small, host(), Goal(first_token=5))[0].plans) == 4


def test_a_slower_layout_wins_if_only_it_meets_the_bound(small):
    host = SimulatedHost(best_at(1), latency=lambda each: 8 / len(each.plans))
    assert len(search_on(small, host, Goal(first_token=3))[0].plans) == 4


def test_at_a_fixed_rate_the_quickest_requests_win(small):
    host = SimulatedHost(lambda _: 100, latency=lambda each: 1 / best_at(4)(each))
    assert len(search_on(small, host, Goal(at_fixed_rate=True))[0].plans) == 4


def test_a_layout_that_crashes_is_a_result(small):
    winner, search = search_on(small, SimulatedHost(best_at(8), crashes=lambda each: len(each.plans) == 8))
    assert len(winner.plans) == 4
    assert {"8 replicas": "it was ended by signal 9"} in [trial.failures for trial in search.runner.trials]


@pytest.mark.parametrize("after", range(3, 40, 4))
def test_a_leader_that_crashes_later_is_not_chosen(small, after):
    host = SimulatedHost(best_at(4), crashes=lambda each: each.name == "4 replicas" and len(host.rounds) > after)
    winner, search = search_on(small, host)
    failed = {name for trial in search.runner.trials for name in trial.failures}
    assert winner.name not in failed and len(winner.plans) > 1


def test_the_search_goes_on_if_the_plain_plan_crashes_but_not_if_all_do(small):
    assert len(search_on(small, SimulatedHost(best_at(4), crashes=lambda each: each is small.plain))[0].plans) == 4
    broken = SimulatedHost(best_at(4), crashes=lambda _: True)
    assert (search_on(small, broken)[0], broken.starts) == (None, 3)


def test_the_time_budget_leaves_room_for_the_confirmation_and_a_second_run_goes_on(large):
    best = Optimum(32, threads_per_core=2)
    first = SimulatedHost(best.speed)
    winner, search = search_on(large, first, seconds=600)
    assert (search.stopped_by, search.runner.trials[-1].kind) == ("time-budget", "confirmation")
    assert first.clock <= 600
    second = SimulatedHost(best.speed)
    later, resumed = search_on(large, second, earlier=search.runner.trials)
    assert best.speed(later) > best.speed(winner)
    assert resumed.runner.trials[: len(search.tried)] == search.runner.trials[:-1]
    assert not {each for each, _ in second.rounds} & set(search.tried) - {winner, large.plain}


def names(space):
    return [candidate.name for candidate in space.every()]


def test_layouts_with_the_same_plans_are_one():
    found = names(space_on(LAPTOP.but(cpuset="0-1"), ["sleep", "{port}"], allocator="default"))
    assert found == ["1 replica", "2 replicas", "1 replica, reserve 1"]


def test_a_layout_is_reached_also_through_one_that_equals_another():
    found = names(space_on(LAPTOP.but(cpuset="0-1"), VLLM[:-2]))
    assert "1 replica, reserve 0, VLLM_ENABLE_V1_MULTIPROCESSING=1" in found


def test_layouts_that_cannot_work_are_dropped_with_the_reason():
    space = space_on(TWO_NODES, env={"VLLM_CPU_KVCACHE_SPACE": "20"}, reserve=1, span="node")
    assert max(each.workers for each in space.every()) == 4
    assert "20 GiB of KV cache" in space.planner.dropped["8 replicas of 1 rank"]
    space = space_on(LAPTOP, LLAMA, concurrency=2)
    assert max(len(each.plans) for each in space.every()) == 2 and "busy" in space.planner.dropped["4 replicas"]


def test_a_warning_that_the_plain_plan_has_too_drops_no_layout():
    command = [*VLLM[:-2], "-tp", "2", "--distributed-executor-backend", "ray"]
    space = space_on(LAPTOP, command, reserve=0)
    assert "binding-bypassed" in [note.code for note in space.plain.plans[0].notes]
    assert "2 replicas" in names(space)


def test_a_layout_whose_ranks_the_engine_would_not_keep_apart_is_dropped():
    env = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    space = space_on(LAPTOP, [*VLLM[:-2], "-dp", "{ranks}"], env, replicas=1, reserve=0)
    assert {each.layout.ranks for each in space.every()} == {1}
    assert "its own part of the bind list" in space.planner.dropped["1 replica of 2 ranks"]


def test_ranks_must_divide_the_heads_only_where_they_split_tensors(tmp_path):
    (tmp_path / "config.json").write_text('{"num_attention_heads": 6}')
    (tmp_path / "model.safetensors").write_text("weights")
    for flag, counts in (("-tp", {1, 2}), ("-dp", {1, 2, 4, 8})):
        space = space_on(LAPTOP, ["vllm", "serve", str(tmp_path), flag, "{ranks}"], replicas=1, reserve=0)
        assert {each.layout.ranks for each in space.every()} == counts


def test_an_engines_switch_is_tried_and_its_setting_reaches_the_plan():
    winner, _ = search_on(space_on(LAPTOP, LLAMA), SimulatedHost(lambda each: 100 + 50 * (FLASH in each.plans[0].env)))
    assert (settings_of(winner)["switches"], winner.plans[0].env[FLASH]) == (f"{FLASH}=off", "off")
    assert FLASH not in space_on(LAPTOP, LLAMA, env={FLASH: "on"}).lines


def test_the_environment_beats_a_switch_and_an_unknown_one_is_ignored():
    plan = space_on(LAPTOP, LLAMA, env={FLASH: "on"}, switches=f"{FLASH}=off,LD_PRELOAD=x").plain.plans[0]
    assert (plan.env[FLASH], "LD_PRELOAD" in plan.env) == ("on", False)
    assert "unknown-switch" in [note.code for note in plan.notes]


def test_layouts_that_size_their_own_caches_fit_alone_but_not_in_pairs():
    space = space_on(TWO_NODES, VLLM[:-2], env={}, reserve=1, span="node")
    four = next(each for each in space.every() if each.workers == 4)
    host = LocalServers(None, space.planner.memory)
    assert four.plans[0].cache_gib and not host.fit_together(space.plain, four)
    plain, second, *_ = space_on(TWO_NODES, VLLM[:-2], reserve=1, span="node").every()
    assert host.fit_together(plain, second)
    host.worker_bytes = 30 << 30
    assert not host.fit_together(plain, second)


def test_what_the_user_set_is_not_varied():
    space = space_on(SMT_VM, VLLM[:-2], replicas=2, reserve=2, threads_per_core=1)
    assert {(len(each.plans), each.threads) for each in space.every()} == {(2, 2)}


def test_a_quota_limits_the_replicas_and_accelerators_are_not_shared():
    assert max(len(each.plans) for each in space_on(LAPTOP.but(quota=2), LLAMA).every()) == 2
    assert {len(each.plans) for each in space_on(GPU_HOST, VLLM[:-2], device="cuda").every()} == {1}


POOL = ["uvicorn", "app:app", "--port", "{port}", "--workers", "{ranks}"]


def test_a_pool_varies_its_workers_in_place_of_replicas():
    space = space_on(TWO_NODES, POOL, concurrency=16, reserve=0, allocator="default")
    found = {(len(each.plans), each.workers, each.threads, each.command[-1]) for each in space.every()}
    assert found == {(1, count, 32 // count, str(count)) for count in (1, 2, 4, 8, 16)}
    assert "at most 16 workers busy" in space.planner.dropped["1 replica of 32 ranks"]


def test_the_best_workers_and_allocator_reach_the_settings():
    def speed(each):
        gain = 1.3 if "MALLOC_MMAP_MAX_" in each.plans[0].env else 1
        return gain * each.workers * each.threads / 2 ** abs(math.log2(each.workers / 16))

    winner, _ = search_on(space_on(TWO_NODES, POOL), SimulatedHost(speed))
    assert settings_of(winner) == {"replicas": 1, "ranks": 16, "allocator": "keep", "device": "cpu"}


def test_the_users_own_malloc_is_not_varied():
    space = space_on(LAPTOP, POOL, env={"MALLOC_ARENA_MAX": "2"})
    assert not any(each.layout.allocator for each in space.every())
    assert "your own MALLOC_ARENA_MAX" in space.planner.dropped["1 replica of 1 rank, allocator keep"]
