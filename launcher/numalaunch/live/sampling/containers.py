"""Name the container of a process from what its node shows, with no call to a runtime or an API server."""

from __future__ import annotations

import re

from ...system.reader import Reader
from .views import cgroups_of

# The kubelet keeps a link here for each container, and its name says all.
_LOG_LINKS = "/var/log/containers"
_LINK = re.compile(r"([a-z0-9.-]+)_([a-z0-9-]+)_([a-z0-9-]+)-([0-9a-f]{64})\.log")
_ID = re.compile(r"\b[0-9a-f]{64}\b")
_SHORT_ID = 12


class ContainerNames:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        links = filter(None, map(_LINK.fullmatch, reader.names(_LOG_LINKS)))
        self._known = {link[4]: {"namespace": link[2], "pod": link[1], "container": link[3]} for link in links}

    def of(self, pid: int) -> dict[str, str]:
        """Those of `namespace`, `pod` and `container` that are known. A runtime puts its id in the cgroup's path."""
        ids = _ID.findall(cgroups_of(self._reader, pid))
        named = (self._known[each] for each in ids if each in self._known)
        return next(named, {"container": ids[-1][:_SHORT_ID]} if ids else {})
