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
        ("uv run celery -A tasks worker --pool=prefork -c4", {}, "2", False),
        ("celery -A tasks worker -- worker.concurrency=2", {}, "4", False),
        ("celery -A tasks worker worker_concurrency=8 '.concurrency=(int)2'", {}, "4", False),
        ("celery -A tasks worker -c 4 -- worker.concurrency=2 worker.pool=solo", {}, "2", False),
        ("celery -A tasks multi start 2 -c 2", {}, "2", False),
        ("celery multi start 2", {}, "1", True),
        ("celery multi start 999999999 -c 1", {}, "1", True),
        ("celery multi --verbose start 2 -c 2", {}, "2", False),
        ("celery -C multi start a b -c 2", {}, "2", False),
        ("celery multi stop 2 -c 2", {}, "8", False),
        ("airflow celery worker", {}, "1", False),
        ("airflow celery worker -c 2", {"AIRFLOW__CELERY__WORKER_CONCURRENCY": "4"}, "4", False),
        ("airflow celery worker", {"AIRFLOW__CELERY__WORKER_CONCURRENCY": "4"}, "2", False),
        ("airflow celery worker -c 2 -a 32,4", {}, "1", True),
        ("airflow celery worker", {"AIRFLOW__CELERY__POOL": "gevent"}, "8", False),
        ("airflow celery worker --help", {}, "8", False),
        ("celery -A tasks worker --help", {}, "8", False),
        ("airflow celery flower", {}, "8", False),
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


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("celery multi start a", None),
        ("celery multi start a b c", None),
        ("celery multi start a b -c 1", "16"),
        ("airflow celery worker", None),
    ],
)
def test_without_a_limit_sized_nodes_are_divided_but_a_default_size_is_not(line, count):
    got = plan(TWO_NODES, line)
    assert (got["env"].get("OMP_NUM_THREADS"), got.warnings) == (count, [])


@pytest.mark.parametrize(
    ("words", "processes"),
    [
        ("start 3 -c 3", 9),
        ("restart a b -A tasks -Q x,y --concurrency=2 --pidfile=%n.pid", 4),
        ("start 3 -c:1 10 -c 3", 16),
        ("start 5 -c 1 -c:1-3 2", 8),
        ("start a b-1 c -c 1 -c:a,b-1 4", 9),
        ("start a b -c 4 -P:2 solo", 5),
        ("start a b -c 4 --autoscale:b=6,2", 10),
        ("start -q a b -c2", 4),
        ("start a b -- worker.prefetch_multiplier=1 worker.concurrency=3", 6),
    ],
)
def test_the_processes_of_all_of_multis_nodes_count(words, processes):
    assert len(plan(LIMITED, f"celery --app=tasks multi {words}")["ranks"]) == processes


def test_the_remedy_for_several_nodes_is_each_ones_part():
    message = plan(LIMITED, "celery multi start 2").note("too-many-processes")
    assert "64 processes in 2 workers on 8 CPUs" in message
    assert message.endswith("--concurrency=4")


@pytest.mark.parametrize(
    ("path", "env"),
    [
        ("airflow/airflow.cfg", {"HOME": "."}),
        ("home/airflow.cfg", {"AIRFLOW_HOME": "home"}),
        ("my.cfg", {"AIRFLOW_HOME": "home", "AIRFLOW_CONFIG": "my.cfg"}),
    ],
)
@pytest.mark.parametrize(
    ("section", "count"),
    [
        ("worker_concurrency = 2\r\n# worker_autoscale = 16,12\r\npool = prefork\r\n", "4"),
        ("worker_concurrency = 2\nworker_autoscale = 4,1\n", "2"),
        ("  POOL: solo\n", "8"),
    ],
)
def test_airflows_pool_is_read_from_its_own_section_of_its_long_file(folder, path, env, section, count):
    comments = "# An explanation.\n" * 6000
    write(folder, {path: f"[edge]\nworker_concurrency = 8\n{comments}[celery]\n{section}[x]\nworker_autoscale = 9\n"})
    assert plan(LIMITED, "airflow celery worker", env)["env"]["OMP_NUM_THREADS"] == count


def test_the_apps_size_beats_a_setting_in_the_command(folder):
    write(folder, {"tasks.py": "app.conf.worker_concurrency = 2\n"})
    assert plan(LIMITED, "celery -A tasks worker -- worker.concurrency=4")["env"]["OMP_NUM_THREADS"] == "4"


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
    ],
)
def test_supervisord_with_several_programs_gets_a_warning_that_names_ranks(folder, line, files, ranks):
    write(folder, files)
    got = plan(LIMITED, line)
    assert got.warnings == ["count-not-divided"]
    assert f"--ranks {ranks}," in got.note("count-not-divided")


@pytest.mark.parametrize(
    ("script", "warns"),
    [
        ("exec supervisord \\\n  -n -c s.conf\n", True),
        ('CONF=s.conf\nexec supervisord -c "$CONF"\n', True),
        ("if true; then A=b gosu app python3 -m supervisor.supervisord -c s.conf; fi\n", True),
        ("./warm-up & supervisord -c s.conf | tee log\n", True),
        ("echo supervisord -c s.conf\n", False),
    ],
)
def test_supervisords_start_is_found_in_a_script(folder, script, warns):
    write(folder, {"start.sh": script, "s.conf": TWO_PROGRAMS})
    assert plan(LIMITED, "sh start.sh").warnings == (["count-not-divided"] if warns else [])


@pytest.mark.parametrize(
    "second",
    [
        "command=celery worker -c 3\n",
        "command=/app/venv/bin/celery -A shop\n    worker --concurrency=%(ENV_N)s\n",
        'command=bash -c "cd /app && exec celery -A shop worker -c 3"\n',
        'command=celery worker\nenvironment=A="x,y",CELERY_WORKER_CONCURRENCY="%(ENV_N)s"\n',
        "command=celery -A shop worker\ndirectory=%(ENV_APP)s\n",
        "command=gunicorn -w 3 a:app\n",
        "command=python3 -m uvicorn a:app --workers=3\n",
        "command=uvicorn a:app\nenvironment=WEB_CONCURRENCY=3\n",
    ],
)
def test_the_warning_counts_a_pools_processes(folder, second):
    config = f"[program:a]\n{WORKER}[program:b]\n{second}"
    write(folder, {"supervisord.conf": config, "src/shop.py": "app.conf.worker_concurrency = 3\n"})
    assert "--ranks 4," in plan(LIMITED, "supervisord", {"N": "3", "APP": "src"}).note("count-not-divided")


@pytest.mark.parametrize(
    "second",
    [
        "command=/usr/sbin/nginx -g 'daemon off;'\n",
        "command=celery -A tasks beat\n",
        "command=sh -c 'cd /app && celery -A tasks beat'\n",
        "command=sh -c 'exec nginx'\n",
        "command=airflow celery flower\n",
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
