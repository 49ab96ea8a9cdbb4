from numalaunch.bench.arms.resources import spare_cpus
from numalaunch.bench.results.report import core_map
from numalaunch.model.machine import Core

HOST = {"cpus": "0-7", "topology": [{"node": 0, "cores": ["0,4", "1,5"]}, {"node": 1, "cores": ["2,6", "3,7"]}]}


def drawn(*replicas, plans=None, load_cpus=""):
    cpus = {f"r{index}": {"allowed": allowed, "pinned": pinned} for index, (allowed, pinned) in enumerate(replicas)}
    arm = {"commands": dict.fromkeys(cpus), "cpus": cpus, "plans": plans or {}, "load_cpus": load_cpus}
    return [f"{cell.kind} {cell.text}".strip() for cells in core_map(HOST, arm).rows.values() for cell in cells]


def test_replicas_that_pin_to_one_core_stand_out():
    assert drawn(("0-7", "0"), ("0-7", "4")) == ["contended !", "shared *", "shared *", "shared *"]


def test_a_plan_tells_the_computing_cores_from_the_reserve():
    plans = {"r0": {"pinned": True, "ranks": [{"cpus": "0"}]}}
    assert drawn(("0-1,4-5", ""), plans=plans, load_cpus="3,7") == ["computes 0", "open 0", "unused", "load L"]


def test_the_sibling_of_a_servers_cpu_is_not_spare():
    cores = [Core((cpu, cpu + 4)) for cpu in range(4)]
    assert str(spare_cpus([{"allowed": "0-1"}, {"allowed": "6"}], cores)) == "3,7"
    assert not spare_cpus([], cores)
