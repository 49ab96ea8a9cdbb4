"""Container images for the guest's containerd, made without Docker and without a registry."""

import hashlib
import io
import json
import re
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

PYTHON = "/usr/bin/python3"
_UNUSED = re.compile(
    r"/(tests?|config-.*|lib2to3|distutils|ensurepip|pydoc_data|unittest|sitecustomize\.py"
    r"|(_sqlite3|_dbm|_curses|_test|_codecs_|nis|readline)[^/]*\.so)$"
)


def prepare(folder):
    """On the host, since it would take a minute under emulation: write numalaunch.pyz and the layer python.tar."""
    code = "import sys; from numalaunch.deploy.bundle import build_zipapp; sys.stdout.buffer.write(build_zipapp())"
    (folder / "numalaunch.pyz").write_bytes(subprocess.check_output([sys.executable, "-c", code]))
    (folder / "numalaunch.pyz").chmod(0o755)

    library = Path("/usr/lib", Path(PYTHON).resolve().name)
    psutil = Path(find_spec("psutil").origin).parent
    modules = [
        path for path in (*library.glob("lib-dynload/*.so"), *psutil.glob("*.so")) if not _UNUSED.search(str(path))
    ]
    linked = subprocess.check_output(["ldd", PYTHON, *modules], text=True)
    with tarfile.open(folder / "python.tar", "w", dereference=True) as tar:
        for path in (PYTHON, library, *sorted(set(re.findall(r"[ \t](/\S+) \(0x", linked)))):
            tar.add(path, filter=_if_used)
        tar.add(psutil, "usr/lib/python3/dist-packages/psutil", filter=_if_used)
        tar.add("/bin/busybox", "bin/sh")
        tmp = tarfile.TarInfo("tmp")
        tmp.type, tmp.mode = tarfile.DIRTYPE, 0o1777
        tar.addfile(tmp)


def _if_used(member):
    return None if _UNUSED.search(member.name) else member


def pool_server():
    """The files that make an image's `vllm` the stand-in pool_server.py."""
    sources = {"vllm": "pool_server.py", "health_server.py": "health_server.py"}
    return {name: Path(__file__).with_name(source).read_bytes() for name, source in sources.items()}


def layer(files):
    """A tar file of {path: bytes}, all of them executable."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size, member.mode = len(content), 0o755
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


def archive(name, layers, config):
    """The image as `docker save` writes it, so that containerd expands a short name just as the kubelet does."""
    by_digest = {hashlib.sha256(data).hexdigest(): data for data in layers}
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in by_digest]}
    documents = {
        "config.json": {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs},
        "manifest.json": [{"Config": "config.json", "RepoTags": [name], "Layers": list(by_digest)}],
    }
    return layer({path: json.dumps(document).encode() for path, document in documents.items()} | by_digest)
