"""Running a program from the clients' own environment, which CLIENTS_VENV names."""

import os
import subprocess
from pathlib import Path


def run(folder, tool, *arguments):
    command = [Path(os.environ["CLIENTS_VENV"]).resolve() / "bin" / tool, *map(str, arguments)]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets"), "no_proxy": "*"}
    subprocess.run(command, cwd=folder, env=os.environ | offline, check=True)
