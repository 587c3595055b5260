"""Speed with speculation and without, in turn.

python -m benchmarks.speculation [--model MODEL] [--draft MODEL] [--quantization FORM] [--rounds N]

Without `--draft`, it is `--speculative ngram`.
"""

import argparse
import inspect
import statistics
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import baton
from tests.support.api import Api

CODE = inspect.getsource(textwrap.dedent) + inspect.getsource(textwrap.indent)
STORY = "Once upon a time, in a village by the sea,"
NGRAM_TASKS = {
    "rewrite code": {
        "prompt": f"{CODE}\n\n# The same file again, with `text` renamed to `source`:\n\ndef dedent(source):"
    },
    "story": {"prompt": STORY, "temperature": 0.8},
    "explain": {"prompt": "Why the sky is blue, and other questions about light.\n\n", "temperature": 0.8},
}
PROSE = ["Explain why the sky is blue.", "Describe how bread is made.", "What caused the French Revolution?"]
PROGRAMS = ["merge two sorted lists", "count the words in a file", "find the shortest path in a graph"]
TOKENS = {"ngram": 200, "draft": 96}


def draft_tasks(turn: int) -> dict[str, dict[str, object]]:
    def asking(question: str) -> str:
        return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"

    prose = asking(PROSE[turn % len(PROSE)])
    return {
        "prose": {"prompt": prose},
        "code": {"prompt": asking(f"Write a Python function to {PROGRAMS[turn % len(PROGRAMS)]}.")},
        "seeded prose": {"prompt": prose, "temperature": 0.8},
        "8 seeded streams": {"prompt": prose, "temperature": 0.8, "streams": 8, "max_tokens": 48},
    }


def run(api: Api, seed: int, streams: int = 1, **fields: object) -> tuple[float, list[list[int]]]:
    """Return the tokens a second after each stream's first, and the tokens."""

    def one(number: int) -> tuple[float, list[int]]:
        with api.stream(**fields, seed=streams * seed + number) as stream:
            stream.read(1)
            return time.monotonic(), stream.read().ids

    with ThreadPoolExecutor(streams) as pool:
        starts, replies = zip(*pool.map(one, range(streams)), strict=True)
    return sum(len(ids) - 1 for ids in replies) / (time.monotonic() - min(starts)), list(replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model", "--draft", "--quantization"):
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    kind = "draft" if options.draft else "ngram"
    tasks = draft_tasks if options.draft else lambda turn: NGRAM_TASKS
    common = {"quantization": options.quantization}
    speculating = baton.Cluster(options.model, speculative=kind, speculative_model=options.draft, **common)
    with baton.Cluster(options.model, **common) as without, speculating:
        plain, fast = Api(without.url), Api(speculating.url)
        for name in tasks(0):
            before = [fast.total(counter) for counter in ("draft_tokens", "draft_tokens_accepted")]
            pairs = []
            for turn in range(options.rounds):
                task = {"max_tokens": TOKENS[kind]} | tasks(turn)[name]
                pairs.append((run(plain, turn, **task), run(fast, turn, **task)))
            fast.assert_clean()
            drafted, accepted = fast.total("draft_tokens") - before[0], fast.total("draft_tokens_accepted") - before[1]
            ratios = [on[0] / off[0] for off, on in pairs]
            print(
                f"{name:16} {statistics.median(off[0] for off, _ in pairs):5.1f} tokens/s without; with it "
                f"{statistics.median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f}); "
                f"{accepted} of {drafted} guesses right; the same text: {all(off[1] == on[1] for off, on in pairs)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
