"""celery and supervisord, which start many processes that inherit one count."""

import os

import pytest

from support.machines import LAPTOP, TWO_NODES
from support.planning import plan

LIMITED = TWO_NODES.but(quota=8)
WORKER = "command=python3 worker.py\n"
TWO_PROGRAMS = f"[program:a]\n{WORKER}[program:b]\n{WORKER}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("line", "env", "count", "warns"),
    [
        ("celery -A tasks worker", {}, "1", True),
        ("celery -A tasks worker -c 0", {}, "1", True),
        ("celery -A tasks worker -c 2", {}, "4", False),
        ("celery -A tasks worker -Ec 2", {}, "4", False),
        ("celery -A tasks worker -BEc4", {}, "2", False),
        ("celery -A tasks worker -c 2 -Qc4", {}, "4", False),
        ("celery -A tasks worker -c 2 -P celery.concurrency.prefork:TaskPool", {}, "4", False),
        ("celery -Atasks worker -c4 -Pprefork", {}, "2", False),
        ("celery --app=tasks worker --concurrency=16", {}, "1", False),
        ("celery --app tasks worker --concurrency 17", {}, "1", True),
        ("celery -A tasks worker --concurrency auto", {}, "1", False),
        ("celery -A tasks worker -c 1 --autoscale=2,4", {}, "2", False),
        ("celery worker -A tasks --autoscale 40,1", {}, "1", True),
        ("celery -A tasks worker", {"CELERY_WORKER_CONCURRENCY": "2"}, "4", False),
        ("python3 -m celery -A tasks worker -c 2", {}, "4", False),
        ("sh -c 'exec celery -A tasks worker -c 2'", {}, "4", False),
        ("--ranks 1 celery -A tasks worker -c 2", {}, "8", False),
        ("--ranks 4 celery -A tasks worker -c 2", {}, "2", False),
        ("celery -A tasks worker --pool=solo", {}, "8", False),
        ("celery -A tasks worker -Pgevent -c 500", {}, "8", False),
        ("celery -A tasks worker -c 50", {"CELERY_WORKER_POOL": "threads"}, "8", False),
        ("celery -A tasks worker -c many", {}, "8", False),
        ("celery -A tasks worker -c 999999999", {}, "1", True),
        ("celery -A worker beat", {}, "8", False),
        ("celery -A tasks inspect ping -d worker", {}, "8", False),
    ],
)
def test_celerys_counts_are_divided_by_its_processes(line, env, count, warns):
    got = plan(LIMITED, line, env)
    assert (got["env"]["OMP_NUM_THREADS"], got["env"]["OPENCV_FOR_THREADS_NUM"]) == (count, count)
    assert got.warnings == (["too-many-processes"] if warns else [])
    assert ("CELERY_WORKER_CONCURRENCY" in got["env"], got["command_changed"]) == (False, False)


@pytest.mark.parametrize(
    ("flags", "count"), [("", None), ("-P solo", None), ("-c 1", None), ("-c 3", "10"), ("--autoscale 16", "2")]
)
def test_without_a_limit_only_a_sized_pool_is_divided(flags, count):
    got = plan(TWO_NODES, f"celery -A tasks worker {flags}")
    assert (got["env"].get("OMP_NUM_THREADS"), got["affinity"], got.warnings) == (count, "0-31", [])


@pytest.mark.parametrize("options", ["--replica 0/2", "--cores 16"])
def test_a_share_of_the_host_is_still_held_by_the_mask(options):
    got = plan(TWO_NODES, f"{options} celery -A tasks worker -c 2")
    assert (got["env"]["OMP_NUM_THREADS"], got["affinity"]) == ("8", "0-15")


def test_celery_counts_the_hosts_cpus_also_in_a_cpuset():
    got = plan(TWO_NODES.but(cpuset="0-3"), "celery -A tasks worker")
    assert "32 processes, one for each CPU of the host, on 4 CPUs" in got.note("too-many-processes")
    assert (got["env"]["OMP_NUM_THREADS"], got["affinity"]) == ("1", "0-3")


@pytest.mark.parametrize(
    ("app", "files", "count"),
    [
        ("tasks", {"tasks.py": "app.conf.worker_concurrency = 2\n"}, "4"),
        ("tasks:app", {"tasks.py": "app.conf.update(task_acks_late=True, worker_concurrency=1)\n"}, "8"),
        ("tasks", {"celeryconfig.py": "worker_pool = 'solo'\n"}, "8"),
        ("shop", {"shop/settings.py": "CELERY_WORKER_CONCURRENCY = 4  # per host\n"}, "2"),
        ("shop.jobs", {"shop/jobs.py": 'SETTINGS = {"worker_concurrency": 2}\n'}, "4"),
        ("a", {"a.py": 'app.config_from_object("conf.jobs")', "conf/jobs.py": "worker_concurrency = 1"}, "8"),
        ("a", {"a.py": 'app.config_from_object("conf.Jobs")', "conf.py": "class Jobs: worker_pool = 'solo'"}, "8"),
        ("a", {"a.py": 'setdefault("DJANGO_SETTINGS_MODULE", "prod")', "prod.py": "CELERYD_CONCURRENCY = 2"}, "4"),
        ("tasks --workdir src", {"src/tasks.py": "app.conf.worker_concurrency = 2\n"}, "4"),
        ("tasks", {"tasks.py": "app.conf.worker_concurrency = int(os.environ['N'])\n"}, "8"),
        ("tasks", {"tasks.py": "worker_concurrency = 2 if big else 1\n"}, "8"),
        ("tasks", {"tasks.py": "# app.conf.worker_concurrency = 2\n"}, "1"),
    ],
)
def test_a_size_in_the_apps_settings_is_not_taken_for_the_hosts(folder, app, files, count):
    write(folder, files)
    assert plan(LIMITED, f"celery -A {app} worker")["env"]["OMP_NUM_THREADS"] == count


@pytest.mark.parametrize(
    ("line", "files", "ranks"),
    [
        ("supervisord -c s.conf", {"s.conf": TWO_PROGRAMS}, 2),
        ("supervisord -nc s.conf", {"s.conf": TWO_PROGRAMS}, 2),
        ("supervisord --configuration=s.conf", {"s.conf": TWO_PROGRAMS.replace("\n", "\r\n")}, 2),
        ("python3 -m supervisor.supervisord -cs.conf", {"s.conf": TWO_PROGRAMS}, 2),
        ("supervisord -n", {"etc/supervisord.conf": TWO_PROGRAMS}, 2),
        ("sh start.sh", {"start.sh": "./migrate\nexec /usr/bin/supervisord -c 's.conf'\n", "s.conf": TWO_PROGRAMS}, 2),
        ("supervisord", {"supervisord.conf": f"[program:a]\n{WORKER}numprocs = 3 ; one for each queue\n"}, 3),
        ("env N=5 supervisord", {"supervisord.conf": f"[program:a]\n{WORKER}numprocs=%(ENV_N)s\n"}, 5),
        ("supervisord -c d/s.conf", {"d/s.conf": "[include]\nfiles = x.ini e/*.conf\n", "d/e/1.conf": TWO_PROGRAMS}, 2),
        ("supervisord", {"supervisord.conf": f"[program:a]\n{WORKER}[program:b]\ncommand=celery worker -c 3\n"}, 4),
        ("supervisord", {"supervisord.conf": f"[program:a]\n{WORKER}[program:b]\ncommand=gunicorn -w 3 a:app\n"}, 2),
    ],
)
def test_supervisord_with_several_programs_gets_a_warning_that_names_ranks(folder, line, files, ranks):
    write(folder, files)
    got = plan(LIMITED, line)
    assert got.warnings == ["count-not-divided"]
    assert f"--ranks {ranks}," in got.note("count-not-divided")


@pytest.mark.parametrize(
    "second",
    [
        "command=/usr/sbin/nginx -g 'daemon off;'\n",
        "command=celery -A tasks beat\n",
        f"{WORKER}autostart=false\n",
        f"{WORKER}numprocs=0\n",
        f"{WORKER}environment=OMP_NUM_THREADS=1\n",
        "command=numalaunch --num-cpus 2 python3 worker.py\n",
        "command=python3 'unclosed\n",
        "no setting at all\n",
    ],
)
def test_a_second_program_that_does_not_take_the_count_is_no_reason_to_warn(folder, second):
    write(folder, {"supervisord.conf": f"[program:a]\n{WORKER}[program:b]\n{second}"})
    assert plan(LIMITED, "supervisord").warnings == []


@pytest.mark.parametrize(
    ("shape", "options", "env", "count"),
    [(LIMITED, "--ranks 2", {}, "4"), (LIMITED, "", {"OMP_NUM_THREADS": "4"}, "4"), (LAPTOP, "", {}, None)],
)
def test_the_remedy_a_count_that_fits_or_no_limit_ends_the_warning(folder, shape, options, env, count):
    write(folder, {"supervisord.conf": TWO_PROGRAMS})
    got = plan(shape, f"{options} supervisord", env)
    assert (got.warnings, got["env"].get("OMP_NUM_THREADS")) == ([], count)


@pytest.mark.timeout(60)
def test_a_configuration_in_a_pipe_is_left_for_supervisord_to_read(folder):
    os.mkfifo(folder / "s.conf")
    assert plan(LIMITED, "supervisord -c s.conf").warnings == []
