"""`docker stop` at each stage of a start. The start is held at that stage, so no test races it."""

import pytest

# Python imports sitecustomize before it runs a line of the launcher, even under -I.
HOLD = b"""
import os, signal, sys, time

if sys.flags.isolated:
    print("held", flush=True)
    while not signal.sigpending() and not os.path.exists("/tmp/go"):
        time.sleep(0.02)
"""
NO_HANDLER = {"STAND_IN_NO_HANDLER": "1"}
with_and_without_init = pytest.mark.parametrize("init", [False, True], ids=["pid-1", "init"])


@pytest.fixture(scope="module")
def held_image(extend, image):
    return extend(image, "COPY hold.py /\nRUN cp /hold.py /etc/python3.*/sitecustomize.py", {"hold.py": HOLD})


@with_and_without_init
def test_a_running_server_hears_it_and_its_exit_code_comes_back(run_container, image, init):
    container = run_container(image, "m", init=init)
    assert container.report()["blocked"] == []
    assert container.stop() == 7


@with_and_without_init
def test_while_python_starts(run_container, held_image, init):
    container = run_container(held_image, "m", init=init)
    container.wait_until(container.stdout)
    assert (container.stop(), container.stdout()) == (143, "held\n")


def test_while_python_starts_the_signal_would_be_lost_without_env(run_container, held_image):
    entrypoint = ["python3", "-I", "/usr/local/bin/numalaunch", "--", "vllm", "serve"]
    container = run_container(held_image, "m", entrypoint=entrypoint)
    container.wait_until(container.stdout)
    container.raw.kill("TERM")
    container.exec("touch", "/tmp/go")
    assert container.report()["pid"] == 1


@with_and_without_init
def test_while_the_launcher_waits_for_a_file(run_container, extend, image, init):
    fifo_image = extend(image, "RUN mkfifo /settings\nENV NUMALAUNCH_SETTINGS=/settings")
    container = run_container(fifo_image, "m", init=init)
    # The writer's open returns only once the launcher has opened the other end.
    container.raw.exec_run(["sh", "-c", "exec 3>/settings; touch /tmp/reading; sleep 600"], detach=True)
    container.wait_until(lambda: container.exec("test", "-e", "/tmp/reading")[0] == 0)
    assert (container.stop(), container.stdout()) == (143, "")


def test_init_stops_a_server_that_has_no_handler_yet(run_container, image):
    container = run_container(image, "m", env=NO_HANDLER, init=True)
    container.report()
    assert container.stop() == 143


def test_without_init_such_a_server_is_killed_just_as_in_the_base_image(run_container, image, engine_image):
    for container in (run_container(name, "m", env=NO_HANDLER) for name in (image, engine_image)):
        container.report()
        assert container.stop(seconds=1) == 137
