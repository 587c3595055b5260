from collections import Counter

import pytest

from tests.simulation.simulator.chaos import simulate
from tests.simulation.simulator.planted import PLANTED
from tests.simulation.simulator.world import Violation

SEEDS = [*range(150), 169, 180, 184, 198, 227, 228, 232, 241, 249, 260, 283, 300, 307, 358, 3216, 6097]
"""The last ones reach rare paths: bad checksums, failed loads, a preemption amid urgent requests, a slow exit."""
TRY_FIRST = {
    "transfers_share_a_release": 1842,
    "page_reused_during_load": 91,
    "draft_pushes_window_out": 17,
    "device_copy_not_quarantined": 15,
    "remote_read_not_fenced": 2603,
    "priority_never_yields": 96,
    "load_unverified": 40,
    "leaked_checkpoint": 73,
    "disk_entry_unverified": 137,
    "computed_reported_as_cached": 164,
    "no_checksum": 17,
    "frame_overrun": 18,
}
"""Seeds that have caught the rarer bugs. If one no longer does, `--plant` finds another."""


@pytest.mark.timeout(900)  # it only computes, so it takes many times as long while other tests share its core
def test_no_seed_breaks_an_invariant():
    happened = Counter()
    for seed in SEEDS:
        try:
            happened += simulate(seed)
        except Exception as error:
            error.add_note(f"replay with: python -m tests.simulation.simulator --first {seed} --seeds 1")
            raise
    paths = ["finished", "aborted", "queue_full", "failovers", "preemptions", "checksum_failures", "late_landings"]
    paths += ["cached_tokens", "checkpoints", "host_pages_loaded", "cache_loads_failed", "ranks"]
    paths += ["draft_tokens_accepted", "hisparse", "overlapped", "mask_late", "discarded", "failed_releases"]
    paths += ["on_device", "cuda_ipc", "hold_device", "model_guesses", "recurrent"]
    paths += ["tokens_from_peer", "tokens_from_disk", "reads_failed", "disk_errors", "cached_tokens_exact"]
    paths += ["migrations_in", "migrations_struck", "reads_struck", "flex", "prompts_turned_away"]
    for path in paths:
        assert happened[path] > 5, f"the seeds hardly reach {path}"


def test_a_seed_replays_its_run():
    assert [simulate(seed) for seed in range(5)] == [simulate(seed) for seed in range(5)]


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(bug):
    with PLANTED[bug](), pytest.raises(Violation):
        for seed in (TRY_FIRST.get(bug, 0), *SEEDS):
            simulate(seed)
