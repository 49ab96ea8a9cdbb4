"""Each engine owns its facts, counts its ranks and translates a placement. None chooses CPUs."""
