"""The files that `kube-inject` reads and writes, judged by the real kubectl and Helm where their reading matters."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from numalaunch.model.errors import LaunchError
from support.injecting import INSTALLER, LAUNCHER, deployment, inject, remove, server
from support.lab import NUMALAUNCH, ROOT, clean_env
from support.manifests import lab_program

PLAIN = yaml.safe_dump(deployment(), sort_keys=False)
SETTINGS = "# Settings\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}  # as it was\n"
AWKWARD = """\
apiVersion: example.com/v1
kind: Awkward
metadata: {name: a}
spec:
  block: &values
    - 0644
    - 0o17
    - on
    - no
    - y
    - "y"
    - 1e3
    - '1e3'
    - 12:30
    - 2024-01-01
    - 2001-12-14T21:59:43Z
    - 9007199254740993
    - 1_000
    - 1.10
    - !!str 5
    - !!int "5"
    - ~
    -
    - =
    - ---x
    - grüß 😀
    - "a\\u2028b\\tc\\Nd"
    - one

      two
    - |+
      kept

    - >-
      folded
        not folded
      end
  flow: {time: 12:30, nothing: , on: off, again: *values}
  template:
    spec:
      containers:
        - &first {name: a, image: a, command: &command [serve], volumeMounts: [{name: v, mountPath: /v}]}
        - <<: *first
          name: b
        - image: disputed
          <<: *first
          name: c
        - {name: d, image: d, args: *command}
  named again: [&command [other], *command]
"""


def as_kubectl_reads(text):
    command = [lab_program("kubectl"), "label", "--local", "--filename=-", "--output=json", "read=yes"]
    env = clean_env(KUBECONFIG=os.devnull)
    return json.loads(subprocess.run(command, input=text, env=env, text=True, capture_output=True, check=True).stdout)


def run(*arguments, launcher=NUMALAUNCH, stdin=PLAIN, **env):
    command = [*launcher, "kube-inject", *arguments]
    return subprocess.run(command, input=stdin, env=clean_env(**env), capture_output=True, encoding="utf-8")


@pytest.mark.engine
def test_every_value_means_to_kubectl_what_it_did():
    injected = inject(AWKWARD).text
    before = as_kubectl_reads(AWKWARD)

    assert before["spec"]["block"][:7] == [420, 15, True, False, True, "y", 1000]
    assert as_kubectl_reads(injected)["spec"]["flow"] == before["spec"]["flow"]
    assert as_kubectl_reads(remove(injected).text) == before


@pytest.mark.engine
def test_containers_that_share_an_anchor_are_changed_one_by_one():
    *wrapped, last = as_kubectl_reads(inject(AWKWARD).text)["spec"]["template"]["spec"]["containers"]
    assert [(each["command"], len(each["volumeMounts"])) for each in wrapped] == [([*LAUNCHER, "serve"], 2)] * 3
    assert last == {"name": "d", "image": "d", "args": ["serve"]}


def test_a_command_that_readers_disagree_on_is_left_alone():
    output = inject(AWKWARD.replace("image: disputed", "command: [disputed]"))
    assert "container c: left alone: readers of YAML disagree on its `command`" in output.report[2]


def test_other_documents_and_leading_comments_are_copied():
    before = f"{SETTINGS}---\n---\n# only a comment\n--- # here\n# Source: chart/app.yaml\n"
    assert inject(f"{before}{PLAIN}...\n---\n{SETTINGS}").text == f"{before}{inject(PLAIN).text}---\n{SETTINGS}"


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.rstrip().replace("\n", "  # note\n"),
        f"{SETTINGS}---\n\ufeff{PLAIN}",
        f"{SETTINGS}data: {{}}\n---# Source: chart/app.yaml\n{PLAIN}",
        json.dumps(deployment(), indent="\t"),
        json.dumps(yaml.safe_load(SETTINGS)) + json.dumps(deployment()),
    ],
    ids=["crlf-bom", "utf-16", "comments", "joined", "trimmed", "json", "json-stream"],
)
def test_a_file_as_it_is_really_saved(saved):
    assert inject(saved).objects[-1] == inject(PLAIN).objects[0]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 8))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a: 1\n b: 2\n", "line 7: mapping values are not allowed"),
        (b"a: [1\nb: 2\n", "line 7: .* from line 6"),
        (b"a: 1\nb: *nowhere\n", "line 7: found undefined alias"),
        (b"a: 1\nb: {{ .Values.b }}\n", "line 7: .*template that has not been rendered"),
        (b"a: 1\n{{- if .Values.b }}\n", "line [78]: .*`helm template`"),
        (b"a: 1\nb: \x07\n", "line 7: it holds a control character"),
        (b"a: 1\nb: \xfc\n", "not UTF-8 text at line 7"),
        (b"a:\n\tb: 2\n", "line 7: .*replace the tabs"),
        (b"```yaml\n", "line 6: .*remove the ```"),
        (b"a: 1\n<<: 2\n", "line 7: `<<` takes only mappings"),
        (b"a: &a [*a]\n", "line 6: its aliases never end"),
        (BOMB.encode(), "too many values"),
        (b"[" * 100_000, "line 6: .*nest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_yaml_names_its_line(text, message):
    with pytest.raises(LaunchError, match=message):
        inject(f"{SETTINGS}---\n".encode() + text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--installer", INSTALLER], "standard input is not valid YAML at line"),
        ([], "--installer is missing"),
        (["--installer", "a b"], "write an image name"),
        (["--installer", INSTALLER, "--entrypoint", "server=[/app/llama-server]"], "in single quotes"),
        (["--installer", INSTALLER, "--entrypoint", "server=[]"], "in single quotes"),
        (["--remove", "/no/such.yaml"], "cannot read /no/such.yaml"),
        (["--remove", "/dev/zero"], "over 64 MiB"),
    ],
)
def test_a_refusal_prints_no_manifest(arguments, message):
    done = run(*arguments, stdin=f"{PLAIN}---\n]")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert message in done.stderr


def test_the_zipapp_and_the_standalone_launcher_give_the_same_in_any_locale(zipapp, standalone):
    for launcher in (NUMALAUNCH, [sys.executable, "-I", "-S", zipapp], [standalone / "numalaunch"]):
        done = run("--installer", INSTALLER, launcher=launcher, stdin=AWKWARD, LC_ALL="C", PYTHONIOENCODING="ascii")
        assert (done.stdout, done.stderr.count("\n")) == (inject(AWKWARD).text, 4)


@pytest.mark.engine
def test_it_is_helms_post_renderer(tmp_path):
    chart = tmp_path / "chart"
    (chart / "templates").mkdir(parents=True)
    (chart / "Chart.yaml").write_text("apiVersion: v2\nname: chart\nversion: 1.0.0\n")
    (chart / "templates" / "app.yaml").write_text(yaml.safe_dump(deployment(server(command=...))))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = clean_env(PATH=path, HELM_DATA_HOME=str(tmp_path), KUBECONFIG=os.devnull)
    helm = lab_program("helm")
    subprocess.run([helm, "plugin", "install", ROOT / "docker" / "helm" / "numalaunch-inject"], env=env, check=True)

    arguments = ["kube-inject", f"--installer={INSTALLER}", '--entrypoint=server=["serve", "$HOME"]']
    options = ["--post-renderer=numalaunch", *(f"--post-renderer-args={each}" for each in arguments)]
    rendered = yaml.safe_load(subprocess.check_output([helm, "template", chart, *options], env=env))

    assert rendered["spec"]["template"]["spec"]["containers"][0]["command"] == [*LAUNCHER, "serve", "$HOME"]
