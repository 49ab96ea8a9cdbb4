"""The Compose file of docs/sharing.md as it is printed, with a stand-in under the name of each image."""

import itertools
import os
import re
import subprocess
import uuid

import pytest
import yaml

from numalaunch.model.cpuset import NO_CPUS, union
from numalaunch.model.parsers import cores
from numalaunch.resolve.leasing import Demand
from numalaunch.system.leases import LeaseStore
from numalaunch.system.probe import probe
from numalaunch.system.reader import LiveReader
from support.lab import ROOT
from support.machines import TWO_SOCKETS_SMT

(COMPOSE,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "sharing.md").read_text(), re.DOTALL)
SERVICES = yaml.safe_load(COMPOSE)["services"]


@pytest.fixture
def compose(compose_program, docker_engine, runtime_folder, static_image, tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    images = [service["image"] for service in SERVICES.values()]
    for image in images:
        docker_engine.images.get(static_image).tag(*image.split(":"))
    program = [*compose_program, "-p", f"numalaunch-test-{uuid.uuid4().hex[:8]}", "-f", tmp_path / "compose.yaml"]

    def compose(*words):
        return subprocess.check_output([*program, *words], env=os.environ | {"POSTGRES_PASSWORD": "x"}, text=True)

    yield compose
    compose("down", "--timeout", "5")
    for image in images:
        docker_engine.images.remove(image)


def test_the_services_run_on_separate_cores(compose, docker_engine):
    """On a host of two cores, they run two at a time."""
    at_once = min(len(SERVICES), len(probe(LiveReader()).cores))
    for names in itertools.combinations(SERVICES, at_once):
        compose("up", "--detach", *names)
        containers = [docker_engine.containers.get(compose("ps", "--quiet", name).strip()) for name in names]
        masks = [os.sched_getaffinity(container.attrs["State"]["Pid"]) for container in containers]
        assert all(one.isdisjoint(other) for one, other in itertools.combinations(masks, 2))
        assert {lease.container for lease in LeaseStore().leases()} == {container.id for container in containers}
        compose("kill")
        for container in containers:
            container.wait()


@pytest.mark.parametrize("order", sorted(set(itertools.permutations([*SERVICES, "chat"]))))
def test_on_two_sockets_each_gets_one_node_in_any_order_even_when_scaled(order):
    reader = TWO_SOCKETS_SMT.reader()
    machine = probe(reader)
    taken = NO_CPUS
    for name in order:
        cpus = Demand(cores(SERVICES[name]["environment"]["NUMALAUNCH_CORES"]), machine).choose(taken, reader)
        assert any(cpus <= node.cpus for node in machine.nodes.values())
        taken = union([taken, cpus])
