"""The command lines with which engines call the runtime."""

import pytest

from numalaunch.deploy.runtime.call import parse_call


@pytest.mark.parametrize("flags", [[], ["--root", "run"], ["--platform=kvm"], ["--platform", "kvm", "--debug"]])
def test_the_verb_is_found_behind_any_runtimes_flags(flags):
    call = parse_call([*flags, "create", "--bundle", "/bundle", "id"])
    assert (call.global_flags, call.verb, str(call.bundle), call.container) == (flags, "create", "/bundle", "id")


def test_a_container_may_be_named_as_a_verb_is():
    assert parse_call(["delete", "--force", "run"]).verb == "delete"
