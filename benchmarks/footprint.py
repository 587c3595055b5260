"""How long `baton serve` takes to start with its model and kernels cached, its memory, and a scrape's cost."""

import json
import sys
import time
import urllib.request
from collections.abc import Callable

import psutil

import baton


def scrape_seconds(url: str, router: psutil.Process, scrapes: int = 100) -> float:
    """Every 50 ms, while a request is being answered."""
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}

    def cost(action: Callable[[], object]) -> float:
        before = sum(router.cpu_times()[:2])
        for _ in range(scrapes):
            action()
            time.sleep(0.05)
        return sum(router.cpu_times()[:2]) - before

    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()):
        return (cost(lambda: urllib.request.urlopen(f"{url}/metrics").read()) - cost(lambda: None)) / scrapes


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
        router = next(child for child in launcher.children() if child.cmdline()[-1] == "router")
        print(f"a scrape of /metrics costs the router {1000 * scrape_seconds(cluster.url, router):.1f} ms of CPU")
        print(
            f"together {sum(sizes.values()):.0f} MB; the launcher adds {launcher.memory_full_info().pss / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
