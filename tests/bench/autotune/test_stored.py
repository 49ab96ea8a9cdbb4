"""A result of schema 1, as a release saved it, still resumes."""

import json

from numalaunch.bench.autotune.result import fingerprint_of, outcome, read_trials
from numalaunch.bench.autotune.summary import render_search
from numalaunch.bench.autotune.trials import Goal
from numalaunch.bench.load import Load
from numalaunch.bench.requests_file import read_requests
from support.lab import ROOT
from support.machines import LAPTOP
from support.simulated_host import SimulatedHost, search_on, space_on

PATH = ROOT / "tests/bench/autotune/result-v1.json"
STORED = json.loads(PATH.read_text())


def stored_space():
    command = tuple(STORED["winner"]["command"])
    return space_on(LAPTOP.but(cpuset="0-1"), command, env={}, concurrency=4, cpus="0,1", threads_per_core=1)


def stored_fields(value, stored):
    """The value without the fields that were added since."""
    if isinstance(stored, dict):
        return {name: stored_fields(value[name], each) for name, each in stored.items()}
    if isinstance(stored, list):
        return [stored_fields(*pair) for pair in zip(value, stored, strict=True)]
    return value


def test_the_same_search_has_the_stored_fingerprint():
    load = Load(requests=4, concurrency=4, output_tokens=(4, 4), rounds=2)
    assert fingerprint_of(stored_space(), None, load, Goal(), STORED["host"]) == STORED["fingerprint"]


def test_its_trials_give_the_stored_outcome_without_a_start():
    host = SimulatedHost(speed=None)
    winner, search = search_on(stored_space(), host, earlier=read_trials(PATH, STORED["fingerprint"]))
    resumed = json.loads(json.dumps(outcome(search, winner)))
    assert (host.starts, winner.name) == (0, "2 replicas")
    for name in ("duels", "layouts", "confirmation", "plain", "stopped_by", "starts"):
        assert stored_fields(resumed[name], STORED[name]) == STORED[name]
    assert "Use 2 replicas." in render_search(STORED)


def fingerprint_with(folder, *lines):
    (folder / "own").write_text("\n".join(lines), encoding="utf-8")
    load = Load(own=read_requests(str(folder / "own"), {}))
    return fingerprint_of(stored_space(), None, load, Goal(), STORED["host"])


def test_a_file_of_requests_has_the_fingerprint_that_release_0_2_gave_it(tmp_path):
    first = '{"url": "/a", "body": {"input": "é"}}'
    assert fingerprint_with(tmp_path, first) == "185a87d8dedb0fa1"
    assert fingerprint_with(tmp_path, first, '{"url": "/b?c=d", "method": "GET"}') == "1d2424382ceb0150"


def test_other_headers_make_another_search(tmp_path):
    lines = [json.dumps({"url": "/a", "body": {}, "headers": {"X-Tenant": name}}) for name in "ab"]
    assert fingerprint_with(tmp_path, lines[0]) != fingerprint_with(tmp_path, lines[1])
