"""Kubernetes' quantities, such as 500m and 2Gi."""

import re

_FACTORS = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1}
_FACTORS |= {suffix: 1000**power for power, suffix in enumerate("kMGTPE", 1)}
_FACTORS |= {f"{suffix}i": 1024**power for power, suffix in enumerate("KMGTPE", 1)}


def amount(quantity: object) -> float:
    """Return a quantity in CPUs or bytes. One that is missing or unreadable gives 0, which is also "no limit"."""
    match = re.fullmatch(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)([a-zA-Z]*)", str(quantity).strip())
    if not match or match[2] not in _FACTORS:
        return 0
    return float(match[1]) * _FACTORS[match[2]]
