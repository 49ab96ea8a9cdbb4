"""Our entry in containerd's config.toml, in the table of the plugin that serves the kubelet (CRI)."""

import glob
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from . import toml_text
from .config_file import ConfigFile, NotUnderstood
from .engine import NAME, ContainerEngine, Registration, find_program, next_runtime, output_of, require_our_entry
from .toml_text import Table, table_at

# The plugin's name in each version of the file. containerd 2.0 is the first to read version 3, and 2.3 version 4.
_CRI_PLUGIN = {
    1: "cri",
    2: "io.containerd.grpc.v1.cri",
    3: "io.containerd.cri.v1.runtime",
    4: "io.containerd.cri.v1.runtime",
}
_RUNC_SHIMS = ("io.containerd.runc.v2", "io.containerd.runc.v1")
_RUNC_ENTRY = {"runtime_type": _RUNC_SHIMS[0]}
_WHY_RUNC = "added with numalaunch: containerd 1.x drops its own runc once any runtime is listed"
_USUAL_CONFIGS = (
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/var/snap/microk8s/current/args/containerd.toml",
    "/etc/k0s/containerd.toml",
    "/etc/containerd/config.toml",
)


class Containerd(ContainerEngine):
    name = "containerd"
    restart = "sudo systemctl restart containerd"
    test = (
        """echo '{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "numalaunch"}, """
        """"handler": "numalaunch"}' | kubectl apply -f - && """
        "kubectl run numalaunch-test --rm -i --restart=Never --image=busybox "
        """--overrides='{"spec": {"runtimeClassName": "numalaunch"}}' -- /numalaunch/numalaunch --version"""
    )

    def usual_config(self) -> Path:
        """Prefer a distribution's own file, since its kubelet does not use a containerd that is installed beside it."""
        return Path(next(filter(os.path.exists, _USUAL_CONFIGS), _USUAL_CONFIGS[-1]))

    def add(self, config: ConfigFile, program: str) -> Registration:
        text = _with_version(config.text)
        document = toml_text.parse(text)
        keys = _runtimes_keys(document)
        section = _section_in_force(document, config.path)
        runtimes = table_at(section, ["runtimes"])
        default = _default_entry(section)
        leads_to = next_runtime(_program_of(default))

        if "runc" not in runtimes:
            text = toml_text.with_table(text, [*keys, "runc"], _RUNC_ENTRY, _WHY_RUNC)
        if NAME not in runtimes:
            text = toml_text.with_table(text, [*keys, NAME], _with_program(default, program))
            return Registration(text, leads_to)

        entry = table_at(runtimes, [NAME])
        earlier_program = _program_of(entry)
        require_our_entry(earlier_program)
        if earlier_program != program:
            _require_not_imported(document, config.path)
            text = toml_text.with_value(text, [*keys, NAME, "options", _option_key(entry, "BinaryName")], program)
        return Registration(text, leads_to, earlier_program, _cgroup_warnings(entry, default))

    def remove(self, config: ConfigFile) -> str:
        document = toml_text.parse(_with_version(config.text))
        _require_not_imported(document, config.path)
        keys = _runtimes_keys(document)
        runtimes = table_at(document, keys)
        if NAME not in runtimes:
            return config.text
        require_our_entry(_program_of(table_at(runtimes, [NAME])))
        sections = [_section(each) for each in (document, *_imports(document, config.path).values())]
        if NAME in map(_default_name, sections):
            raise NotUnderstood(f"{NAME} is its default_runtime_name, so no pod would start; choose another first")

        text = toml_text.without_table(config.text, [*keys, NAME])
        we_added_runc = _WHY_RUNC in toml_text.header_line(text, [*keys, "runc"]) and runtimes["runc"] == _RUNC_ENTRY
        lists_others = bool(runtimes.keys() - {NAME, "runc"})
        runc_is_needed = lists_others and _default_name(_section(document)) == "runc"
        if we_added_runc and not runc_is_needed:
            text = toml_text.without_table(text, [*keys, "runc"])
        return text

    def check(self, config: ConfigFile, text: str) -> bool:
        document = toml_text.parse(text)
        containerd = find_program("containerd")
        newest = _newest_version()
        if not containerd or _version(document) > newest:
            return False
        # Both only print. The `dump` of early containerd 2.0 leaves out the runtimes of an older file.
        verb = "migrate" if _version(document) < 3 <= newest else "dump"
        if document.get("imports"):  # the draft lies elsewhere, and must not import the file that it replaces
            text = toml_text.with_value(text, ["imports"], list(map(str, _imports(document, config.path))))
        with tempfile.TemporaryDirectory() as work:
            draft = Path(work, "config.toml")
            draft.write_bytes(config.spelt(text).encode())
            seen = _section(toml_text.parse(output_of(containerd, "--config", draft, "config", verb)))
        if NAME in table_at(_section(document), ["runtimes"]):
            for needed in (NAME, _default_name(seen)):
                if needed not in table_at(seen, ["runtimes"]):
                    raise NotUnderstood(f"`containerd config {verb}` shows no runtime {needed!r} after the edit")
        return True

    def lines_to_add(self, config: ConfigFile, program: str) -> str:
        version = 3 if _CRI_PLUGIN[3] in config.text else 2
        default: Table = _RUNC_ENTRY
        with suppress(NotUnderstood):
            document = toml_text.parse(_with_version(config.text))
            version = _version(document)
            default = _default_entry(_section(document))
        keys = _runtimes_keys({"version": version})
        advice = (
            "# Keep an entry for runc beside this one, and give both the same SystemdCgroup.\n"
            '# For k3s or RKE2, put it in config.toml.tmpl, below the line {{ template "base" . }}.\n'
        )
        if version >= 3:
            advice = advice.replace("config.toml", "config-v3.toml")
        return advice + toml_text.render([*keys, NAME], _with_program(default, program)).rstrip()


# ---- Versions and imports ----


def _with_version(text: str) -> str:
    """Make a file with no settings version 2, which every containerd reads. Any other without a version is 1."""
    if toml_text.parse(text):
        return text
    return f"version = 2\n{text}"


def _version(document: Table) -> int:
    version = document.get("version", 1)
    if type(version) is not int or version not in _CRI_PLUGIN:
        raise NotUnderstood(f"its version is {version!r}, and only 1 to {max(_CRI_PLUGIN)} are known")
    return version


def _newest_version() -> int:
    """Return the newest version of the file that this machine's containerd reads, or 0 if there is no containerd."""
    containerd = find_program("containerd")
    if not containerd:
        return 0
    return int(toml_text.parse(output_of(containerd, "config", "default")).get("version", 1))


def _runtimes_keys(document: Table) -> list[str]:
    return ["plugins", _CRI_PLUGIN[_version(document)], "containerd", "runtimes"]


def _section(document: Table) -> Table:
    """Return the table that lists the runtimes and names the default, in a file of any version."""
    for plugin in reversed(_CRI_PLUGIN.values()):
        if section := table_at(document, ["plugins", plugin, "containerd"]):
            return section
    return {}


def _section_in_force(document: Table, path: Path) -> Table:
    """Return that table with what the imports add. Refuse a file in which containerd would pass over our entry."""
    version = _version(document)
    plugin = _CRI_PLUGIN[version]
    for other_version, other in _CRI_PLUGIN.items():
        if other != plugin and table_at(document, ["plugins", other, "containerd"]):
            raise NotUnderstood(
                f"it is a version {version} file, but has the table {other!r} of another version; "
                f"write `version = {other_version}` at its top, or rename that table to {plugin!r}"
            )
    _require_cri_enabled(document, path)
    if version == 1 and _newest_version() >= 3:
        raise NotUnderstood(
            "it is a version 1 file, whose runtimes containerd 2 ignores; "
            "replace it with the output of `containerd config migrate`, and run this again"
        )

    section = _section(document)
    for name, imported in _imports(document, path).items():
        _require_cri_enabled(imported, name)
        configures_cri = plugin in table_at(imported, ["plugins"])
        if configures_cri and max(version, _newest_version()) < 3:
            raise NotUnderstood(
                f"containerd 1.x takes all its CRI settings from the import {name}; pass that file as --config"
            )
        section = toml_text.merged(section, _section(imported))
    return section


def _require_cri_enabled(document: Table, path: Path) -> None:
    if any(plugin in _CRI_PLUGIN.values() for plugin in _list_of(document, "disabled_plugins")):
        raise NotUnderstood(
            f"disabled_plugins in {path.name} turns CRI off, as Docker's package does, so no kubelet can use it; "
            "take cri out of that list, or for Docker run: numalaunch install-runtime docker"
        )


def _require_not_imported(document: Table, path: Path) -> None:
    for name, imported in _imports(document, path).items():
        if NAME in table_at(_section(imported), ["runtimes"]):
            raise NotUnderstood(f"its runtime {NAME} comes from the import {name}; pass that file as --config")


def _imports(document: Table, path: Path) -> dict[Path, Table]:
    """Return the files that a file imports, directly or not, in the order in which containerd reads them."""
    found: dict[Path, Table] = {}
    seen = {path.resolve()}
    pending = _named_imports(document, path)
    while pending:
        name = pending.pop(0)
        if name.resolve() in seen:
            continue
        seen.add(name.resolve())
        try:
            found[name] = toml_text.parse(ConfigFile.read(name).text)
        except NotUnderstood as reason:
            raise NotUnderstood(f"it imports {name}, and {reason}") from None
        pending += _named_imports(found[name], name)
    return found


def _named_imports(document: Table, path: Path) -> list[Path]:
    names = []
    for pattern in _list_of(document, "imports"):
        matches = sorted(glob.glob(pattern, root_dir=path.parent)) if "*" in pattern else [pattern]
        names += [path.parent / match for match in matches]
    return names


def _list_of(document: Table, key: str) -> list[str]:
    values = document.get(key, [])
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise NotUnderstood(f"its {key} is not a list of strings")
    return values


# ---- Entries ----


def _default_name(section: Table) -> str:
    return str(section.get("default_runtime_name") or "runc")


def _default_entry(section: Table) -> Table:
    """Return the default runtime's entry, which must be one that runs a program as runc is run."""
    name = _default_name(section)
    entry = table_at(section, ["runtimes", name])
    deprecated = table_at(section, ["default_runtime"])
    if deprecated.get("runtime_type"):  # containerd 1.x prefers it
        entry = deprecated
    if not entry and name != "runc":
        raise NotUnderstood(f"its default runtime {name!r} has no entry to copy")
    shim = entry.get("runtime_type") or _RUNC_SHIMS[0]
    if shim not in _RUNC_SHIMS:
        raise NotUnderstood(f"its default runtime is the shim {shim!r}, which ours cannot lead on to")
    return {**entry, "runtime_type": shim}


def _option_key(entry: Table, name: str) -> str:
    """Return an option's name as the entry spells it, since containerd ignores its case."""
    return next((key for key in table_at(entry, ["options"]) if key.lower() == name.lower()), name)


def _option(entry: Table, name: str) -> object:
    return table_at(entry, ["options"]).get(_option_key(entry, name))


def _program_of(entry: Table) -> str:
    return str(_option(entry, "BinaryName") or "runc")


def _with_program(entry: Table, program: str) -> Table:
    return toml_text.merged(entry, {"options": {_option_key(entry, "BinaryName"): program}})


def _cgroup_warnings(entry: Table, default: Table) -> tuple[str, ...]:
    if bool(_option(entry, "SystemdCgroup")) == bool(_option(default, "SystemdCgroup")):
        return ()
    return (f"the entry {NAME} and the default runtime's differ in SystemdCgroup; run this with --remove, then again",)
