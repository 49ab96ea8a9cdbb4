"""The exporter's chart through the real Helm, and its alert rules through promtool."""

import json
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from support.manifests import CHART, chart, lab_program, pod_of

pytestmark = pytest.mark.engine
RULES = yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())
EVERYTHING = {part: {"enabled": True, "labels": {"release": "1"}} for part in ("podMonitor", "alerts", "dashboard")}


def test_by_default_it_is_one_unprivileged_daemonset():
    objects = chart()
    assert list(objects) == ["DaemonSet"]
    pod = pod_of(objects["DaemonSet"])
    (container,) = pod["containers"]
    security = container["securityContext"]
    assert (security["runAsNonRoot"], security["capabilities"]) == (True, {"drop": ["ALL"]})
    assert not pod["automountServiceAccountToken"]
    assert [field for field in pod if field.startswith("host")] == ["hostPID"]
    assert all(mount["readOnly"] for mount in container["volumeMounts"])


@pytest.mark.parametrize("version", ["1.29", kubernetes_validate.utils.latest_version()])
def test_the_strict_schema_accepts_it_and_values_stay_text(version):
    annotations = {"note": 'a: "b"\n{{ c }} #d'}
    values = {"inspectMemory": True, "podAnnotations": annotations, "address": "[::]", "port": 9000}
    objects = chart(EVERYTHING | values, release="123")
    for kind in ("DaemonSet", "ConfigMap"):
        kubernetes_validate.validate(objects[kind], version, strict=True)
    assert objects["DaemonSet"]["spec"]["template"]["metadata"]["annotations"] == annotations
    (container,) = pod_of(objects["DaemonSet"])["containers"]
    assert (container["args"][-1], container["ports"][0]["containerPort"]) == ("--listen=[::]:9000", 9000)


def test_the_optional_parts_carry_the_files_and_find_the_pods():
    objects = chart(EVERYTHING)
    assert objects["PrometheusRule"]["spec"] == RULES
    dashboard = json.loads((CHART / "files" / "dashboard.json").read_text())
    assert json.loads(objects["ConfigMap"]["data"]["numalaunch.json"]) == dashboard
    assert [kind for kind, found in objects.items() if "release" not in found["metadata"]["labels"]] == ["DaemonSet"]

    monitor, template = objects["PodMonitor"]["spec"], objects["DaemonSet"]["spec"]["template"]
    assert monitor["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert "numalaunch" in template["metadata"]["labels"][monitor["jobLabel"]]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert (endpoint["port"], endpoint["honorLabels"]) == (template["spec"]["containers"][0]["ports"][0]["name"], True)


def test_pods_take_an_affinity_and_labels_that_cannot_change_the_selector():
    terms = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": ["inference"]}]}]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    daemonset = chart({"affinity": affinity, "podLabels": {"team": "1", "app.kubernetes.io/name": "x"}})["DaemonSet"]
    selector = chart()["DaemonSet"]["spec"]["selector"]
    assert (pod_of(daemonset)["affinity"], daemonset["spec"]["selector"]) == (affinity, selector)
    assert daemonset["spec"]["template"]["metadata"]["labels"] == {"team": "1", **selector["matchLabels"]}


@pytest.mark.parametrize("peers", [[], [{"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}]])
def test_the_network_policy_lets_only_scrapes_in_and_nothing_out(peers):
    objects = chart({"networkPolicy": {"enabled": True, "from": peers}, "port": 9000})
    kubernetes_validate.validate(objects["NetworkPolicy"], kubernetes_validate.utils.latest_version(), strict=True)
    assert objects["NetworkPolicy"]["spec"] == {
        "podSelector": objects["DaemonSet"]["spec"]["selector"],
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": peers or [{"podSelector": {}}], "ports": [{"protocol": "TCP", "port": 9000}]}],
    }


def test_the_values_of_an_earlier_release_are_enough():
    assert chart({"networkPolicy": None, "affinity": None, "podLabels": None}) == chart()


@pytest.mark.parametrize(
    "values", [{"port": 80}, {"port": "many"}, {"inspectMemory": "false"}, {"podmonitor": {}}, {"address": "::"}]
)
def test_a_bad_value_is_refused_by_name(values):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        chart(values)
    assert next(iter(values)) in refusal.value.stderr


def test_promtool_sees_each_alert_fire_and_stay_quiet():
    cases = Path(__file__).with_name("alert_cases.yaml")
    done = subprocess.run([lab_program("promtool"), "test", "rules", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    checks = [check for case in yaml.safe_load(cases.read_text())["tests"] for check in case["alert_rule_test"]]
    alerts = [rule["alert"] for group in RULES["groups"] for rule in group["rules"]]
    assert {(check["alertname"], "exp_alerts" in check) for check in checks} == {
        (alert, fires) for alert in alerts for fires in (True, False)
    }
