"""How long `baton serve` takes to start with its model and kernels cached, and how much memory it then holds."""

import json
import sys
import time
import urllib.request

import psutil

import baton


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else None
    with baton.Cluster(model):
        pass  # downloads and compiles, if need be
    started = time.monotonic()
    with baton.Cluster(model) as cluster:
        print(f"a second start is ready after {time.monotonic() - started:.1f} s")
        body = {"prompt": list(range(100, 700)), "max_tokens": 64, "n": 4, "logprobs": 1}
        urllib.request.urlopen(f"{cluster.base_url}/completions", json.dumps(body).encode()).read()
        launcher = psutil.Process(cluster.pid)
        sizes = {child.cmdline()[-1]: child.memory_full_info().pss / 1e6 for child in launcher.children()}
        print(
            "PSS in MB after a request, with the pool pages that it touched:", {n: round(s) for n, s in sizes.items()}
        )
        print(
            f"together {sum(sizes.values()):.0f} MB; the launcher adds {launcher.memory_full_info().pss / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
