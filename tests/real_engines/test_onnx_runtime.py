"""The real ONNX Runtime, which by itself pins a thread to each core of the host, whatever its mask."""

import contextlib
import os
import subprocess

import psutil

from support.lab import NUMALAUNCH, PypiServers, need_cpus

EMBED_AND_WAIT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
inputs = {each.name: numpy.ones((1, 64), "int64") for each in session.get_inputs()}
print(session.run(None, inputs)[0].shape, flush=True)
sys.stdin.read()
"""


def cpus_of_threads(*launcher):
    """Every CPU that any of its threads may run on, once it has computed an embedding."""
    servers = PypiServers.find()
    command = [*map(str, launcher), servers.program("python"), "-c", EMBED_AND_WAIT, servers.onnx_model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=servers.env, text=True, **pipes) as process:
        assert process.stdout.readline() == "(1, 64, 384)\n"
        cpus = set()
        for thread in psutil.Process(process.pid).threads():
            with contextlib.suppress(ProcessLookupError):
                cpus |= os.sched_getaffinity(thread.id)
        return cpus


def test_by_itself_it_leaves_its_mask():
    cpu = need_cpus(2)[0]
    assert cpus_of_threads("taskset", "-c", cpu) > {cpu}


def test_two_replicas_keep_off_each_others_cpus():
    allowed = set(need_cpus(2))
    first, second = (cpus_of_threads(*NUMALAUNCH, "--pin=always", f"--replica={index}/2", "--") for index in (0, 1))
    assert first.isdisjoint(second)
    assert first | second <= allowed
