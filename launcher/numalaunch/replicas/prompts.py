"""Seeded prompts. Every arm gets the same ones, and no round repeats another's, so a prefix cache cannot help."""

from __future__ import annotations

import random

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


def make_prompts(seed: int, batch: str, count: int, words: int) -> list[str]:
    generator = random.Random(f"{seed}/{batch}")
    return [" ".join(generator.choices(_WORDS, k=words)) for _ in range(count)]
