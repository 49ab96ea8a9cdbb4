"""`install-runtime containerd` on config.toml as nodes have it, judged by the containerd that is on PATH."""

import os
import subprocess

import pytest
import tomlkit

from support.lab import need_program

V1, V2, V3 = "cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
SHIM = "io.containerd.runc.v2"
RUNTIMES = f'plugins."{V2}".containerd.runtimes'
DEBIAN = f"""version = 2

[plugins]
  [plugins."{V2}"]
    [plugins."{V2}".cni]
      bin_dir = "/usr/lib/cni" # Debian's place
  [plugins."io.containerd.internal.v1.opt"]
    path = "/var/lib/containerd/opt"
"""
EKS = f"""version = 2
root = "/var/lib/containerd"

[plugins."{V2}".containerd]
default_runtime_name = "runc"
discard_unpacked_layers = true

[{RUNTIMES}.runc]
runtime_type = "{SHIM}"
base_runtime_spec = "/etc/containerd/base-runtime-spec.json"

[{RUNTIMES}.runc.options]
BinaryName = "/bin/true"
SystemdCgroup = true

# Networks.
[plugins."{V2}".cni]
bin_dir = "/opt/cni/bin"
"""
VERSION_1 = f'[plugins.cri.containerd.runtimes.runc]\nruntime_type = "{SHIM}"\noptions = {{ SystemdCgroup = true }}\n'
VERSION_3 = f"version = 3\n[plugins.'{V3}'.containerd.runtimes.runc.options]\nSystemdCgroup = true\n"
OLD_CONTAINERD = '[ "$1" = config ] && exec echo version = 2; cat "$2"'
NEW_CONTAINERD = OLD_CONTAINERD.replace("version = 2", "version = 3")


def section(text, plugin):
    return tomlkit.parse(text.removeprefix("\ufeff")).unwrap()["plugins"][plugin]["containerd"]


def runtimes(host, plugin=V2):
    return section(host.config.read_text(), plugin)["runtimes"]


def containerd(*arguments):
    need_program("containerd", "apt-get install containerd")
    return subprocess.run(["containerd", *arguments], capture_output=True, text=True, check=True).stdout


def as_containerd_reads(config):
    dump = containerd("--config", config, "config", "dump")
    return section(dump, V3 if V3 in dump else V2)


@pytest.mark.parametrize("content", [None, "", "# nothing yet", DEBIAN, 'root = "/data"\n'])
def test_a_file_without_runtimes_gets_runc_too_and_runc_stays_the_default(host, content):
    if content is not None:
        host.config.write_text(content)
    said = host.run("containerd").stdout
    seen = as_containerd_reads(host.config)
    assert (seen["default_runtime_name"], sorted(seen["runtimes"])) == ("runc", ["numalaunch", "runc"])
    assert seen["runtimes"]["numalaunch"]["options"]["BinaryName"] == host.program
    assert "containerd has checked the result" in said
    assert "systemctl restart containerd" in said


def test_the_engines_own_default_file_gets_a_whole_copy_of_runc(host):
    stock = containerd("config", "default")
    host.config.write_text(stock)
    host.run("containerd")
    seen = as_containerd_reads(host.config)["runtimes"]
    seen["runc"]["options"]["BinaryName"] = host.program
    assert seen["numalaunch"] == seen["runc"]
    host.run("containerd", "--remove")
    assert host.config.read_text() == stock


@pytest.mark.parametrize(
    ("stock", "plugin"),
    [(VERSION_1, V1), (EKS, V2), (EKS.replace("\n", "\r\n"), V2), ("\ufeff" + DEBIAN, V2), (VERSION_3, V3)],
    ids=["version 1", "EKS", "CRLF", "BOM", "version 3"],
)
def test_every_line_stays_a_second_run_changes_nothing_and_removal_gives_back_the_file(host, stock, plugin):
    if stock.startswith("\ufeff"):
        host.script("containerd", "echo version = 1")  # containerd 2 refuses the mark
    host.config.write_bytes(stock.encode())
    host.run("containerd")
    edited = host.config.read_bytes().decode()
    assert edited.startswith(stock)
    assert edited.count("\r") in (0, edited.count("\n"))
    runc, ours = (runtimes(host, plugin)[name] for name in ("runc", "numalaunch"))
    assert ours == runc | {"runtime_type": SHIM, "options": runc.get("options", {}) | {"BinaryName": host.program}}

    installed = host.state()
    host.run("containerd")
    assert host.state() == installed
    host.run("containerd", "--remove")
    assert host.config.read_bytes().decode() == stock


@pytest.mark.parametrize("key", ["BinaryName", "binaryname"])
def test_nvidia_stays_the_default_and_ours_leads_on_to_it(host, key):
    nvidia = host.script("nvidia-container-runtime", "true")
    entry = f'[{RUNTIMES}.nvidia]\nruntime_type = "{SHIM}"\noptions = {{ {key} = "{nvidia}" }}\n'
    host.config.write_text(EKS.replace('name = "runc"', 'name = "nvidia"') + entry)
    host.run("containerd")
    assert as_containerd_reads(host.config)["default_runtime_name"] == "nvidia"
    assert runtimes(host)["numalaunch"]["options"] == {key: host.program}
    assert os.readlink(host.link / "etc/runtime") == nvidia


def test_an_entry_written_by_hand_is_pointed_here_and_removed_without_the_comments_below_it(host):
    entry = f'[{RUNTIMES}.numalaunch]\nruntime_type = "{SHIM}"\noptions = {{ BinaryName = "/old/numalaunch-runc" }}\n'
    stock = EKS.replace("\n# Networks.", f"\n{entry}\n# Networks.")
    host.config.write_text(stock)
    assert "differ in SystemdCgroup" in host.run("containerd").stderr
    assert host.config.read_text() == stock.replace("/old/numalaunch-runc", host.program)
    host.run("containerd", "--remove")
    assert host.config.read_text() == EKS


def test_our_entry_for_runc_stays_once_another_runtime_needs_it(host):
    host.run("containerd")
    host.config.write_text(f'{host.config.read_text()}[{RUNTIMES}.kata]\nruntime_type = "io.containerd.kata.v2"\n')
    host.run("containerd", "--remove")
    assert sorted(runtimes(host)) == ["kata", "runc"]


def test_the_default_is_not_removed(host):
    host.config.write_text(EKS)
    host.run("containerd")
    host.config.write_text(host.config.read_text().replace('name = "runc"', 'name = "numalaunch"'))
    assert "no pod would start" in host.refusal("containerd", "--remove")


def with_import(host, content):
    (host.config.parent / "conf.d").mkdir()
    (host.config.parent / "conf.d/99.toml").write_text(content)
    host.config.write_text(f'imports = ["conf.d/*.toml", "{host.config}"]\n{DEBIAN}')


def test_imports_that_leave_cri_alone_do_no_harm(host):
    with_import(host, "version = 2\noom_score = -999\n")
    assert "containerd has checked the result" in host.run("containerd").stdout
    assert "numalaunch" in as_containerd_reads(host.config)["runtimes"]


def test_an_import_that_containerd_1_would_prefer_is_named(host):
    host.script("containerd", OLD_CONTAINERD)
    with_import(host, EKS)
    assert f"from the import {host.config.parent}/conf.d/99.toml; pass that file" in host.refusal("containerd")


def test_containerd_2_merges_an_import_so_its_default_is_copied(host):
    host.script("containerd", NEW_CONTAINERD.replace('cat "$2"', f"cat \"$2\"; echo '[{RUNTIMES}.runc]'"))
    with_import(host, EKS)
    host.run("containerd")
    assert list(runtimes(host)) == ["numalaunch"]
    assert runtimes(host)["numalaunch"]["options"] == {"BinaryName": host.program, "SystemdCgroup": True}


def test_containerd_2_ignores_the_runtimes_of_a_version_1_file(host):
    host.script("containerd", NEW_CONTAINERD)
    host.config.write_text(VERSION_1)
    assert "containerd config migrate" in host.refusal("containerd")


def test_an_entry_in_an_import_is_not_said_to_be_gone(host):
    with_import(host, f'version = 2\n[{RUNTIMES}.numalaunch.options]\nBinaryName = "{host.program}"\n')
    assert "comes from the import" in host.refusal("containerd", "--remove")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (f"# File generated by k3s. DO NOT EDIT. Use config.toml.tmpl instead.\n{EKS}", "another tool generates it"),
        ("# Ansible managed\nversion = 2\n", "another tool generates it"),
        ("# This file is managed by Puppet\nversion = 2\n", "another tool generates it"),
        ("### DO NOT EDIT ###\nversion = 2\n", "another tool generates it"),
        ("# k0s_managed=true\nversion = 2\n", "another tool generates it"),
        ('{{ template "base" . }}\n', "not TOML"),
        ('# As Docker ships it.\ndisabled_plugins = ["cri"]\n', "install-runtime docker"),
        ('version = 2\ndisabled_plugins = "cri"\n', "not a list of strings"),
        ("version = 99\n", "its version is 99"),
        ('version = 2\nplugins = "none"\n', "'plugins' is not a table"),
        (EKS.removeprefix("version = 2"), "write `version = 2` at its top"),
        (EKS.replace(SHIM, "io.containerd.runsc.v1"), "cannot lead on"),
        (EKS.replace('name = "runc"', 'name = "lost"'), "'lost' has no entry"),
        (
            f'version = 2\n[plugins."{V2}".containerd]\nruntimes = {{ runc = {{ runtime_type = "{SHIM}" }} }}\n',
            "inline",
        ),
        (f'version = 2\n[{RUNTIMES}.numalaunch]\nruntime_type = "{SHIM}"\n', "rename that entry"),
        ('version = 2\noom_score = "low"\n', "containerd fails with"),
    ],
)
def test_what_is_not_understood_is_refused_with_the_lines_to_add(host, content, reason):
    need_program("containerd", "apt-get install containerd")
    host.config.write_text(content)
    message = host.refusal("containerd")
    assert reason in message
    lines = message.rpartition("\n\n")[2]
    (plugin,) = tomlkit.parse(lines)["plugins"]
    assert section(lines, plugin)["runtimes"]["numalaunch"]["options"]["BinaryName"] == host.program


@pytest.mark.parametrize(
    "comment", ["Managed by hand.", "managed by the platform team", "Do not edit the mirrors", "k0s_managed=false"]
)
def test_a_persons_comment_does_not_make_a_file_generated(host, comment):
    host.config.write_text(f"# {comment}\n{EKS}")
    host.run("containerd")
    assert "numalaunch" in runtimes(host)


def test_the_file_of_k3s_is_refused_without_a_header_too(host):
    host.config = host.root / "k3s/agent/etc/containerd/config.toml"
    host.config.parent.mkdir(parents=True)
    host.config.write_text(EKS)
    assert "k3s or RKE2 generates it" in host.refusal("containerd")


def test_a_version_4_file_has_the_tables_of_version_3(host):
    host.script("containerd", OLD_CONTAINERD.replace("version = 2", "version = 4"))
    host.config.write_text(VERSION_3.replace("version = 3", "version = 4"))
    assert "containerd has checked the result" in host.run("containerd").stdout
    assert runtimes(host, V3)["numalaunch"]["options"] == {"SystemdCgroup": True, "BinaryName": host.program}


def test_an_older_file_is_accepted_by_a_containerd_2_whose_dump_does_not_migrate(host):
    host.script("containerd", '[ "$4" = migrate ] && exec cat "$2"; echo version = 3')
    host.config.write_text(EKS)
    assert "containerd has checked the result" in host.run("containerd").stdout


def test_a_file_beside_its_template_is_refused(host):
    host.config.write_text(EKS)
    host.config.with_name("config.tmpl").touch()
    assert "generated from" in host.refusal("containerd")


def test_a_result_in_which_the_engine_does_not_find_the_entry_is_not_written(host):
    host.script("containerd", "echo version = 2")
    assert "shows no runtime 'numalaunch'" in host.refusal("containerd")
