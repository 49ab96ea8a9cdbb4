"""A bench's replicas have no key unless the command gives them one, so other hosts should not reach them."""

import shlex

import pytest

from support.replicas import SERVER

pytestmark = pytest.mark.usefixtures("nginx")


@pytest.mark.parametrize(("own", "is_open"), [([], False), (["--host", "0.0.0.0"], True)])
def test_an_engine_is_kept_on_loopback_and_one_that_is_told_otherwise_is_named(bench, tmp_path, own, is_open):
    vllm = tmp_path / "vllm"
    vllm.write_text(f'#!/bin/sh\nexec {shlex.join(SERVER[:4])} --host 0.0.0.0 "$@"\n')
    vllm.chmod(0o755)
    done = bench.run("--replicas", 1, "--rounds", 1, "--", vllm, "serve", "m", "--port", "{port}", *own)
    assert done.stderr.count("other hosts can reach") == (2 if is_open else 0)


def test_an_engine_that_takes_its_host_from_a_variable_is_kept_on_loopback(bench, tmp_path):
    router = tmp_path / "text-embeddings-router"
    router.write_text(f'#!/bin/sh\nexec {shlex.join(SERVER[:4])} --host "${{HOSTNAME:-0.0.0.0}}" "$@"\n')
    router.chmod(0o755)
    done = bench.run("--replicas", 1, "--rounds", 1, "--", router, "--port", "{port}", env={"HOSTNAME": ""})
    assert "other hosts can reach" not in done.stderr
