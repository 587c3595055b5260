"""Roll two prefill and two decode workers to other weights, under load and behind two routers.

python -m benchmarks.rollout

The model is a tiny random one whose steps are slowed to 10 ms, so that a start is quick.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.rollout import roll_under_load

_LONGEST_WAIT_SECONDS = 2


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        replies = roll_under_load(Path(folder))
    counts = Counter(reply.weights for reply in replies)
    longest = max(reply.longest_wait for reply in replies)
    print(f"{len(replies)} requests: {counts['old']} old, {counts['new']} new, {counts[None]} failed or mixed")
    print(f"the longest wait for a token was {longest:.2f} s")
    return int(bool(counts[None]) or longest > _LONGEST_WAIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
