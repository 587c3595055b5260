"""A podman that keeps all of its state in one folder, and touches neither the host's cgroups nor its firewall."""

import os
import shutil
import ssl
import subprocess
import sys
import time
from pathlib import Path

from tests.slow.guards import ROOT

_PACKAGES = "podman buildah crun netavark aardvark-dns catatonit iptables debootstrap"
_STAND_IN = "localhost/python-stand-in"
_HYBRID_CGROUPS = "/sys/fs/cgroup/unified"
_CONTAINERS_CONF = """
[containers]
cgroups = "disabled"
log_driver = "k8s-file"
[engine]
runtime = "crun"
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "{folder}/run/libpod"
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
"""
_STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = "{folder}/storage"
runroot = "{folder}/run/storage"
"""


def run(*command, **options):
    return subprocess.run(command, check=True, **options)


class Podman:
    def __init__(self, folder):
        if os.getuid() or not all(map(shutil.which, ("podman", "buildah", "crun", "debootstrap"))):
            sys.exit(f"This needs Docker, or else root and these packages: {_PACKAGES}")
        self._folder = folder
        self._arguments = []
        for variable, text in (("CONTAINERS_CONF", _CONTAINERS_CONF), ("CONTAINERS_STORAGE_CONF", _STORAGE_CONF)):
            (folder / variable).write_text(text.format(folder=folder))
            os.environ[variable] = str(folder / variable)
        os.environ["BUILDAH_ISOLATION"] = "chroot"

    def find_base(self):
        """Pull the Dockerfile's base, or else make a stand-in for it from Debian's packages."""
        base = "docker.io/library/python:3.11-slim-bookworm"
        if subprocess.run(["buildah", "pull", "--retry=0", base], capture_output=True).returncode:
            print("No image can be pulled, so the base is Debian 12 with its own Python.", flush=True)
            base = self._make_stand_in()
            self._arguments.append("--build-arg=TORCH_INDEX=file:///torch-index")
        self._arguments.append(f"--build-arg=PYTHON_IMAGE={base}")

    def build(self, source, image):
        command = ["buildah", "bud", "--layers", "--format=docker", *self._arguments, "--target=cpu", "--tag", image]
        run(*command, "--file=deploy/Dockerfile", ".", cwd=source, stdout=subprocess.DEVNULL)

    def inspect(self, image, field):
        return run("podman", "image", "inspect", f"--format={field}", image, capture_output=True, text=True).stdout

    def serve(self, command):
        """Run a command beside podman's Docker API, in namespaces whose end also ends every container."""
        namespaces = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "--propagation=private"]
        return subprocess.run([*namespaces, sys.executable, "-m", __name__, self._folder, *command]).returncode

    def _make_stand_in(self):
        root = self._folder / "root"
        packages = "--include=python3,python3-pip,python-is-python3,ca-certificates"
        run("debootstrap", "--variant=minbase", packages, "bookworm", root, stdout=subprocess.DEVNULL)
        (root / "usr/lib/python3.11/EXTERNALLY-MANAGED").unlink()
        shutil.rmtree(root / "var/cache/apt/archives")
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/host-authorities.pem")
        (root / "etc/pip.conf").write_text("[global]\ncert = /etc/host-authorities.pem\n")
        wheels = root / "torch-index/torch"
        run(
            sys.executable,
            "-m",
            "pip",
            "download",
            "-q",
            "--no-deps",
            "-c",
            ROOT / "constraints.txt",
            "-d",
            wheels,
            "torch",
        )
        (wheels / "index.html").write_text(
            "".join(f'<a href="{each.name}">{each.name}</a>' for each in wheels.iterdir())
        )
        with subprocess.Popen(["tar", "-C", root, "-c", "."], stdout=subprocess.PIPE) as archive:
            path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            run("podman", "import", "--quiet", "--change", path, "-", _STAND_IN, stdin=archive.stdout)
        shutil.rmtree(root)
        return _STAND_IN


def _serve_inside(folder, command):
    run("ip", "link", "set", "lo", "up")
    if os.path.ismount(_HYBRID_CGROUPS):
        run("umount", _HYBRID_CGROUPS)  # crun refuses the hybrid layout. Only this namespace's view changes.
    socket = folder / "api.sock"
    service = subprocess.Popen(
        ["podman", "system", "service", "--time=0", f"unix://{socket}"], stderr=subprocess.DEVNULL
    )
    while service.poll() is None and not socket.exists():
        time.sleep(0.1)
    # catatonit reaps the containers' monitors, which this namespace's first process inherits.
    os.execvpe("catatonit", ["catatonit", "--", *command], os.environ | {"DOCKER_HOST": f"unix://{socket}"})


if __name__ == "__main__":
    _serve_inside(Path(sys.argv[1]), sys.argv[2:])
