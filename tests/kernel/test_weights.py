"""Where a real llama-server's weights end up when the page cache holds them on another node, read from numa_maps."""

import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from support.lab import NUMALAUNCH, LlamaCpp, clean_env
from support.launcher import install_stand_in, observe
from support.servers import serve

PAGE = 4096


@pytest.fixture(scope="module")
def llama():
    """With its model in memory on node 0."""
    found = LlamaCpp.find()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        subprocess.run(["numactl", "--membind=0", "cp", found.model, folder], check=True)
        yield LlamaCpp(found.server, Path(folder, found.model.name))


def started(llama, group, *launcher):
    """Without root's capabilities, and with as little work as an emulated CPU can be spared."""
    frugal = ["-t", "1", "--threads-http", "1", "-c", "64", "-np", "1", "--no-warmup", "--no-jinja", "--fit", "off"]
    command = [*launcher, llama.server, "-m", llama.model, *frugal, "--port", "{port}"]
    return serve(group.wrap(["setpriv", "--bounding-set=-all", "--inh-caps=-all", *command]), clean_env())


def weights_by_node(server, model):
    """Mapped and private bytes, in units of the model's size. Libraries are left out, and the rest is small."""
    mapped, private = Counter(), Counter()
    for line in Path(f"/proc/{server.pid}/numa_maps").read_text().splitlines():
        if "file=" not in line or model.name in line:
            for node, pages in (word[1:].split("=") for word in line.split() if word.startswith("N")):
                (mapped if "file=" in line else private)[int(node)] += int(pages) * PAGE / model.stat().st_size
    return ([node for node, size in sizes.items() if size > 0.5] for sizes in (mapped, private))


def test_far_weights_are_copied_near_and_the_server_that_maps_them_is_not_disturbed(llama, cgroup):
    with started(llama, cgroup(cpus="8"), "numactl", "--membind=1") as with_a_policy_alone:
        assert list(weights_by_node(with_a_policy_alone, llama.model)) == [[0], []]
        with started(llama, cgroup(cpus="10"), *NUMALAUNCH, "--") as launched:
            assert list(weights_by_node(launched, llama.model)) == [[], [1]]
            assert "[own-weights]" in launched.log()
        assert list(weights_by_node(with_a_policy_alone, llama.model)) == [[0], []]


def test_near_weights_stay_mapped(llama, cgroup, tmp_path):
    env = install_stand_in(tmp_path, "llama-server")
    seen = observe(command=["llama-server", "-m", llama.model], env=env, prefix=cgroup(cpus="0-7").wrap([]))
    assert (seen.policy, "LLAMA_ARG_NO_MMAP" in seen.env) == ("prefer:0", False)


def test_where_a_copy_would_not_fit_they_stay_mapped_with_a_warning(llama, cgroup):
    group = cgroup(cpus="8-15", memory=llama.model.stat().st_size + (16 << 20))
    command = [*NUMALAUNCH, "--strict", "--", llama.server, "-m", llama.model]
    done = subprocess.run(group.wrap(command), env=clean_env(), capture_output=True, text=True, timeout=300)
    assert (done.returncode, "holds the weights on node 0" in done.stderr) == (125, True)
