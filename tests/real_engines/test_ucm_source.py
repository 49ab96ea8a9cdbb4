"""UCM's own config loader, given the command that the launcher really starts."""

import json
import sys
from types import SimpleNamespace

import pytest
import yaml

from support.foreign import ForeignProcess, source_of
from support.lab import need_cpus
from support.launcher import cpu_ids, plan, run

pytestmark = pytest.mark.full  # it needs the engines' source

CONNECTORS = {"ucm_connectors": [{"ucm_connector_name": "Store", "ucm_connector_config": {"storage_backends": "/kv"}}]}


def loaded_by_ucm(transfer_config):
    process = ForeignProcess(source_of("uc-manager-cuda-cu130", "0.8.1"), {}, real=["ucm.utils"])
    process.fakes["yaml"] = yaml
    return process.get("ucm.utils").Config(SimpleNamespace(**json.loads(transfer_config))).get_config()


@pytest.mark.parametrize("form", ["inline", "file"])
def test_the_store_cores_reach_the_connector(tmp_path, form):
    need_cpus(2)
    own_file = tmp_path / "ucm.yaml"
    own_file.write_text(yaml.safe_dump(CONNECTORS))
    extra = CONNECTORS if form == "inline" else {"UCM_CONFIG_FILE": str(own_file)}
    transfer_config = json.dumps({"kv_connector": "UCMConnector", "kv_connector_extra_config": extra})
    vllm = tmp_path / "vllm"
    vllm.write_text(f"#!{sys.executable}\nimport sys\nprint(sys.argv[sys.argv.index('--kv-transfer-config') + 1])\n")
    vllm.chmod(0o755)
    launch = ["--device", "cpu", "--pin", "always", "--store-cores", "1", "--", vllm, "serve", "model"]
    launch += ["--kv-transfer-config", transfer_config]

    (rank,) = plan(*launch)["ranks"]
    (connector,) = loaded_by_ucm(run(*launch, env={"TMPDIR": str(tmp_path)}).stdout)["ucm_connectors"]

    assert rank["store"]
    assert connector["ucm_connector_config"] == {
        "storage_backends": "/kv",
        "cpu_affinity_cores": cpu_ids(rank["store"]),
    }
    assert yaml.safe_load(own_file.read_text()) == CONNECTORS
