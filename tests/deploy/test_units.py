"""What `numalaunch systemd-units` writes, for made-up machines. tests/systemd/test_replicas.py runs it."""

import os
import pwd
import re
import stat
import subprocess

import pytest

from numalaunch.model.phrases import quoted
from support.lab import need_program
from support.launcher import install_stand_in
from support.machines import GPU_HOST, TWO_NODES
from support.replicas import AWKWARD_WORDS

VLLM = ["vllm", "serve", "m"]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return TWO_NODES.write(tmp_path_factory.mktemp("host"))


@pytest.fixture
def generate(call, host, tmp_path, monkeypatch):
    monkeypatch.setattr("numalaunch.deploy.systemd.build_zipapp", bytes)

    def generate(*options, command=VLLM, **how):
        required = ["--replicas", 2, "--out", tmp_path / "out", "--machine", host]
        return call("systemd-units", *required, *options, "--", *command, **how)

    return generate


@pytest.fixture
def text(tmp_path):
    return lambda name: (tmp_path / "out" / name).read_text()


def test_each_replica_has_its_node_its_port_and_restarts(generate, text):
    generate("--reserve", 2)
    for index, cpus in enumerate(["0-15", "16-31"]):
        unit = text(f"numalaunch-replica-{index}.service")
        assert {f"AllowedCPUs={cpus}", "Restart=always"} <= set(unit.splitlines())
        assert f" --reserve=2 --cpus={cpus} -- vllm serve m --host 127.0.0.1 --port {8001 + index}\n" in unit
        assert f"server 127.0.0.1:{8001 + index} " in text("nginx.conf")
    assert "listen 127.0.0.1:8000;" in text("nginx.conf")


def test_systemd_accepts_the_units_and_reads_the_arguments_back(generate, tmp_path):
    program = need_program("systemd-analyze", "apt-get install systemd")
    out = tmp_path / "100% $odd"
    generate("--out", out, "--publish", 80, command=["./serve", "{port}", *AWKWARD_WORDS, "%n", ";"])
    done = subprocess.run([program, "verify", *out.glob("*.service"), *out.glob("*.target")], capture_output=True)
    complaints = [line for line in done.stderr.splitlines() if b"numalaunch" in line and b"inaccessible" not in line]
    assert (done.returncode, complaints) == (0, [])
    assert ' "$$HOME" ' in (unit := (out / "numalaunch-replica-0.service").read_text())
    assert ' "two\\x0alines" ' in unit and unit.count(' "%%n" ";"\n') == 1


@pytest.mark.parametrize(
    ("options", "command", "line"),
    [
        ([], ["llama-server"], 'LLAMA_ARG_PORT="8002"'),
        ([], ["ollama", "serve"], 'OLLAMA_HOST="127.0.0.1:8002"'),
        (["--env", "PORT={port}", "--server-port", 9000], ["./serve"], 'PORT="9001"'),
        (["--env", 'A=$b "c" \\'], VLLM, r'A="\$b \"c\" \\"'),
        (["--replicas", 4], VLLM, "VLLM_CPU_KVCACHE_SPACE="),
    ],
)
def test_variables_go_into_each_replicas_own_file(generate, text, options, command, line):
    generate(*options, command=command)
    assert line in text("numalaunch-replica-1.env")


def test_each_replica_sees_only_its_gpus(generate, text, tmp_path):
    machine = ["--machine", GPU_HOST.write(tmp_path / "gpus")]
    assert "grant-devices" in generate(*machine).stderr
    generate(*machine, "--force", "--device", "cuda", command=[*VLLM, "-tp", "2"])
    assert 'CUDA_VISIBLE_DEVICES="2,3"' in text("numalaunch-replica-1.env")


def test_only_files_without_the_users_values_are_public(generate, text, tmp_path):
    generate("--env", "HF_TOKEN", env={"HF_TOKEN": "hush"})
    public = {path.name for path in (tmp_path / "out").iterdir() if stat.S_IMODE(path.stat().st_mode) != 0o600}
    assert public == {"nginx.conf", "start-nginx.sh", "numalaunch.pyz", "numalaunch.target"}
    assert ("hush" in text("numalaunch-replica-0.env"), "hush" in text("numalaunch-replica-0.service")) == (True, False)


def test_autotunes_settings_give_the_count_and_the_ranks_and_no_earlier_unit_stays(call, generate, host, tmp_path):
    generate()
    (tmp_path / "settings.yaml").write_text("replicas: 1\nranks: 2\n")
    options = ["--settings", tmp_path / "settings.yaml", "--out", tmp_path / "out", "--machine", host, "--force"]
    call("systemd-units", *options, "--", *VLLM, "-tp", "{ranks}")
    [unit] = (tmp_path / "out").glob("*-replica-*.service")
    assert " -tp 2 " in unit.read_text()


@pytest.mark.parametrize(
    ("options", "command", "words"),
    [
        ([], ["./serve"], "has no {port}"),
        ([], ["sh", "-c", "vllm serve m"], "has no {port}"),
        ([], [*VLLM, "--port", "9000"], "every replica's port"),
        ([], [*VLLM, "--host", "::1"], "write 127.0.0.1"),
        ([], [*VLLM, os.fsdecode(b"\xff")], "not UTF-8"),
        ([], [*VLLM, "\ufffe"], "not UTF-8"),
        (["--server-port", 7999], VLLM, "--server-port"),
        (["--publish", 65535], VLLM, "--server-port"),
        (["--publish", "[::1%a; include x; #]:80"], VLLM, "without a %scope"),
        ([], [*VLLM, "--host", "127.0.0.\u0661"], "write 127.0.0.1"),
        (["--name", "a/b"], VLLM, "from --name"),
        (["--user", "a\nb"], VLLM, "from --user"),
        (["--env", "UNSET"], VLLM, "export it first"),
        (["--env", "a.b=1"], VLLM, "a dot"),
        (["--out", "a\nb"], VLLM, "a unit cannot name"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(generate, tmp_path, options, command, words):
    done = generate(*options, command=command, check=False)
    assert (done.returncode, words in done.stderr) == (125, True), done.stderr
    assert not (tmp_path / "out").exists()


def test_what_would_keep_the_units_from_starting_here_is_named(call, tmp_path):
    (tmp_path / "mine").mkdir(0o700)
    options = ["--replicas", 1, "--user", 54321, "--out", tmp_path / "mine/out"]
    notes = call("systemd-units", *options, "--", "no-such-server", "{port}").stderr
    assert "'no-such-server' is not on PATH" in notes and "54321 may not enter" in notes


@pytest.mark.parametrize(("user", "most_for_a_replica"), [("daemon", 4), ("root", 5)])
def test_systemd_rates_the_units_as_little_exposed(generate, tmp_path, user, most_for_a_replica):
    def exposure(part):
        command = [need_program("systemd-analyze", "apt-get install systemd"), "security", "--offline=true"]
        report = subprocess.check_output([*command, tmp_path / f"out/numalaunch-{part}.service"], text=True)
        return float(re.search(r"Overall exposure level for \S+: ([\d.]+)", report)[1])

    generate("--user", user, "--publish", 80)
    assert exposure("nginx") < 4
    assert exposure("replica-0") < most_for_a_replica


@pytest.mark.parametrize("options", [[], ["--device", "cuda"]])
def test_a_replica_with_gpus_may_run_the_drivers_set_uid_program(generate, text, tmp_path, options):
    generate("--machine", GPU_HOST.write(tmp_path / "gpus"), *options)
    unit = text("numalaunch-replica-0.service")
    assert "CAP_MKNOD" in unit and not re.search("NoNewPrivileges|SystemCall|Restrict|ProtectKernel|Device", unit)


@pytest.mark.parametrize(
    ("user", "command", "codes"),
    [
        ("root", VLLM, {"runs-as-root"}),
        ("0", VLLM, {"runs-as-root"}),
        ("daemon", [*VLLM, "--api-key", "hush"], {"stored-secret"}),
        ("daemon", ["env", "HF_TOKEN=hush", *VLLM], {"stored-secret"}),
        ("daemon", VLLM, set()),
    ],
)
def test_root_and_a_key_in_the_command_are_warned_of(generate, user, command, codes):
    said = generate("--user", user, "--env", "VLLM_API_KEY=hush", command=command).stderr
    assert set(re.findall("runs-as-root|stored-secret|hush", said)) == codes


@pytest.mark.parametrize(("umask", "closed"), [(0o077, True), (0o027, True), (0o022, False)])
def test_a_new_out_folder_that_the_user_cannot_enter_is_named(generate, tmp_path, umask, closed):
    before = os.umask(umask)
    try:
        said = generate("--user", pwd.getpwnam("daemon").pw_uid).stderr
    finally:
        os.umask(before)
    assert (f"may not enter {quoted(str(tmp_path / 'out'))}," in said) == closed


@pytest.mark.parametrize("command", [VLLM, ["env", "A=1", *VLLM], ["sh", "-c", "vllm serve m --port {port}"]])
def test_path_keeps_only_the_folders_that_the_command_needs(generate, text, tmp_path, command):
    install_stand_in(tmp_path / "venv", "vllm")
    install_stand_in(tmp_path / "other", "editor")
    env = {"PATH": f".:{tmp_path}/other/bin::{tmp_path}/venv/bin/"}
    generate(command=command, env=env)
    system = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    assert f'PATH="{tmp_path}/venv/bin:{system}"\n' in text("numalaunch-replica-0.env")
    generate("--force", "--env", "PATH", command=command, env=env)
    assert f'PATH="{env["PATH"]}"\n' in text("numalaunch-replica-0.env")
