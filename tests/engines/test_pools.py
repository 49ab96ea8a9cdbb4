"""How each pool's workers are counted, and what they are given. tests/real_engines has the real programs."""

import pytest

from support.machines import GPU_HOST, LAPTOP, TWO_NODES
from support.planning import plan, resolved


@pytest.mark.parametrize(
    ("command", "env", "workers"),
    [
        ("gunicorn app:app", {}, 1),
        ("gunicorn -w4 app:app", {"WEB_CONCURRENCY": "2"}, 4),
        ("python -m gunicorn --workers=3 --worker-class gthread app:app", {"GUNICORN_CMD_ARGS": "-w 2"}, 3),
        ("gunicorn app:app", {"GUNICORN_CMD_ARGS": "--bind=:1 --workers '2'", "WEB_CONCURRENCY": "4"}, 2),
        ("gunicorn app:app", {"WEB_CONCURRENCY": "4"}, 4),
        ("gunicorn -w many app:app", {}, 1),
        ("uvicorn app:app --workers 2", {"UVICORN_WORKERS": "3"}, 2),
        ("uvicorn app:app", {"UVICORN_WORKERS": "3", "WEB_CONCURRENCY": "4"}, 3),
        ("uvicorn app:app", {"WEB_CONCURRENCY": "4"}, 4),
        ("uvicorn app:app --workers 2 --reload", {}, 1),
        ("fastapi run --workers 2 main.py", {"WEB_CONCURRENCY": "4"}, 2),
        ("python -m fastapi --verbose run main.py", {"WEB_CONCURRENCY": "4", "UVICORN_WORKERS": "3"}, 4),
        ("fastapi run --workers 2 --reload main.py", {}, 1),
        ("fastapi dev main.py", {"WEB_CONCURRENCY": "4"}, 0),
        ("granian --interface asgi --workers 2 app:app", {"GRANIAN_WORKERS": "3"}, 2),
        ("granian app:app", {"GRANIAN_WORKERS": "3"}, 3),
        ("granian app:app", {"WEB_CONCURRENCY": "4"}, 1),
        ("python3.14t -m granian --workers 2 app:app", {}, 1),
    ],
)
def test_workers_are_counted_as_the_pool_counts_them(command, env, workers):
    assert len(plan(TWO_NODES, command, env)["ranks"]) == workers


def test_each_worker_has_a_share_on_one_node():
    got = plan(TWO_NODES, "gunicorn --workers 4 app:app")
    assert (got.each("cpus"), got.each("nodes"), got["enforced_by"]) == ("0-7|8-15|16-23|24-31", "0|0|1|1", "engine")
    assert (got["env"]["OMP_NUM_THREADS"], got["env"]["ORT_INTRA_OP_NUM_THREADS"], got.warnings) == ("8", "8", [])


def test_fastapi_run_is_a_pool():
    got = plan(TWO_NODES, "fastapi run --workers 2 main.py")
    assert (got.each("cpus"), got["enforced_by"]) == ("0-15|16-31", "engine")


def test_no_core_is_left_idle_and_a_preloaded_app_gets_the_smallest_count():
    got = plan(LAPTOP, "gunicorn -w 5 app:app")
    assert (got.each("threads"), got["env"]["OMP_NUM_THREADS"], got.warnings) == ("2|2|2|1|1", "1", [])


@pytest.mark.parametrize(
    ("shape", "workers", "count"), [(LAPTOP, 17, "1"), (LAPTOP.but(quota=4), 2, "2"), (GPU_HOST, 2, "16")]
)
def test_workers_that_cannot_have_cores_of_their_own_get_counts(shape, workers, count):
    got = plan(shape, f"gunicorn -w {workers} app:app")
    assert (got["pinned"], got["env"]["OMP_NUM_THREADS"], got.warnings) == (False, count, [])


def test_a_config_file_is_never_run(tmp_path):
    (tmp_path / "gunicorn.conf.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w'); workers = 4")
    got = plan(LAPTOP, f"env -C {tmp_path} gunicorn app:app", {"WEB_CONCURRENCY": "2"})
    assert (len(got["ranks"]), (tmp_path / "ran").exists()) == (1, False)
    assert "as they start" in got.note("workers-unknown")


@pytest.mark.parametrize(
    ("start", "warnings"),
    [("python -I -m", ["binding-bypassed"]), ("env PYTHONPATH=.", ["binding-bypassed"]), ("--hook never", [])],
)
def test_no_share_is_claimed_where_the_hook_cannot_work(start, warnings):
    got = plan(LAPTOP, f"{start} uvicorn --workers 2 app:app")
    assert (got["enforced_by"], got.warnings, got["env"]["OMP_NUM_THREADS"]) == ("mask", warnings, "4")


@pytest.mark.parametrize(("options", "warnings"), [("", []), ("--hook never", ["no-watcher"])])
def test_a_daemon_that_would_lose_its_record_is_a_warning(options, warnings):
    assert plan(LAPTOP, f"{options} gunicorn -w 2 -D app:app").warnings == warnings


@pytest.mark.parametrize(
    ("command", "variables", "warnings"),
    [
        ("uvicorn app:app --workers {ranks}", {}, []),
        ("sh -c 'gunicorn -w{ranks} app:app'", {}, []),
        ("uvicorn app:app", {"WEB_CONCURRENCY": "4"}, []),
        ("granian app:app", {"GRANIAN_WORKERS": "4"}, []),
        ("uvicorn app:app --workers 1", {}, ["other-worker-count"]),
    ],
)
def test_a_settings_file_starts_its_workers(tmp_path, command, variables, warnings):
    (tmp_path / "settings.yaml").write_text("ranks: 4")
    got = plan(LAPTOP, f"--settings {tmp_path}/settings.yaml -- {command}")
    counts = {name: value for name, value in got["env"].items() if name in ("WEB_CONCURRENCY", "GRANIAN_WORKERS")}
    assert (len(got["ranks"]), counts, got.warnings) == (4, variables, warnings)


def test_ranks_beside_a_settings_file_start_no_workers(tmp_path):
    (tmp_path / "settings.yaml").write_text("reserve: 0")
    got = plan(LAPTOP, f"--settings {tmp_path}/settings.yaml --ranks 4 -- uvicorn app:app")
    assert "WEB_CONCURRENCY" not in got["env"]


def test_without_a_settings_file_ranks_only_describe_the_command():
    assert "WEB_CONCURRENCY" not in plan(LAPTOP, "--ranks 4 -- uvicorn app:app")["env"]
    assert resolved(LAPTOP, "--ranks 4 -- echo {ranks}").plan.command == ("echo", "{ranks}")
