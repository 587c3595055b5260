"""Take each guard out of a copy of the source, and show that its test then fails.

python -m tests.slow.guards [WORD ...]      only the guards whose test has one of these in its name
"""

import compileall
import os
import py_compile
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

ROOT = Path(__file__).parents[2]
JOBS = 3


def guards():
    return tomllib.loads((ROOT / "tests/slow/guards.toml").read_text())["guard"]


def file_of(test):
    (path,) = [path for path in (ROOT / "tests").rglob("test_*.py") if f"def {test}" in path.read_text()]
    return path.relative_to(ROOT)


def run(test, copy, seconds):
    arguments = ["-xq", f"--timeout={seconds}", "--override-ini=timeout_func_only=true", file_of(test), "-k", test]
    environment = os.environ | {"PYTHONPATH": str(copy), "OMP_NUM_THREADS": "1"}  # for the processes that it starts
    return subprocess.run(
        [sys.executable, "-B", "-m", "pytest", *arguments], cwd=copy, env=environment, capture_output=True
    )


def run_without(guard, copy, seconds):
    path = copy / guard["file"]
    source = path.read_text()
    path.write_text(source.replace(guard["code"], guard["without"]))
    try:
        return run(guard["test"], copy, seconds).stdout
    finally:
        path.write_text(source)


def caught(guard, copy):
    # A missing guard often shows as a hang, so the first wait is short.
    for seconds in (30, 300):
        printed = run_without(guard, copy, seconds)
        if b"Failed: Timeout" not in printed:
            return b"1 failed" in printed
        # A test that is as slow with its guard shows nothing by timing out.
        if not run(guard["test"], copy, seconds).returncode:
            return True
    return False


def new_copy(folder):
    ignored = shutil.ignore_patterns(".*", "__pycache__")
    copy = shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)
    # Bytecode goes by the source's hash, so that an edit of the same size in the same second is seen too.
    compileall.compile_dir(copy, quiet=2, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
    return copy


def main():
    chosen = [guard for guard in guards() if any(word in guard["test"] for word in sys.argv[1:] or [""])]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(JOBS) as pool:
        # Or the first test would spend its time compiling, and end in an error that shows nothing.
        subprocess.run([sys.executable, "-m", "tests.support.compile_kernels", "float32"], cwd=ROOT, check=True)
        idle_copies = SimpleQueue()
        for number in range(JOBS):
            idle_copies.put(new_copy(Path(folder) / str(number)))

        def is_missed(guard):
            copy = idle_copies.get()
            failed = caught(guard, copy)
            idle_copies.put(copy)
            print("caught" if failed else "MISSED", guard["file"], guard["test"], flush=True)
            return not failed

        missed = sum(pool.map(is_missed, chosen))
    print(f"{len(chosen)} guards, {missed} missed")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
