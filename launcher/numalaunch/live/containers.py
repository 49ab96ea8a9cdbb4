"""Find the containers of this host by name: in cgroup paths, in the kubelet's links, and through engines' clients.

Only a cgroup's path says which processes are a container's. So the name of one that runs elsewhere, as a client of a
remote engine would give it, can never stand for a process here.
"""

import re
import subprocess
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ..model.errors import LaunchError
from ..model.phrases import nearest
from ..system.reader import Reader
from ..system.tasks import Stat, printable, users_of
from .views import cgroups_of

# The kubelet keeps a link here for each container, and its name says all. `kubectl debug node/...` has it under /host.
_LOG_LINKS = ("/var/log/containers", "/host/var/log/containers")
_LINK = re.compile(
    r"(?P<pod>[a-z0-9.-]+)_(?P<namespace>[a-z0-9-]+)_(?P<container>[a-z0-9-]+)-(?P<id>[0-9a-f]{64})\.log"
)
# Podman and CRI-O give a container's monitor, conmon, a cgroup of its own that has the same id.
_ID = re.compile(r"(?<!conmon-)\b[0-9a-f]{64}\b")
SHORT_ID = 12
_SHIM = "containerd-shim"
_PODMAN_MARK = "libpod"
_CLIENT_SECONDS = 5
_MOST_LISTED = 8


class Container(NamedTuple):
    """A container that runs here. The first of its `names` is the fullest, and there are none if nobody gave one."""

    id: str
    pids: list[int]
    names: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return self.names[0] if self.names else self.id[:SHORT_ID]


class ContainerNames:
    """Names the container of a process from what its node shows, with no call to an engine or an API server."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.of_kubelet: dict[str, dict[str, str]] = {}
        for folder in _LOG_LINKS:
            for link in filter(None, map(_LINK.fullmatch, reader.names(folder))):
                self.of_kubelet[link["id"]] = {label: link[label] for label in ("namespace", "pod", "container")}

    def of(self, pid: int) -> dict[str, str]:
        """Return those of `namespace`, `pod` and `container` that are known. An unnamed container has its short id."""
        ids = _ID.findall(cgroups_of(self._reader, pid))
        for each in ids:
            if each in self.of_kubelet:
                return self.of_kubelet[each]
        return {"container": ids[-1][:SHORT_ID]} if ids else {}


class Containers:
    """The containers that hold these processes. An engine's client is asked only if one of them has no name yet."""

    def __init__(self, reader: Reader, processes: Mapping[int, Stat]) -> None:
        self._reader = reader
        # Why a client gave no names.
        self._failures: list[str] = []
        members: dict[str, list[int]] = {}
        for pid in processes:
            for id in dict.fromkeys(_ID.findall(cgroups_of(reader, pid))):
                members.setdefault(id, []).append(pid)
        names = self._names_of(members)
        self.all = [Container(id, pids, names.get(id, ())) for id, pids in members.items()]
        self.all += _started_by_ctr(reader, processes)

    def of(self, pid: int) -> Container | None:
        """Return the container of a process. Of nested ones, it is the innermost that has a name."""
        cgroups = cgroups_of(self._reader, pid)
        around = [container for container in self.all if pid in container.pids]
        return max(around, key=lambda each: (bool(each.names), cgroups.find(each.id)), default=None)

    def named(self, text: str) -> Container:
        """Return the one container with this name, or else with this id or prefix of an id."""
        # Docker prints a name after a slash, and Kubernetes an id after the engine's name.
        name = re.sub(r"^(/|[a-z-]+://)", "", text.strip())
        if not name:
            raise LaunchError("--container is empty; give a container's name or id, as `docker ps` shows them")
        matches = [each for each in self.all if name in each.names]
        matches = matches or [each for each in self.all if each.id.startswith(name.lower())]
        if not matches:
            raise LaunchError(self._why_unknown(name))
        if len(matches) > 1:
            choices = _listed([f"{each.title} (id {each.id[:SHORT_ID]})" for each in matches])
            raise LaunchError(
                f"--container {printable(name)} fits {len(matches)} containers: {choices};"
                " give the full name or the id of one"
            )
        self._require_one_cgroup(matches[0])
        return matches[0]

    def _require_one_cgroup(self, container: Container) -> None:
        """Refuse an id that two cgroups carry, since a user who has a part of the hierarchy can name one anything."""
        places = {_place_of(container.id, cgroups_of(self._reader, pid)) for pid in container.pids}
        if len(places - {""}) > 1:
            raise LaunchError(f"several cgroups carry the id of container {container.title}; name the server's PID")

    def _why_unknown(self, name: str) -> str:
        problem = f"no running container here has the name or id {printable(name)}, from --container"
        if not self.all:
            return f"{problem}, and none is in sight; start it, and run this on its host, outside any container"
        if self._failures:
            return f"{problem}; {'; '.join(self._failures)}; give its id, or run as a user who may ask the engine"
        titles = sorted(container.title for container in self.all)
        return f"{problem}; the nearest is {nearest(name, titles)}, of {_listed(titles)}"

    def _names_of(self, members: Mapping[str, list[int]]) -> dict[str, tuple[str, ...]]:
        """Return the names of each id: the kubelet's, or else those that its engine's client gives."""
        names: dict[str, tuple[str, ...]] = {}
        for id, labels in ContainerNames(self._reader).of_kubelet.items():
            in_pod = f"{labels['pod']}/{labels['container']}"
            names[id] = (f"{labels['namespace']}/{in_pod}", in_pod, labels["pod"], labels["container"])
        paths = {id: _place_of(id, cgroups_of(self._reader, pids[0])) for id, pids in members.items()}
        # A pod's sandbox has no link and no name, and is no reason to ask.
        outside_pods = {id for id, path in paths.items() if "kubepods" not in path}
        of_podman = {id for id in outside_pods if _PODMAN_MARK in paths[id]}
        of_others = outside_pods - of_podman
        for client, ids in (("podman", of_podman), ("docker", of_others), ("nerdctl", of_others)):
            if not ids <= names.keys():
                names = self._ask(client) | names
        return names

    def _ask(self, client: str) -> dict[str, tuple[str, ...]]:
        """Return the names of the running containers of one engine, by id. A client that is missing has none."""
        command = [client, "ps", "--no-trunc", "--format", "{{.ID}} {{.Names}}"]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_CLIENT_SECONDS
            )
        except OSError:
            return {}
        except subprocess.TimeoutExpired:
            self._failures.append(f"`{client} ps` gave no answer in {_CLIENT_SECONDS} s")
            return {}
        if done.returncode:
            reason = printable(done.stderr.strip().partition("\n")[0])
            self._failures.append(f"`{client} ps` failed ({reason})")
            return {}
        names = {}
        for line in done.stdout.splitlines():
            id, _, listed = line.partition(" ")
            # Docker also lists the aliases of `--link`, which have a slash.
            names[id] = tuple(printable(name) for name in listed.split(",") if name and "/" not in name)
        return names


def _place_of(id: str, cgroups: str) -> str:
    """Return a process's first cgroup path that has this id, as far as the id. It is empty if none has."""
    for line in cgroups.splitlines():
        before, found, _ = line.partition(id)
        if found:
            return before + found
    return ""


def _started_by_ctr(reader: Reader, processes: Mapping[int, Stat]) -> Iterator[Container]:
    """Find the containers of `ctr run`. Their id is any name that the user chose, and it ends their cgroup's path."""
    members: dict[str, list[int]] = {}
    for pid in processes:
        members.setdefault(cgroups_of(reader, pid), []).append(pid)
    for cgroups, pids in members.items():
        paths = [line.split(":", 2)[-1] for line in cgroups.splitlines()]
        name = max(paths, key=len, default="").rpartition("/")[2]
        if name and not _ID.search(cgroups) and any(_is_under_a_shim(reader, processes, pid) for pid in pids):
            yield Container(name, pids, (printable(name),))


def _is_under_a_shim(reader: Reader, processes: Mapping[int, Stat], pid: int) -> bool:
    """Tell whether a process was started by root's containerd shim, in another cgroup than the shim's own."""
    parent = processes[pid].parent
    if parent not in processes or processes[parent].name != _SHIM:
        return False
    return users_of(reader, parent) == {0} and cgroups_of(reader, parent) != cgroups_of(reader, pid)


def _listed(texts: Collection[str]) -> str:
    more = ", ..." if len(texts) > _MOST_LISTED else ""
    return ", ".join(list(texts)[:_MOST_LISTED]) + more
