"""`docker compose up` on generated files, with real nginx and the test server."""

import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.launcher import cpu_ids, run
from support.replicas import AWKWARD_WORDS, fetch, request, wait_for
from support.stacks import BOTH, SERVER

pytestmark = pytest.mark.full  # whole stacks are slow


@pytest.fixture(scope="module")
def stack(generate, up):
    with up(*generate("--env", "ODD=$HOME 'a' \"b\"\nc", command=[*SERVER, *AWKWARD_WORDS])) as stack:
        yield stack


def test_both_replicas_stream_and_the_first_chunk_arrives_before_the_last_is_sent(docker_engine, stack):
    with ExitStack() as streams:
        held = [streams.enter_context(request(stack.port, hold="go", max_tokens=3)) for _ in BOTH]
        first_chunks = {each.getheader("X-Replica"): each.readline() for each in held}
        texts = {name: json.loads(line[5:])["choices"][0]["text"] for name, line in first_chunks.items()}
        assert texts == {"replica-0": " 0", "replica-1": " 1"}
        for name in BOTH:
            stack.release(name, "go")
        assert all(each.read().endswith(b"data: [DONE]\n\n") for each in held)


def test_each_replica_is_launched_on_cpus_of_its_own(docker_engine, stack):
    first, second = stack.replicas().values()
    assert set(first["cpus"]).isdisjoint(second["cpus"])
    for name, replica in stack.replicas().items():
        container = docker_engine.containers.get(stack.compose("ps", "--quiet", name))
        assert replica["cpus"] == cpu_ids(container.attrs["HostConfig"]["CpusetCpus"])
        assert "OMP_NUM_THREADS" in replica["env"]


def test_arguments_and_variables_reach_the_server_unchanged(docker_engine, stack):
    for replica in stack.replicas().values():
        assert replica["argv"][6:] == AWKWARD_WORDS
        assert replica["env"]["ODD"] == "$HOME 'a' \"b\"\nc"


def test_killing_one_replica_leaves_the_other_serving_and_it_rejoins(docker_engine, stack):
    stack.compose("kill", "replica-0")
    for _ in range(6):
        status, name, body = fetch(stack.port, max_tokens=3)
        assert (status, name, body.endswith("data: [DONE]\n\n")) == (200, "replica-1", True)
    stack.compose("start", "replica-0")
    stack.wait_for_both()


def test_replicas_that_come_back_at_other_addresses_are_found_and_named(docker_engine, stack, server_image):
    stack.compose("kill", *BOTH)
    proxy = docker_engine.containers.get(stack.compose("ps", "--quiet", "nginx"))
    (network,) = proxy.attrs["NetworkSettings"]["Networks"]
    squatter = docker_engine.containers.run(server_image, entrypoint=["sleep", "600"], network=network, detach=True)
    try:
        stack.compose("start", *BOTH)
        right = {"replica-0": "0", "replica-1": "1"}
        wait_for(lambda: {name: each["name"] for name, each in stack.replicas().items()} == right, "a reload")
    finally:
        squatter.remove(force=True)


@pytest.mark.parametrize("placement", ["static", "default"])
def test_the_placements_without_the_launcher_run_too(docker_engine, generate, up, placement):
    with up(*generate("--placement", placement)) as stack:
        first, second = stack.replicas().values()
    planned = placement == "static"
    assert (set(first["cpus"]).isdisjoint(second["cpus"]), "OMP_NUM_THREADS" in first["env"]) == (planned, planned)


def test_the_standalone_launcher_places_and_checks_an_image_without_python3(
    docker_engine, generate, up, extend, server_image, standalone
):
    image = extend(server_image, "RUN mv /usr/bin/python3 /usr/bin/server && rm -f /usr/bin/curl /usr/bin/wget /bin/sh")
    with up(*generate("--image", image, "--standalone", standalone, command=["server", *SERVER[1:]])) as stack:
        stack.compose("up", "--wait", "--wait-timeout", "180")
        first, second = stack.replicas().values()
    assert set(first["cpus"]).isdisjoint(second["cpus"]) and "OMP_NUM_THREADS" in first["env"]


def test_containers_that_run_as_another_user_read_their_files(docker_engine, generate, up):
    before = os.umask(0o077)
    try:
        folder, port = generate()
    finally:
        os.umask(before)
    path = folder / "compose.yaml"
    path.write_text(path.read_text().replace("    image:", '    user: "65534"\n    image:'))
    with up(folder, port) as stack:
        assert {stack.compose("exec", "-T", name, "id", "-u") for name in ("replica-0", "nginx")} == {"65534"}


def bench(compose_program, folder, *options):
    load = ["--requests", 8, "--concurrency", 4, "--rounds", 1]
    env = {"PATH": f"{os.environ['PATH']}:{Path(compose_program[0]).parent}"}
    return run("bench", "--compose", folder, "--out", folder / "out", "--json", *load, *options, env=env, check=False)


def left_by_bench(docker_engine):
    named = {"name": "numalaunch-bench-"}
    return docker_engine.containers.list(all=True, filters=named) + docker_engine.networks.list(filters=named)


def test_bench_runs_a_folder_with_and_without_its_placement(docker_engine, compose_program, generate):
    done = bench(compose_program, generate(command=[*SERVER, "--spin", "--api-key", "a-$ecret"])[0])
    assert done.returncode == 0, done.stderr
    default, planned = json.loads(done.stdout)["arms"]
    for arm in (default, planned):
        assert (arm["tokens"], {each["name"] for each in arm["replicas"] if each["tokens"]}) == (8 * 64, BOTH)
        assert arm["findings"] is not None, arm["not_checked"]
    assert (default["plans"], set(planned["plans"])) == ({}, BOTH)
    assert "ecret" not in done.stdout + done.stderr
    assert left_by_bench(docker_engine) == []


def test_bench_shows_the_log_of_a_container_that_dies(docker_engine, compose_program, generate):
    done = bench(compose_program, generate(command=[*SERVER, "--only", "1", "--fault", "die"])[0])
    assert done.returncode == 125
    assert "replica-1 of the default arm exited with status 3" in done.stderr and "has the fault die" in done.stderr
    assert left_by_bench(docker_engine) == []
