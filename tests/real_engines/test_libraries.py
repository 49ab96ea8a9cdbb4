"""Real OpenCV, polars, CTranslate2, OpenBLAS and Rayon, alone and in the workers of real pools, on two CPUs."""

import ast
import shutil
import subprocess

import psutil
import pytest

from numalaunch.engines.libraries import variables_of_loaded
from support import library_work
from support.lab import NUMALAUNCH, need_path
from support.placed import on_two_cpus, printed, two_cpus
from support.pools import Pool, pool
from support.replicas import wait_for
from support.servers import serve

LIBRARIES = ("openblas", "opencv", "polars", "rayon", "ctranslate2")
ONE_EACH = dict.fromkeys(LIBRARIES, 1)
LAUNCH = [*NUMALAUNCH, "--device=cpu"]
WEB_APP = """
import library_work

def post_worker_init(worker):
    library_work.report()

def wsgi(environ, start_response):
    raise NotImplementedError
"""
CELERY_APP = """
import celery, library_work

app = celery.Celery(broker="memory://")
app.conf.worker_proc_alive_timeout = 300

@celery.signals.worker_process_init.connect
def compute(**_):
    library_work.report()
"""


@pytest.fixture
def servers(pypi_servers, tmp_path):
    need_path(pypi_servers.prefix / "finished-libraries", "run scripts/install-servers")
    shutil.copy(library_work.__file__, tmp_path)
    (tmp_path / "tasks.py").write_text(CELERY_APP)
    return pypi_servers


def counts(servers, folder, *launcher):
    command = [*on_two_cpus(), *launcher, "python", "-c", "import library_work; print(library_work.counts())"]
    return ast.literal_eval(subprocess.check_output(command, env=servers.env, cwd=folder, text=True))


def test_by_itself_each_takes_both_cpus(servers, tmp_path):
    assert [name for name, count in counts(servers, tmp_path).items() if count < 2] == []


@pytest.mark.parametrize("budget", [1, 2])
def test_each_keeps_to_a_budget_that_no_mask_shows(servers, tmp_path, budget):
    assert counts(servers, tmp_path, *LAUNCH, f"--num-cpus={budget}", "--") == dict.fromkeys(LIBRARIES, budget)


def test_each_gets_its_part_in_a_pools_workers(servers, tmp_path):
    """Only the config file has the number of workers, and they are not pinned, so only the hook's counts can tell."""
    options = ["--cpus={},{}".format(*two_cpus()), "--num-cpus=2"]
    with pool(servers, tmp_path, "gunicorn", options=options, config="workers = 2\n", app=WEB_APP) as running:
        assert list(running.workers(2).values()) == [ONE_EACH] * 2


@pytest.mark.parametrize("start", ["celery -A tasks worker -- worker.concurrency=2", "sh start.sh"])
def test_each_gets_its_part_in_celerys_processes(servers, tmp_path, start):
    (tmp_path / "start.sh").write_text("python -m celery -A tasks worker --concurrency $((1 + 1))\n")
    command = ["env", "-C", tmp_path, *on_two_cpus(), *LAUNCH, "--num-cpus=2", "--", *start.split()]
    with serve(command, servers.env, wait=False) as server:
        assert list(Pool(server, tmp_path).workers(2).values()) == [ONE_EACH] * 2
        assert server.log().count("numalaunch: celery rank 1: thread variables at 1") == 1


def test_each_gets_its_part_in_the_nodes_of_celery_multi(servers, tmp_path):
    multi = "celery -A tasks multi start 2 -c 1 --pidfile=%n.pid --logfile=%n.log"
    command = ["env", "-C", tmp_path, *on_two_cpus(), *LAUNCH, "--num-cpus=2", "sh", "-c", f"{multi}; exec sleep 600"]
    try:
        with serve(command, servers.env, wait=False) as server:
            assert list(Pool(server, tmp_path).workers(2).values()) == [ONE_EACH] * 2
    finally:
        for path in tmp_path.glob("celery?.pid"):  # the nodes have left the server's session
            node = psutil.Process(int(path.read_text()))
            for process in [node, *node.children()]:
                process.kill()


def test_ranks_also_bounds_the_web_pools_that_supervisord_starts(servers, tmp_path):
    (tmp_path / "app.py").write_text(WEB_APP)
    (tmp_path / "supervisord.conf").write_text(
        f"[supervisord]\nnodaemon=true\nchildlogdir={tmp_path}\n"
        "[program:web]\ncommand=gunicorn -c app.py -w 1 -t 300 -b unix:%(process_num)d.sock app:wsgi\n"
        f'numprocs=2\nprocess_name=%(process_num)d\nenvironment=HOME="{tmp_path}",XDG_RUNTIME_DIR="{tmp_path}"\n'
    )
    launch = ["env", "-C", tmp_path, *on_two_cpus(), *LAUNCH, "--num-cpus=2", "--ranks=2"]
    with serve([*launch, "supervisord", "-c", "supervisord.conf"], servers.env, wait=False) as server:
        assert list(Pool(server, tmp_path).workers(2).values()) == [ONE_EACH] * 2


def test_ranks_divides_the_counts_among_supervisords_programs(servers, tmp_path):
    """One is celery, which is planned as it starts, and the other is no Python, which no hook reaches."""
    (tmp_path / "supervisord.conf").write_text(
        f"[supervisord]\nnodaemon=true\nchildlogdir={tmp_path}\n"
        "[program:tasks]\ncommand=celery -A tasks worker -c 1\n"
        "[program:other]\ncommand=sh -c 'printenv OMP_NUM_THREADS > count; exec sleep 600'\n"
    )
    launch = ["env", "-C", tmp_path, *on_two_cpus(), *LAUNCH, "--num-cpus=2"]
    refused = subprocess.run(
        [*launch, "--strict", "supervisord", "-v"], env=servers.env, capture_output=True, text=True
    )
    assert "pass --ranks 2" in refused.stderr
    with serve([*launch, "--ranks=2", "supervisord", "-c", "supervisord.conf"], servers.env, wait=False) as server:
        assert list(Pool(server, tmp_path).workers(1).values()) == [ONE_EACH]
        assert wait_for((tmp_path / "count").read_text, "the other program's count", seconds=30) == "1\n"


def test_checks_remedies_know_each_by_the_files_that_it_really_maps(servers):
    code = "import cv2, polars, tokenizers; print(open('/proc/self/maps').read())"
    maps = subprocess.check_output(["python", "-c", code], env=servers.env, text=True)
    expected = {"OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS"}
    assert set(variables_of_loaded(maps)) == expected


def in_servers(servers, folder, code):
    return printed(folder, code, python=servers.program("python"))


def test_place_before_the_imports_sizes_every_pool(servers, tmp_path):
    code = "plan = numalaunch.place(num_cpus=1)\nimport library_work\nprint((library_work.counts(), late(plan)))"
    assert in_servers(servers, tmp_path, code) == (ONE_EACH, [])


def test_place_resizes_loaded_pools_and_names_the_one_that_it_cannot(servers, tmp_path):
    code = """
    import cv2, ctranslate2, numpy, polars, threadpoolctl
    sizes = lambda: {cv2.getNumThreads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}
    notes = late(numalaunch.place(num_cpus=1, mem_policy="none"))
    seen = [sizes()]
    numalaunch.place()
    seen.append(sizes())
    cv2.setNumThreads(1)
    numalaunch.place()
    print((seen, cv2.getNumThreads(), notes))
    """
    seen, own_choice, (polars, ctranslate2) = in_servers(servers, tmp_path, code)
    assert (seen, own_choice) == ([{1}, {2}], 1)
    assert polars.startswith("warning: polars is already loaded and will not read POLARS_MAX_THREADS=1")
    assert ctranslate2.startswith("info: CTranslate2 is already loaded")


def test_place_claims_no_pinning_that_openmp_has_missed(servers, tmp_path):
    code = "import ctranslate2\nplan = numalaunch.place(engine='openmp')\nprint((plan.enforced_by, late(plan)))"
    enforced_by, notes = in_servers(servers, tmp_path, code)
    assert (enforced_by, sum(note.startswith("warning: OpenMP is already loaded") for note in notes)) == ("mask", 1)


@pytest.mark.parametrize(
    "choice", ['os.environ["OMP_NUM_THREADS"] = "1"', 'os.environ.setdefault("OMP_NUM_THREADS", "1")']
)
def test_a_count_that_the_program_chooses_after_place_holds_for_openmps_followers(servers, tmp_path, choice):
    code = f"""
    numalaunch.place()
    {choice}
    assert os.environ.setdefault("POLARS_MAX_THREADS", "64") == "2"
    import numpy, threadpoolctl
    print([pool["num_threads"] for pool in threadpoolctl.threadpool_info()])
    """
    assert in_servers(servers, tmp_path, code) == [1]


def test_after_place_the_processes_that_ray_starts_get_only_the_programs_own_counts(servers, tmp_path):
    code = """
    numalaunch.place()
    os.environ["POLARS_MAX_THREADS"] = "1"
    from ray._private.services import start_ray_process
    with open("seen", "w") as seen:
        start_ray_process(["env"], "raylet", fate_share=False, stdout_file=seen).process.wait()
    counts = [line for line in open("seen").read().split() if line.startswith(("OMP_", "MKL_", "POLARS_"))]
    print((os.environ.copy()["OMP_NUM_THREADS"], counts))
    """
    assert in_servers(servers, tmp_path, code) == ("2", ["POLARS_MAX_THREADS=1"])


def test_after_place_joblib_still_divides_the_count_among_its_workers(servers, tmp_path):
    code = """
    numalaunch.place()
    import joblib
    theirs = joblib.Parallel(n_jobs=2)(joblib.delayed(os.getenv)("OMP_NUM_THREADS") for _ in range(2))
    print((os.getenv("OMP_NUM_THREADS"), theirs))
    """
    assert in_servers(servers, tmp_path, code) == ("2", ["1", "1"])
