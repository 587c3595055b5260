"""Build the image, and run the compose file in real containers: on Docker if it answers, and else on podman."""

import json
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.e2e.deploy.with_engine import engine_is_here
from tests.slow.containers.podman import Podman, run
from tests.slow.guards import ROOT


class Docker:
    def build(self, source, image):
        run("docker", "build", "--quiet", "--target=cpu", "--tag", image, "--file=deploy/Dockerfile", ".", cwd=source)

    def inspect(self, image, field):
        return run("docker", "image", "inspect", f"--format={field}", image, capture_output=True, text=True).stdout

    def serve(self, command):
        return subprocess.run(command).returncode


def check(engine, folder, image):
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=shutil.ignore_patterns(".[!d]*"))
    layers = []
    for _ in range(2):
        engine.build(source, image)
        layers.append(json.loads(engine.inspect(image, "{{json .RootFS.Layers}}")))
        with (source / "baton/__init__.py").open("a") as file:
            file.write("# A change.\n")
    assert layers[0] != layers[1], "a change of the source did not reach the image"
    assert layers[0][:-2] == layers[1][:-2], "a change of the source redid more than the wheel's two layers"
    print(f"The image has {int(engine.inspect(image, '{{.Size}}')) / 1e6:,.0f} MB.", flush=True)
    pytest = [sys.executable, "-m", "pytest", str(Path(__file__).with_name("check_compose.py")), *sys.argv[1:]]
    return engine.serve(["env", f"TEST_IMAGE={image}", *pytest])


def main():
    image = f"localhost/baton-test-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if engine_is_here():
            try:
                return check(Docker(), folder, image)
            finally:
                subprocess.run(["docker", "image", "rm", "--force", image], capture_output=True)
        podman = Podman(folder)
        try:
            podman.find_base()
            return check(podman, folder, image)
        finally:
            subprocess.run(["umount", "--recursive", folder / "storage/overlay"], capture_output=True)


sys.exit(main())
