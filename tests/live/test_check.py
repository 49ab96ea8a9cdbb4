"""`check` on real processes. Other work may share the CPUs, so nothing here relies on one being idle."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from live.running import BRIEFLY, check, check_briefly, launched, refusal, running, stand_in
from support.lab import NUMALAUNCH, need_cpus, need_program
from support.launcher import run

as_root = pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="needs root")
both_commands = pytest.mark.parametrize("command", ["check", "repin"])


@pytest.fixture
def cpus():
    return need_cpus(2)[:2]


@pytest.fixture
def without_capabilities():
    return [need_program("setpriv", "apt-get install util-linux"), "--bounding-set=-all", "--inh-caps=-all"]


def in_own_container(script):
    """Run a shell script as PID 1 of new PID and mount namespaces. "$@" is numalaunch."""
    unshare = need_program("unshare", "apt-get install util-linux")
    command = [unshare, "--pid", "--kill-child", "--mount-proc", "sh", "-c", script, "sh", *NUMALAUNCH]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_stack_is_reported_with_its_threads_and_a_remedy(cpus):
    with running(stand_in("--spin", cpus[0], cpus[0], "--sleepers", 5)) as pid:
        report = check_briefly(pid)
        text = run("check", *BRIEFLY, pid, check=False).stdout
    assert (report.exit, report["schema"], report["status"], report.codes) == (1, 1, "warning", ["threads-stacked"])
    (finding,) = report["findings"]
    assert (finding["level"], finding["pids"], finding["evidence"]["cpus"]) == ("warning", [pid], str(cpus[0]))
    assert finding["evidence"]["tids"] == [thread["tid"] for thread in report.threads]
    assert f"numalaunch repin {pid}" in finding["remedy"]
    assert [thread["cpu"] for thread in report.threads] == [cpus[0]] * 2
    assert "2 of 8 threads at work" in text and "[threads-stacked]" in text and "\x1b" not in text


def test_threads_on_their_own_cpus_are_healthy_beside_greedy_neighbours(cpus):
    with running(stand_in("--spin", *cpus)) as pid, running(stand_in("--spin", *cpus * 2)):
        report = check("--strict", pid)
    assert (report.exit, report["status"], report.codes) == (0, "healthy", [])
    assert all(thread["wait"] > 0.3 for thread in report.threads)
    assert [note["code"] for note in report["notes"]] == ["waits-for-neighbour"]


def test_a_worker_with_sleepers_and_two_busy_helpers_is_healthy(cpus):
    worker = f"--title VLLM::Worker --mask {cpus[0]} --spin any --pollers 14 --sleepers 30"
    helpers = ["--child", "--title VLLM::EngineCore --spin any", "--spin", "any"]
    command = launched(f"--engine vllm --ranks 1 --cpus {cpus[0]},{cpus[1]}", stand_in("--child", worker, *helpers))
    with running(command) as pid:
        report = check(pid)
    assert (report["status"], report.codes) == ("healthy", [])
    assert [process["thread_count"] for process in report["servers"][0]["processes"]] == [2, 46, 2]


def test_pollers_behind_a_greedy_neighbour_are_not_a_stack(cpus):
    with running(stand_in("--mask", cpus[0], "--pollers", 14)) as pid, running(stand_in("--spin", *[cpus[0]] * 6)):
        report = check(pid)
    assert (report.codes, report.threads) == ([], [])


def test_an_idle_server_passes_but_is_not_proven(cpus):
    with running(stand_in("--mask", cpus[0], "--sleepers", 45)) as pid:
        plain, strict = check_briefly(pid), check_briefly("--strict", pid)
    assert (plain["status"], plain.codes, plain.exit, strict.exit) == ("idle", [], 0, 1)


def test_more_threads_than_the_plan_has_cpus(cpus):
    with running(launched(f"--cpus {cpus[0]}", stand_in("--spin", "any", "any", "any"))) as pid:
        report = check_briefly(pid)
    assert report.codes == ["too-many-threads"]
    assert report.evidence("too-many-threads")["capacity"] == 1


def test_a_thread_that_left_the_plan_is_found_after_the_title_changed(cpus):
    with running(launched(f"--cpus {cpus[0]}", stand_in("--title", "renamed", "--spin", cpus[1]))) as pid:
        report, chosen = check_briefly(pid), check("--only", "cpuset-changed,throttled", "--interval", "0.1", pid)
    assert report.codes == ["outside-plan"]
    assert report.evidence("outside-plan")["cpus"] == str(cpus[1])
    assert (chosen.exit, chosen.codes, chosen["interval"]) == (0, [], 0.1)


def test_replicas_overlap_only_on_the_same_cpu(cpus):
    with (
        running(stand_in("--mask", cpus[0], "--spin", "any")) as first,
        running(stand_in("--mask", cpus[0], "--spin", "any")) as second,
        running(stand_in("--mask", cpus[1], "--spin", "any")) as third,
    ):
        report = check_briefly("--only", "replicas-overlap", first, second, third, first)
    assert [finding["pids"] for finding in report["findings"]] == [sorted([first, second])]
    assert [server["status"] for server in report["servers"]] == ["warning", "warning", "healthy"]


def test_a_wrapper_stands_for_the_server_that_it_launched(cpus):
    with running(["sh", "-c", '"$@"; true', "sh", *launched(f"--cpus {cpus[1]}", stand_in())]) as wrapper:
        (server,) = check("--interval", "0.1", wrapper)["servers"]
        assert server["pid"] == psutil.Process(wrapper).children()[0].pid
    assert server["plan"]["affinity"] == str(cpus[1])


def test_asking_for_a_plan_that_is_not_there_is_noted_and_fails_strict(cpus):
    with running(stand_in("--spin", "any")) as pid:
        report = check("--strict", "--only", "cpuset-changed", "--interval", "0.2", pid)
    assert (report.exit, report.codes, [note["code"] for note in report["notes"]]) == (1, [], ["no-plan"])


def test_the_checker_leaves_itself_out_of_its_parents_tree(cpus):
    done = subprocess.run(["sh", "-c", '"$@" check $$; true', "sh", *NUMALAUNCH], capture_output=True, text=True)
    assert re.findall(r"^process \d+ \((.*)\)", done.stdout, re.M) == ["sh"]
    assert done.stdout.splitlines()[-1].startswith("idle")


def test_any_title_stays_text_in_every_format(cpus):
    with running(stand_in("--title", os.fsdecode(b'a) R "\\\n\x1b[1m\xff('), "--spin", cpus[0])) as pid:
        report = check("--interval", "0.3", pid)
        text, metrics = (
            run("check", "--interval", "0.3", *flag, pid, check=False).stdout for flag in ([], ["--prometheus"])
        )
    shown = 'a) R "\\??[1m\ufffd('
    assert [(thread["name"], thread["cpu"]) for thread in report.threads] == [(shown, cpus[0])]
    assert shown in text
    assert f'numalaunch_threads{{pid="{pid}",name="a) R \\"\\\\??[1m\ufffd("}} 2\n' in metrics


def test_metrics_give_each_finding_a_zero_or_a_one(cpus):
    with running(stand_in("--spin", cpus[0], cpus[0], "--mib", 20)) as pid:
        done = run("check", *BRIEFLY, "--prometheus", pid, check=False)
    samples = re.findall(r'^numalaunch_(\w+)\{pid="\d+",name="[^"]*",?(.*)\} ([\d.]+)$', done.stdout, re.M)
    assert len(samples) == sum(not line.startswith("#") for line in done.stdout.splitlines())
    findings = {labels: value for name, labels, value in samples if name == "finding"}
    assert (done.returncode, len(findings)) == (1, 8)
    assert [labels for labels, value in findings.items() if value == "1"] == ['code="threads-stacked"']
    assert sum(int(value) for _, labels, value in samples if 'kind="private"' in labels) > 20 << 20


def test_zombie_children_and_short_lived_threads_are_normal(cpus):
    with running(stand_in("--churn", "--child", "--sleepers 1")) as pid:
        psutil.Process(pid).children()[0].kill()
        report = check_briefly(pid)
    assert report.codes == []
    assert [process["pid"] for process in report["servers"][0]["processes"]] == [pid]


@both_commands
def test_a_missing_pid(command, cpus):
    unused = int(Path("/proc/sys/kernel/pid_max").read_text())
    assert f"there is no process {unused}" in refusal(command, unused)


@both_commands
def test_a_zombie_and_a_thread_id(command, cpus):
    with running(stand_in("--sleepers", 1)) as pid:
        tid = psutil.Process(pid).threads()[1].id
        assert f"{tid} is a thread of process {pid}" in refusal(command, tid)
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert "has exited" in refusal(command, pid)


@both_commands
def test_a_process_that_exits_midway(command, cpus):
    with running(stand_in()) as pid:
        looking = subprocess.Popen(
            [*NUMALAUNCH, command, "--interval", "1.5", str(pid)], stderr=subprocess.PIPE, text=True
        )
        while looking.poll() is None and "nanosleep" not in (place := Path(f"/proc/{looking.pid}/wchan").read_text()):
            if "poll_schedule" in place or "do_select" in place:  # how Python 3.10 sleeps
                break
            time.sleep(0.02)
    assert f"process {pid} exited while it was being sampled" in looking.communicate()[1]
    assert looking.returncode == 125


def test_one_tree_inside_another(cpus):
    with running(stand_in("--child", "--sleepers 1")) as pid:
        child = psutil.Process(pid).children()[0].pid
        assert f"process {child} is part of the tree of process {pid}" in refusal("check", pid, child)


@as_root
@both_commands
def test_another_users_process(command, without_capabilities):
    with running(["setpriv", "--reuid=65534", "sh", "-c", "echo ready; read line"]) as pid:
        assert "belongs to another user (UID 65534)" in refusal(command, pid, prefix=without_capabilities)


@as_root
def test_a_process_hidden_by_hidepid(without_capabilities):
    done = in_own_container(
        "mount -o remount,hidepid=2,gid=65533 /proc; setpriv --reuid=65534 sleep 60 &"
        f'until grep -q sleep /proc/$!/comm; do :; done; {" ".join(map(str, without_capabilities))} "$@" check $!'
    )
    assert done.returncode == 125
    assert "/proc hides it" in done.stderr


@as_root
def test_the_default_is_the_launched_server_or_else_the_containers_first_process():
    done = in_own_container(
        'mount -t tmpfs none /dev/shm; "$@" check --interval 0.1; "$@" --quiet --engine generic -- sleep 60 &'
        'until grep -q sleep /proc/$!/comm; do sleep 0.05; done; "$@" check --interval 0.1; exit'
    )
    assert re.findall(r"^server \d+ \((\w+)\)", done.stdout, re.M) == ["sh", "sleep"], done.stderr


@as_root
def test_the_plan_is_found_from_outside_the_container(cpus):
    inside = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", 'mount -t tmpfs none /dev/shm; exec "$@"']
    with running([*inside, "sh", *launched(f"--cpus {cpus[0]}", stand_in("--spin", cpus[1]))]) as pid:
        assert check_briefly(pid).codes == ["outside-plan"]


@as_root
def test_a_stack_is_found_where_no_cgroup_is_mounted(cpus):
    bare = ["unshare", "--mount", "sh", "-c", 'umount --recursive /sys/fs/cgroup && exec "$@"', "sh"]
    with running(stand_in("--mask", cpus[0], "--spin", "any", "any")) as pid:
        report = check_briefly(pid, prefix=bare)
    assert (report.codes, [note["code"] for note in report["notes"]]) == (["threads-stacked"], ["cgroup-unseen"])


def test_a_launched_child_that_has_exited_does_not_stand_for_its_parent(cpus):
    with running(["sh", "-c", '"$@" & echo ready; exec sleep 600', "sh", *launched("", ["true"])]) as pid:
        while psutil.Process(pid).children()[0].status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)
        assert check("--interval", "0.1", pid)["servers"][0]["pid"] == pid


@both_commands
def test_psutil_is_not_needed(command, cpus):
    code = "import sys; sys.modules['psutil'] = None; from numalaunch.__main__ import main; sys.exit(main())"
    with running(stand_in()) as pid:
        words = [sys.executable, "-c", code, command, "--interval=0.1", str(pid)]
        assert f"server {pid} " in subprocess.check_output(words, text=True)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["check", "abc"], "'abc' from the PID argument is not valid: write a process id"),
        (["check", "0"], "write a process id"),
        (["repin", "9" * 30], "write a process id"),
        (["check", "--interval", "nan"], "'nan' from --interval is not valid"),
        (["repin", "--interval", "0"], "from 0.1 to 3600"),
        (["check", "--only", "cpuset-chnaged"], "the nearest finding is cpuset-changed"),
        (["check", "--only", ","], "choose from"),
        (["check", "--json", "--prometheus"], "choose one"),
        (["check", "--all", "1"], "leave out the PIDs"),
        (["check", "--listen", "0"], "write check --all --listen"),
        (["repin", "--restart"], "add --watch"),
        (["repin", "--watch", "--dry-run"], "choose one"),
    ],
)
def test_bad_arguments(args, said):
    assert said in refusal(*args)
