"""A unit's IgnoreSIGPIPE= reaches the server through the launcher."""

import pytest

from support.in_guest import wait_until
from support.lab import NUMALAUNCH


@pytest.mark.parametrize(("properties", "mask"), [({}, "1000"), ({"IgnoreSIGPIPE": "no"}, "0000")])
def test_the_server_gets_the_units_sigpipe(systemd, properties, mask):
    unit = systemd.run(*NUMALAUNCH, "--", "sleep", "600", **properties)
    wait_until(lambda: systemd.process(unit).read("comm").strip() == "sleep", "the exec")
    assert f"SigIgn:\t{mask:0>16}" in systemd.process(unit).read("status")
