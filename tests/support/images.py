"""Container images for the guest's containerd, made without Docker and without a registry."""

import hashlib
import io
import json
import re
import subprocess
import sys
import tarfile
import tempfile
from importlib.util import find_spec
from pathlib import Path

from support import llama_image, standalone
from support.manifests import chart, pod_of, shipped

PYTHON = "/usr/bin/python3"
_PATH = "PATH=/usr/local/bin:/usr/bin:/bin"
_UNUSED = re.compile(
    r"/(tests?|config-.*|lib2to3|distutils|ensurepip|pydoc_data|unittest|sitecustomize\.py"
    r"|(_sqlite3|_dbm|_curses|_test|_codecs_|nis|readline)[^/]*\.so)$"
)


def prepare(folder):
    """On the host, since it would take minutes under emulation: write images.tar, with the names in the manifests.

    It holds what the Dockerfiles of the installer and the exporter build, and an image shaped like vLLM's.
    standalone.tar holds the standalone folder, and injected-images.tar the images of tests/cluster/injected.yaml.
    """
    code = "import sys; from numalaunch.deploy.bundle import build_zipapp; sys.stdout.buffer.write(build_zipapp())"
    zipapp, python = subprocess.check_output([sys.executable, "-c", code]), _python_layer()
    pod = pod_of(shipped("statefulset.yaml")[0])
    library = Path(find_spec("prometheus_client").origin).parent

    installer = {"/bin/cp": Path("/bin/busybox").read_bytes(), "/numalaunch.pyz": zipapp}
    engine = {f"/usr/local/bin/{name}": data for name, data in pool_server().items()}
    exporter = {f"/opt/metrics/{path.relative_to(library.parent)}": path.read_bytes() for path in library.rglob("*.py")}
    images = {
        pod["initContainers"][0]["image"]: (
            [_tar(installer)],
            {"Entrypoint": ["cp", "/numalaunch.pyz", "/numalaunch/"], "User": "65534:65534", "Env": [_PATH]},
        ),
        pod["containers"][0]["image"]: ([python, _tar(engine)], {"Entrypoint": ["vllm", "serve"], "Env": [_PATH]}),
        pod_of(chart()["DaemonSet"])["containers"][0]["image"]: (
            [python, _tar(exporter | {"/usr/local/bin/numalaunch": zipapp})],
            {"Entrypoint": ["python3", "/usr/local/bin/numalaunch"], "Env": [_PATH, "PYTHONPATH=/opt/metrics"]},
        ),
    }
    (folder / "images.tar").write_bytes(_archive(images))
    with tempfile.TemporaryDirectory() as work, tarfile.open(folder / "standalone.tar", "w") as tar:
        tar.add(standalone.build(Path(work, "numalaunch")), "numalaunch")
    (folder / "injected-images.tar").write_bytes(_injected_images((folder / "standalone.tar").read_bytes()))


def _injected_images(standalone_layer):
    copier = _tar({"/bin/cp": Path("/bin/busybox").read_bytes()})
    return _archive(
        {
            "numalaunch-installer:lab": ([copier, standalone_layer], {"User": "65534:65534", "Env": [_PATH]}),
            "llama-server:lab": ([llama_image.layer()], {"Entrypoint": ["/app/llama-server"], "Env": [_PATH]}),
        }
    )


def _python_layer():
    """Debian's python3 with psutil, and /bin/sh."""
    library = Path("/usr/lib", Path(PYTHON).resolve().name)
    psutil = Path(find_spec("psutil").origin).parent
    modules = [
        path for path in (*library.glob("lib-dynload/*.so"), *psutil.glob("*.so")) if not _UNUSED.search(str(path))
    ]
    linked = subprocess.check_output(["ldd", PYTHON, *modules], text=True)
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", dereference=True) as tar:
        for path in (PYTHON, library, *sorted(set(re.findall(r"[ \t](/\S+) \(0x", linked)))):
            tar.add(path, filter=_if_used)
        tar.add(psutil, "usr/lib/python3/dist-packages/psutil", filter=_if_used)
        tar.add("/bin/busybox", "bin/sh")
        tmp = tarfile.TarInfo("tmp")
        tmp.type, tmp.mode = tarfile.DIRTYPE, 0o1777
        tar.addfile(tmp)
    return data.getvalue()


def _if_used(member):
    return None if _UNUSED.search(member.name) else member


def pool_server():
    """The files that make an image's `vllm` the stand-in pool_server.py."""
    sources = {"vllm": "pool_server.py", "health_server.py": "health_server.py"}
    return {name: Path(__file__).with_name(source).read_bytes() for name, source in sources.items()}


def _tar(files):
    """A tar file of {path: bytes}, all of them executable."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size, member.mode = len(content), 0o755
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


def _archive(images):
    """{name: (layers, config)} as `docker save` writes it, so that containerd expands a name as the kubelet does."""
    files, manifest = {}, []
    for index, (name, (layers, config)) in enumerate(images.items()):
        by_digest = {hashlib.sha256(data).hexdigest(): data for data in layers}
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in by_digest]}
        document = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs}
        files |= by_digest | {f"{index}.json": json.dumps(document).encode()}
        manifest.append({"Config": f"{index}.json", "RepoTags": [name], "Layers": list(by_digest)})
    return _tar(files | {"manifest.json": json.dumps(manifest).encode()})
