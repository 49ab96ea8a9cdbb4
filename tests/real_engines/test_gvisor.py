"""The real gVisor, which stores a mask and does nothing with it."""

from support.lab import LAB, need_path
from support.launcher import run


def test_a_launch_claims_no_mask_and_still_divides_the_counts(tmp_path):
    runsc = need_path(LAB / "runsc/usr/bin/runsc", "run .ci/install")
    sandbox = [runsc, f"--root={tmp_path}", "--network=none", "--ignore-cgroups", "do"]
    done = run("--pin=always", "--num-cpus=2", "--replica=1/2", "--", "printenv", "OMP_NUM_THREADS", prefix=sandbox)
    assert done.stdout == "1\n"
    assert ["not pinned" in done.stderr, "[masks-ignored]" in done.stderr, "CPUs" in done.stderr] == [True, True, False]
