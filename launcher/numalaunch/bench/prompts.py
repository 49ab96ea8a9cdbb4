"""Seeded prompts. Every arm gets the same ones, and no round repeats another's, so a prefix cache cannot help."""

from __future__ import annotations

import random
from typing import NamedTuple

from .samples import Load

# Common enough to be one token each in the usual vocabularies.
_WORDS = """
time year people way day man thing woman life child world school state family student group country problem hand
part place case week company system program question work government number night point home water room mother
area money story fact month lot right study book eye job word business issue side kind head house service friend
father power hour game line end member law car city community name president team minute idea body information
back parent face level office door health person art war history party result change morning reason research girl
moment air teacher force education foot boy age policy process music market sense nation plan college interest
death experience effect use class control care field development role effort rate heart show leader light voice
""".split()  # noqa: SIM905


class Prompt(NamedTuple):
    text: str
    output_tokens: int


def make_prompts(load: Load, batch: str, count: int) -> list[Prompt]:
    """Lengths cover their range evenly, in the same order in every round.

    With one length for all, a replica's batch ends in a single step. least_conn then gives that replica every
    waiting request, and the others idle to the end of the round.
    """
    least, most = load.output_tokens
    lengths = [round(least + (most - least) * (index + 0.5) / count) for index in range(count)]
    random.Random(load.seed).shuffle(lengths)
    words = random.Random(f"{load.seed}/{batch}")
    return [Prompt(" ".join(words.choices(_WORDS, k=load.prompt_words)), length) for length in lengths]
