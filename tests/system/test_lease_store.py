"""The store of leases, with real processes and users, in folders of the test's own."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from numalaunch.model.cpuset import CpuSet
from numalaunch.system import leases
from numalaunch.system.lease_folders import LeaseFolders, locked
from numalaunch.system.lease_holders import mark_of, mark_this_process, running
from numalaunch.system.leases import LeaseStore
from numalaunch.system.tasks import WATCHER_NAME

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users needs root")
ALICE, BOB = 61001, 61002


@pytest.fixture
def store():
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        shared = (f"{top}/shm", f"{top}/tmp")
        for folder in shared:
            os.mkdir(folder)
            os.chmod(folder, 0o1777)
        yield LeaseStore(LeaseFolders(f"{top}/run", shared), wait_seconds=10)


@pytest.fixture
def start():
    started = []

    def start(*command, **how):
        started.append(subprocess.Popen(command or ["sleep", "100"], **how))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def lowest_free(taken):
    return CpuSet([min(set(range(len(taken) + 1)) - taken)])


def begin_as(user, action):
    """Start an action in a child process of this user, and return a function that waits for its result."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setuid(user)
            os.write(writing, pickle.dumps(action()))
        except Exception as error:
            os.write(writing, pickle.dumps(error))
        finally:
            os._exit(0)
    os.close(writing)

    def result():
        with open(reading, "rb") as pipe:
            value = pickle.load(pipe)
        os.waitpid(child, 0)
        if isinstance(value, Exception):
            raise value
        return value

    return result


def as_user(user, action):
    return begin_as(user, action)()


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def slowly(taken):
    time.sleep(0.02)
    return lowest_free(taken)


@pytest.mark.parametrize("user", [0, ALICE])
@pytest.mark.parametrize("names_are_taken", [False, True])
def test_launches_at_once_get_disjoint_cpus(store, start, user, names_are_taken):
    for parent in store.folders.shared if names_are_taken else ():
        as_user(BOB, lambda parent=parent: os.mkdir(f"{parent}/numalaunch-leases-{user}"))
    pids = [start().pid for _ in range(8)]
    results = [begin_as(user, lambda pid=pid: str(store.take(slowly, pid).cpus)) for pid in pids]
    assert sorted(result() for result in results) == list("01234567")


def test_a_lease_ends_with_its_process_before_that_is_reaped(store, start):
    server = start()
    lease = store.take(lowest_free, server.pid)
    assert store.leases() == [lease]
    server.kill()
    os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
    assert store.leases() == []
    second = store.take(lowest_free, start().pid)
    assert second.cpus == {0}
    assert sorted(os.listdir(store.folders.of_root)) == [f"{second.name}.json", "lock"]


def test_a_lease_outlives_the_main_thread(store, start):
    code = "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[100]).start(); "
    server = start(sys.executable, "-c", f"{code}input(); ctypes.CDLL(None).pthread_exit(0)", stdin=subprocess.PIPE)
    lease = store.take(lowest_free, server.pid)
    with server.stdin:
        server.stdin.write(b"\n")
    wait_for(lambda: ") Z " in Path(f"/proc/{server.pid}/stat").read_text())
    assert store.leases() == [lease]


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored | {"boot": "an earlier one"},
        lambda stored: stored | {"holder": stored["holder"] | {"started": 1}},
        lambda stored: stored | {"holder": {"pid": 1 << 40, "started": 1}},
        lambda stored: stored | {"holder": {"pid": 0, "started": 1}},
        lambda stored: stored | {"taker": {"pid": 1, "started": 1}},
        lambda stored: stored | {"cpus": "0-99999999"},
        lambda stored: stored | {"kind": []},
        lambda stored: stored | {"container": "x" * (1 << 20)},
        lambda stored: [stored],
    ],
)
def test_a_lease_of_another_boot_or_process_or_a_damaged_one_does_not_count(store, start, change):
    path = Path(store.folders.of_root, f"{store.take(lowest_free, start().pid).name}.json")
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    assert store.take(lowest_free, start().pid).cpus == {0}


def test_a_lease_passes_from_the_creator_of_a_container_to_its_first_process(store, start):
    creator, first = start(), start()
    lease = store.take(lowest_free, creator.pid, "container", "abc")
    store.hand_over(lease.name, first.pid)
    creator.kill()
    creator.wait()
    assert store.lease_of(first.pid) == lease._replace(holder=running(first.pid))
    first.kill()
    first.wait()
    assert store.leases() == []


def test_a_lease_that_is_handed_over_while_it_is_read_still_counts(store, start, monkeypatch):
    creator, first = start(), start()
    lease = store.take(lowest_free, creator.pid, "container", "abc")
    is_alive = leases.is_alive

    def hand_over_first(process):
        if creator.poll() is None:
            store.hand_over(lease.name, first.pid)
            creator.kill()
            creator.wait()
        return is_alive(process)

    monkeypatch.setattr(leases, "is_alive", hand_over_first)
    assert store.take(lowest_free, start().pid).cpus == {1}


def test_root_s_leases_count_where_proc_hides_root_s_processes(store, start):
    store.take(lowest_free, start().pid)
    code = (
        f"from {leases.__name__} import *; os.setgroups([]); os.setgid({ALICE}); os.setuid({ALICE}); "
        f"print(LeaseStore({store.folders}).taken())"
    )
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t proc -o hidepid=2 proc /proc && exec "$@"', "sh"]
    assert subprocess.check_output([*hidden, sys.executable, "-c", code], text=True) == "0\n"


def test_a_user_s_files_cannot_pose_as_a_container_s_or_fill_root_s_memory(store, start):
    pids = [start().pid for _ in range(12)]
    as_user(ALICE, lambda: store.take(lowest_free, pids[0], "container", "abc").name)
    assert store.leases([ALICE]) == []
    huge = as_user(ALICE, lambda: store.take(lambda taken: CpuSet(range(1 << 16)), pids[0]))
    for pid in pids[1:]:
        as_user(ALICE, lambda pid=pid: store.rewrite(huge._replace(taker=running(pid))))
    assert 0 < len(store.leases([ALICE])) < 6


def test_a_watcher_does_not_keep_a_lease(store, start, tmp_path):
    (tmp_path / WATCHER_NAME).symlink_to("/bin/sleep")
    server = start()
    mark = mark_of(store.take(lowest_free, server.pid))
    watcher = start("prlimit", f"--locks={mark}", tmp_path / WATCHER_NAME, "100", start_new_session=True)
    wait_for(lambda: Path(f"/proc/{watcher.pid}/comm").read_text().strip() == WATCHER_NAME)
    server.kill()
    server.wait()
    assert store.leases() == []


def test_a_released_lease_is_free_at_once(store, start):
    store.release(store.take(lowest_free, start().pid))
    assert store.leases() == []


def left_behind(store, start, command):
    """Run a server that takes a lease, starts a command in the background and ends. Return both."""

    def take():
        mark_this_process(store.take(lowest_free, os.getpid()))

    script = f"{command} sleep 100 >/dev/null & echo $!; read line"
    server = start("sh", "-c", script, preexec_fn=take, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    pid = int(server.stdout.readline())
    wait_for(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    lease = store.lease_of(pid)
    server.communicate()
    return lease, pid


@pytest.mark.parametrize(("command", "is_kept"), [("env -i setsid", True), ("", False)])
def test_a_daemon_keeps_the_lease_and_an_orphaned_worker_does_not(store, start, command, is_kept):
    lease, pid = left_behind(store, start, command)
    try:
        assert lease.cpus == {0}
        assert store.take(lowest_free, start().pid).cpus == ({1} if is_kept else {0})
        assert bool(store.lease_of(pid)) == is_kept
    finally:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: lease.name not in [each.name for each in store.leases()])


def test_another_user_s_process_with_the_mark_does_not_keep_a_lease(store, start):
    server = start()
    lease = store.take(lowest_free, server.pid)
    other = start("prlimit", f"--locks={mark_of(lease)}", "sleep", "100", user=BOB, start_new_session=True)
    wait_for(lambda: Path(f"/proc/{other.pid}/comm").read_text() == "sleep\n")
    server.kill()
    server.wait()
    assert store.leases() == []


def test_a_launch_sees_its_own_user_s_leases_and_root_s(store, start):
    def take(user):
        pid = start(user=user).pid
        return as_user(user, lambda: (os.umask(0o077), str(store.take(lowest_free, pid).cpus))[1])

    assert [take(user) for user in (0, ALICE, ALICE, BOB, 0)] == ["0", "1", "2", "1", "1"]
    assert [lease.owner for lease in store.leases([ALICE])] == [0, 0, ALICE, ALICE]


def test_root_s_lease_holds_for_a_server_that_changed_user(store, start):
    server = start(user=ALICE)
    store.take(lowest_free, server.pid)
    assert as_user(ALICE, lambda: str(store.lease_of(server.pid).cpus)) == "0"


@pytest.mark.parametrize("planted", ["folder", "link", "fifo", "file"])
def test_what_another_user_has_put_in_place_of_the_folder_is_passed_over(store, start, planted):
    holder = start().pid
    as_user(BOB, lambda: store.take(lambda taken: CpuSet(range(8)), holder).name)

    def plant():
        for parent in store.folders.shared:
            path, own = f"{parent}/numalaunch-leases-{ALICE}", f"{parent}/numalaunch-leases-{BOB}"
            os.chmod(own, 0o755)
            os.mkdir(f"{path}.0")
            ways = {"folder": os.rename, "link": os.symlink, "fifo": lambda _, path: os.mkfifo(path)}
            ways.get(planted, lambda _, path: Path(path).touch())(own, path)

    as_user(BOB, plant)
    pids = [start().pid, start().pid]
    assert as_user(ALICE, lambda: str(store.take(lowest_free, pids[0]).cpus)) == "0"
    for parent in store.folders.shared:
        os.rename(f"{parent}/numalaunch-leases-{ALICE}", f"{parent}/gone")
    assert as_user(ALICE, lambda: str(store.take(lowest_free, pids[1]).cpus)) == "1"


@pytest.mark.parametrize("owner", [0, ALICE])
def test_another_user_cannot_open_the_lock(store, start, owner):
    pid = start().pid
    as_user(owner, lambda: store.take(lowest_free, pid).name)
    for folder in store.folders.existing(owner):
        with pytest.raises(PermissionError):
            as_user(BOB, lambda folder=folder: os.open(f"{folder}/lock", os.O_RDONLY))


def test_a_folder_that_others_can_write_to_is_not_used(store, start):
    os.mkdir(store.folders.of_root)
    os.chmod(store.folders.of_root, 0o777)
    with pytest.raises(OSError, match="only user 0 can write"):
        store.take(lowest_free, start().pid)


def test_a_user_s_leases_survive_the_loss_of_one_folder(store, start):
    pids = [start().pid, start().pid]
    as_user(ALICE, lambda: store.take(lowest_free, pids[0]).name)
    os.rename(store.folders.existing(ALICE)[0], f"{store.folders.shared[0]}/gone")
    assert as_user(ALICE, lambda: str(store.take(lowest_free, pids[1]).cpus)) == "1"


def test_the_wait_for_the_lock_is_bounded_and_delays_no_reader_or_other_user(store, start):
    pid = start().pid
    with locked(store.folders.made(0), 1):
        with pytest.raises(TimeoutError, match="another launch has held"):
            store._replace(wait_seconds=0.05).take(lowest_free, pid)
        assert store.leases() == []
        assert as_user(ALICE, lambda: str(store.take(lowest_free, pid).cpus)) == "0"
