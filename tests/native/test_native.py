"""The shim against this machine's kernel. tests/kernel has the several-node cases."""

import errno
import threading
from pathlib import Path

import pytest

from numalaunch_native import Numa, decode_mask, encode_mask
from support.machines import ids


def test_masks_hold_nodes_past_63():
    mask = encode_mask([0, 63, 64, 255])
    assert int.from_bytes(bytes(mask), "little") == 1 | 1 << 63 | 1 << 64 | 1 << 255
    assert decode_mask(mask) == {0, 63, 64, 255}


@pytest.fixture(params=["libnuma.so.1", "libnuma-is-absent.so"])
def numa(request):
    numa = Numa(request.param)
    try:
        numa.get_policy()
    except OSError as error:
        pytest.skip(f"this system refuses memory-policy calls: {error}")
    return numa


@pytest.mark.parametrize(("mode", "shown"), [("bind", "bind"), ("preferred", "prefer"), ("interleave", "interleave")])
def test_the_kernel_holds_the_policy(numa, mode, shown):
    node = min(ids(Path("/proc/self/status").read_text().partition("Mems_allowed_list:")[2].split()[0]))
    seen = []

    def in_a_thread_of_its_own():
        seen.append(numa.set_policy(mode, [node]))
        seen.append(Path("/proc/thread-self/numa_maps").read_text().split()[1])

    thread = threading.Thread(target=in_a_thread_of_its_own)
    thread.start()
    thread.join()
    assert seen == [{node}, f"{shown}:{node}"]


def test_a_refusal_is_an_error(numa):
    with pytest.raises(OSError, match="set_mempolicy") as caught:
        numa.set_policy("bind", [1023])
    assert caught.value.errno == errno.EINVAL
