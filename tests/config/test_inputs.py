"""Options from flags, variables and settings files, as people type them."""

import pytest

from numalaunch.config.arguments import parse_run, refuse_misspelt_command
from numalaunch.model.errors import LaunchError
from support.machines import LAPTOP, TWO_NODES
from support.planning import plan, refusal, resolved


def settings(tmp_path, content):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return f"--settings {path}"


@pytest.mark.parametrize(
    ("argv", "flags", "command"),
    [
        (["run", "--reserve=2", "vllm", "--reserve", "3"], {"reserve": "2"}, ("vllm", "--reserve", "3")),
        (["--Mem_Policy", "none", "--strict", "--", "plan"], {"mem-policy": "none", "strict": "true"}, ("plan",)),
        (["--", "--help"], {}, ("--help",)),
        (["run", "run"], {}, ("run",)),
        (["--cpus", "", "true"], {}, ("true",)),
    ],
)
def test_options_end_at_the_command(argv, flags, command):
    got, rest = parse_run(argv)
    assert ({name: given.text for name, given in got.items()}, rest) == (flags, command)


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--reserv", "2", "true"], "the nearest is --reserve"),
        (["-v", "true"], "the nearest is --verbose"),
        (["-q", "true"], "the nearest is --quiet"),
        (["--reserve", "--", "true"], "--reserve needs a value"),
        (["--machine", "m.json", "true"], "numalaunch plan --machine"),
        (["--reserve", "2", "plan"], "numalaunch plan OPTIONS"),
    ],
)
def test_bad_command_lines(argv, words):
    with pytest.raises(LaunchError, match=words):
        parse_run(argv)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("CPUS", ' "1-3, 6,"\r', {1, 2, 3, 6}),
        ("CPUS", "0\u20136:2", {0, 2, 4, 6}),
        ("NUM_CPUS", "2500m", 2.5),
        ("PIN", "No", "never"),
        ("ENGINE", "Llama.cpp", "llamacpp"),
        ("REPLICA", "1 / 2", (1, 2)),
        ("STORE_CORES", "HALF", "half"),
        ("RESERVE", "\ufeff'0'", 0),
        ("RESERVE", '""', None),
        ("QUIET", "yes", True),
    ],
)
def test_forgiving_values(name, text, value):
    assert getattr(resolved(LAPTOP, "./app", {f"NUMALAUNCH_{name}": text}).job.options, name.lower()) == value


@pytest.mark.parametrize(
    ("name", "text", "remedy"),
    [
        ("CPUS", "5-2", "write 2-5"),
        ("CPUS", "0-65536", "ids end at 65535"),
        ("CPUS", "9" * 9000, "ids end at 65535"),
        ("CPUS", ",".join(f"{first}-65535" for first in range(999)), "beyond reason"),
        ("CPUS", "0-6:0", "0-14:2"),
        ("CPUS", "1 2", "0-3,8"),
        ("NUM_CPUS", "nan", "3500m"),
        ("NUM_CPUS", "3,5", "3.5"),
        ("RANKS", "0", "from 1"),
        ("RESERVE", "\u0663", "whole number"),
        ("REPLICA", "2/2", "the last is 1/2"),
        ("MEM_POLICY", "interleaved", "nearest valid value is interleave"),
        ("DEVICE", "zz:00.0", "0000:81:00.0"),
        ("STRICT", "maybe", "true or false"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_values_name_source_and_remedy(name, text, remedy):
    message = refusal(LAPTOP, "./app", {f"NUMALAUNCH_{name}": text})
    assert f"from NUMALAUNCH_{name}" in message
    assert remedy in message
    assert len(message) < 300


def test_precedence(tmp_path):
    file, own, variable = (
        settings(tmp_path, "reserve: 3"),
        {"VLLM_CPU_NUM_OF_RESERVED_CPU": "2"},
        {"NUMALAUNCH_RESERVE": "4"},
    )
    layers = [("", {}), ("", own), (file, own), (file, own | variable), (f"{file} --reserve 5", own | variable)]
    assert [plan(LAPTOP, f"{flags} vllm serve m", env).each("threads") for flags, env in layers] == list("76543")


def test_a_misspelt_variable_warns_but_a_services_variable_does_not():
    got = plan(LAPTOP, env={"NUMALAUNCH_RESERV": "2", "NUMALAUNCH_PORT": "tcp://x", "NUMALAUNCH_SERVICE_HOST": "x"})
    assert got.warnings == ["unknown-variable"]
    assert "NUMALAUNCH_RESERVE" in got.note("unknown-variable")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff---\r\nCPUS: '16-22:2'\r\nMem_Policy: None\r\nreserve: \"2\" # two\r\n\r\n",
        "cpus: [16, 18, 20, 22]\nmem policy: off\nreserve:\t02\nspan:\nranks: null\n",
        "\uff43pus:\u00a016-22:2\nmem-policy: none\nreserve: \uff12\n",
        '{"cpus": "16,18,20,22", "mem-policy": "none", "reserve": 2}',
        "--cpus: 16-22:2\nNUMALAUNCH_MEM_POLICY: none\nreserve: 2\n---\n",
        "cpus: 16-22:2\nmem-policy: none\nreserve: 2\n".encode("utf-16"),
        "# caf\u00e9\ncpus: 16-22:2\nmem-policy: none\nreserve: 2\n".encode("cp1252"),
    ],
)
def test_an_ordinary_file_gives_the_clean_plan(tmp_path, content):
    got = plan(TWO_NODES, f"{settings(tmp_path, content)} vllm serve m")
    assert (got.each("cpus"), got.each("reserved"), got.memory) == ("16,18", "20,22", "none")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("pin: no\nreserv: 2", "line 2, key reserv is not a setting; the nearest is reserve"),
        ("span: nodes", "nearest valid value is node"),
        ("reserve: 1\nReserve: 2", "contradicts"),
        ("cpus:\n  from: 1", "nested keys"),
        ("reserve=2", "key: value"),
        ("a: [", "not valid YAML"),
        ("# " + "x" * (1 << 20), "over 1 MiB"),
        ("a: " + "[" * 99 + "]" * 99, "nested more than"),
        ("b: " + "[" * 100_000, "settings.yaml"),
        ("a: &a [*a]", "aliases"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_named(tmp_path, content, words):
    message = refusal(LAPTOP, f"{settings(tmp_path, content)} ./app")
    assert "settings.yaml" in message
    assert words in message


@pytest.mark.parametrize(
    ("env", "replica"),
    [
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "SLURM_LOCALID": "0", "SLURM_TASKS_PER_NODE": "1"}, (1, 4)),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, (2, 3)),
        ({"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"}, (0, 2)),
        ({"SLURM_LOCALID": "2", "SLURM_NODEID": "2", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, (2, 3)),
        ({"SLURM_LOCALID": "1", "SLURM_NODEID": "5", "SLURM_NTASKS_PER_NODE": "2"}, (1, 2)),
        ({"SLURM_LOCALID": "0", "SLURM_TASKS_PER_NODE": "8", "SLURM_JOB_ID": "7", "ENVIRONMENT": "BATCH"}, (0, 1)),
        ({"SLURM_LOCALID": "1", "SLURM_NTASKS": "2", "SLURM_NNODES": "1"}, (1, 2)),
        ({}, (0, 1)),
    ],
)
def test_replica_auto(env, replica):
    assert resolved(LAPTOP, "--replica auto ./app", env).job.options.replica == replica


@pytest.mark.parametrize("name", ["LOCAL_RANK", "SLURM_LOCALID"])
def test_replica_auto_does_not_guess_the_count(name):
    assert f"'1' from {name} but no" in refusal(LAPTOP, "--replica auto ./app", {name: "1"})


@pytest.mark.parametrize(
    ("argv", "meant"),
    [
        (["help"], "--help"),
        (["Version"], "--version"),
        (["chek", "--all"], "check"),
        (["systemd"], "systemd-units"),
        (["--quiet", "plna", "--", "vllm"], "plan"),
    ],
)
def test_a_misspelt_subcommand_gets_a_suggestion(tmp_path, argv, meant):
    with pytest.raises(LaunchError, match=f"not on PATH; did you mean numalaunch {meant}") as caught:
        refuse_misspelt_command(argv, {"PATH": str(tmp_path)})
    assert caught.value.status == 127


@pytest.mark.parametrize(
    "argv", [["--", "help"], ["./chek"], ["version"], ["vllm"], ["llama-bench"], ["check"], ["--strict"], []]
)
def test_what_may_be_a_program_gets_no_suggestion(tmp_path, argv):
    (tmp_path / "version").touch(0o755)
    assert refuse_misspelt_command(argv, {"PATH": str(tmp_path)}) is None
