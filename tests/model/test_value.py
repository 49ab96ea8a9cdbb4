"""Frozen records refuse what a dataclass would."""

import pytest

from numalaunch.model.plan import Plan, Rank


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Rank(1).replace(thraeds=5), "no field .'thraeds'"),
        (lambda: Rank(), "'threads'. must be given"),
        (lambda: Rank(1, threads=2), "two for one field"),
        (lambda: Rank(*range(7)), "too many values"),
        (lambda: Plan(engine="vllm"), "'pinned'"),
    ],
)
def test_unknown_and_missing_fields_are_refused(make, words):
    with pytest.raises(TypeError, match=words):
        make()


def test_a_value_cannot_be_changed():
    with pytest.raises(AttributeError, match="frozen"):
        Rank(1).threads = 2
