"""What `kube-inject` does to one pod."""

import pytest

from numalaunch.model.errors import LaunchError
from support.injecting import INSTALLER, LAUNCHER, deployment, inject, remove, server

ENTRYPOINT = 'server=["/app/llama-server"]'


def test_the_command_goes_behind_a_launcher_that_an_init_container_copies():
    own = {"name": "fetch", "image": "fetch", "command": ["fetch"]}
    given = deployment(server(command=["$(SERVER)", "-m"], args=["$(M)"]), initContainers=[own], runtimeClassName="gpu")
    output = inject(given)

    first, installer = output.pod["initContainers"]
    (container,) = output.pod["containers"]
    assert (container["command"], container["args"]) == ([*LAUNCHER, "$(SERVER)", "-m"], ["$(M)"])
    assert container["volumeMounts"] == [{"name": "numalaunch", "mountPath": "/numalaunch", "readOnly": True}]
    assert output.pod["volumes"] == [{"name": "numalaunch", "emptyDir": {}}]
    assert (first, installer["image"], output.pod["runtimeClassName"]) == (own, INSTALLER, "gpu")
    assert output.report == [
        "Deployment/app, container fetch: left alone: it is an init container",
        "Deployment/app, container server: injected before its command",
    ]


@pytest.mark.parametrize(("args", "wanted"), [(["-m", "m"], "ENTRYPOINT as"), (..., "ENTRYPOINT and CMD as")])
def test_an_entrypoint_is_never_guessed(args, wanted):
    given = deployment(server(command=..., args=args))
    output = inject(given)
    assert output.objects == [given]
    assert f"{wanted} --entrypoint 'server=[" in output.report[0]


@pytest.mark.parametrize("blank", [..., None, []])
def test_a_given_entrypoint_outlasts_later_passes_and_is_removed_again(blank):
    given = deployment(server(command=blank, args=["-m", "m"], volumeMounts=blank), volumes=[], initContainers=None)
    first = inject(given, ENTRYPOINT)
    newer = inject(first.text, installer="newer:2")

    assert first.pod["containers"][0]["command"] == [*LAUNCHER, "/app/llama-server"]
    assert inject(first.text).text == inject(first.text, ENTRYPOINT).text == first.text
    assert newer.text == first.text.replace(INSTALLER, "newer:2")
    assert inject(first.text, 'server=["other"]').pod["containers"][0]["command"] == [*LAUNCHER, "other"]
    assert remove(newer.text).objects == [given]


def test_a_command_overrides_an_entrypoint_as_it_does_the_images():
    assert inject(deployment(), ENTRYPOINT).pod["containers"][0]["command"] == [*LAUNCHER, "llama-server"]


def test_an_entrypoint_is_not_expanded_by_the_kubelet_or_retyped():
    output = inject(deployment(server(command=...)), 'server=["sh", "echo $(id) $$ $A", "on", "1e3", "0644"]')
    assert output.pod["containers"][0]["command"][2:] == ["sh", "echo $$(id) $$$ $A", "on", "1e3", "0644"]
    assert '- "1e3"' in output.text


def test_an_entrypoint_must_fit_one_image():
    other = deployment(server(command=..., image="redis")) | {"metadata": {"name": "cache"}}
    both = {"apiVersion": "v1", "kind": "List", "items": [deployment(server(command=...)), other]}

    with pytest.raises(LaunchError, match="'app/server' or 'cache/server'"):
        inject(both, ENTRYPOINT)
    with pytest.raises(LaunchError, match="'sever', which is not in the manifests; they have 'server'"):
        inject(both, 'sever=["x"]')
    assert inject(both, f"app/{ENTRYPOINT}").objects[0]["items"][1] == other


def sized(cpu, memory):
    return {"cpu": cpu, "memory": memory}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (..., None),
        ({"limits": {"nvidia.com/gpu": 1}}, None),
        ({"limits": sized(8, "16Gi")}, {"limits": sized("500m", "256Mi")}),
        ({"requests": {"cpu": 0.25}}, {"requests": {"cpu": 0.25}}),
        (
            {"requests": sized("8000m", "1e9"), "limits": sized(8, "1G")},
            {"requests": sized("500m", "256Mi"), "limits": sized("500m", "256Mi")},
        ),
        (
            {"requests": sized("10m", "64Mi"), "limits": sized(2, "128M")},
            {"requests": sized("10m", "64Mi"), "limits": sized("500m", "128M")},
        ),
    ],
)
def test_the_init_container_keeps_the_qos_class_and_the_quota(theirs, ours):
    assert inject(deployment(server(resources=theirs))).pod["initContainers"][0].get("resources") == ours


def test_pod_level_resources_stay_the_only_ones():
    pod = inject(deployment(resources={"limits": sized(8, "1Gi")})).pod
    assert (pod["resources"], "resources" in pod["initContainers"][0]) == ({"limits": sized(8, "1Gi")}, False)


@pytest.mark.parametrize(
    ("of_pod", "of_container", "user"),
    [
        ({}, {"runAsNonRoot": True}, None),
        ({"runAsNonRoot": True, "runAsUser": 1000}, {}, None),
        ({}, {"runAsUser": 1000}, 1000),
        ({}, {"runAsUser": 0}, None),
        ({"runAsUser": 0}, {}, 65534),
    ],
)
def test_the_init_container_is_restricted_and_never_root(of_pod, of_container, user):
    pod = inject(deployment(server(securityContext=of_container), securityContext=of_pod)).pod
    context = pod["initContainers"][0]["securityContext"]

    assert context.pop("runAsUser", None) == user
    assert context == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def test_the_pods_own_seccomp_profile_is_inherited():
    pod = inject(deployment(securityContext={"seccompProfile": {"type": "Localhost", "localhostProfile": "p"}})).pod
    assert "seccompProfile" not in pod["initContainers"][0]["securityContext"]


def adding(capability, **more):
    return server(securityContext={"allowPrivilegeEscalation": False, "capabilities": {"add": [capability]}}, **more)


ON_WINDOWS = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["windows"]}]}
AFFINITY = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [ON_WINDOWS]}}}


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (deployment(os={"name": "windows"}), "Windows"),
        (deployment(nodeSelector={"kubernetes.io/os": "windows"}), "Windows"),
        (deployment(affinity=AFFINITY), "Windows"),
        (deployment(securityContext={"windowsOptions": {"hostProcess": True}}), "Windows"),
        (deployment(runtimeClassName="numalaunch"), "runtime class"),
        (deployment(volumes="none"), "`volumes` is not a list"),
        (deployment(server(command="llama-server -m m")), "`command` is not a list"),
        (deployment(server(command=["echo", {"a": "b"}])), "more than words"),
        (deployment(server(command=["python3", "-I", "/numalaunch/numalaunch.pyz", "--", "vllm"])), "already"),
        (deployment(server(env=[{"name": "NUMALAUNCH_DISABLE", "value": "1"}])), "NUMALAUNCH_DISABLE"),
        (deployment(server(resources={"limits": {"memory": "16Mi"}})), "memory limit"),
        (deployment(server(resources={"limits": {"cpu": "50m"}})), "cpu limit"),
        (deployment(resources={"limits": {"cpu": "50m"}}), "cpu limit"),
        (deployment(server(resources={"limits": {"ephemeral-storage": "20Mi"}})), "ephemeral-storage"),
        (deployment(adding("NET_BIND_SERVICE")), "file capabilities"),
    ],
)
def test_what_the_launcher_could_harm_is_left_alone(given, reason):
    output = inject(given)
    assert output.objects == [given]
    assert reason in output.report[0]


@pytest.mark.parametrize(
    "container", [adding("SYS_NICE"), adding("IPC_LOCK", env=[{"name": "NUMALAUNCH_DISABLE", "value": "0"}])]
)
def test_other_added_capabilities_are_no_obstacle(container):
    assert inject(deployment(container)).pod["containers"][0]["command"][:2] == LAUNCHER


def test_names_and_folders_that_are_taken_are_avoided():
    mounts = [{"name": "numalaunch", "mountPath": "/numalaunch/models/"}]
    reader = server(name="numalaunch-2", args=["--config=/numalaunch/a"])
    given = deployment(server(volumeMounts=mounts), reader, volumes=[{"name": "numalaunch", "emptyDir": {}}])
    given["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "numalaunch-3"}}]
    output = inject(given)

    assert output.pod["initContainers"][0]["name"] == output.pod["volumes"][1]["name"] == "numalaunch-4"
    assert [each["command"][0] for each in output.pod["containers"]] == ["/.numalaunch/numalaunch"] * 2
    assert inject(output.text).text == output.text
    assert remove(output.text).objects == [given]


def test_edits_between_two_passes_are_kept():
    edited = inject(deployment()).objects[0]
    pod = edited["spec"]["template"]["spec"]
    pod["containers"][0]["command"] = ["replaced"]
    pod["volumes"].append({"name": "later", "emptyDir": {}})

    assert inject(edited).pod["containers"][0]["command"] == [*LAUNCHER, "replaced"]
    assert remove(edited).objects == [deployment(server(command=["replaced"]), volumes=pod["volumes"][1:])]


def test_a_damaged_receipt_is_refused():
    with pytest.raises(LaunchError, match="ADDED_BY_NUMALAUNCH in the init container of Deployment 'app'"):
        remove(inject(deployment()).text.replace("entrypoints", "other"))


def test_a_name_cannot_forge_a_line():
    assert "container a\\n\\x1b: " in inject(deployment(server(name="a\n\x1b"))).report[0]
