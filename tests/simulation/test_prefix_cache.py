"""The prefix cache in the pools."""

import pytest

from baton.protocol.prefix import extend_keys
from baton.protocol.requests import Prompt
from tests.simulation.simulator.cache_scenes import forget, pages_moved, push_out, served, text, total, whole
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.model import MODELS, PAGE_SIZE
from tests.simulation.simulator.scenes import counter, held

CHUNK = 8


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("warm", [(), ("prefill-0",), ("decode-0",), ("prefill-0", "decode-0")], ids=str)
def test_every_length_gives_the_reference_wherever_it_is_warm(model, warm):
    cluster = SimulatedCluster(model=model, step_tokens=CHUNK)
    for length in (1, 2, *(edge + off for edge in (PAGE_SIZE, CHUNK, 3 * CHUNK) for off in (-1, 0, 1, 2))):
        prompt = text(length, seed=length)
        assert served(cluster, prompt, max_tokens=6).cached_tokens == 0
        for name in {"prefill-0", "decode-0"}.difference(warm):
            forget(cluster, name)
        assert served(cluster, prompt, max_tokens=6).cached_tokens == (whole(length - 1) if warm else 0)
        cluster.flush()


@pytest.mark.parametrize(
    ("forgets", "moved", "computed"), [((), 3, 10), (("prefill-0",), 3, 10), (("decode-0",), 8, 10)], ids=str
)
def test_only_what_decode_lacks_moves_and_only_what_both_lack_is_computed(forgets, moved, computed):
    cluster = SimulatedCluster()
    served(cluster, text(21))
    for name in forgets:
        forget(cluster, name)
    before = pages_moved(cluster), counter(cluster["prefill-0"], "computed_tokens")
    assert served(cluster, text(20) + text(11, seed=1)).cached_tokens == 20
    after = pages_moved(cluster), counter(cluster["prefill-0"], "computed_tokens")
    assert (after[0] - before[0], after[1] - before[1]) == (moved, computed)


@pytest.mark.parametrize(("added", "prefilled_by"), [(6, "local"), (7, "prefill-0")])
def test_decode_computes_a_long_prompt_itself_when_little_of_it_is_uncached(added, prefilled_by):
    cluster = SimulatedCluster(local_prefill_tokens=6)
    served(cluster, text(41))
    assert served(cluster, text(40) + text(added, seed=1)).prefilled_by == [prefilled_by]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("workers", [{"prefill": 0}, {}, {"prefill": 2, "decode": 2}], ids=str)
def test_prompts_that_arrive_together_compute_their_prefix_once(model, workers):
    cluster = SimulatedCluster(model=model, pages=200, slots=8, **workers)
    streams = [cluster.ask([*text(40), own, *text(4, own)], max_tokens=1) for own in range(4)]
    cluster.finish()
    assert total(cluster, "computed_tokens") == 40 + 4 * 5
    assert sorted(stream.cached_tokens for stream in streams) == [0, 40, 40, 40]


def test_those_that_wait_for_a_prefix_go_on_when_its_computer_is_aborted():
    cluster = SimulatedCluster(pages=100)
    first, second = (cluster.ask([*text(60), own, own], max_tokens=2) for own in (1, 2))
    cluster.run_until(lambda: pages_moved(cluster))
    assert held(cluster["decode-0"], "queue_places") == 1
    first.abort()
    cluster.finish()
    assert second.finished and second.cached_tokens == 0


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("prefill", [0, 1])
def test_an_aborted_prompt_leaves_nothing(model, prefill):
    cluster = SimulatedCluster(model=model, prefill=prefill, pages=100)
    stream = cluster.ask(text(90))
    cluster.run_until(lambda: total(cluster, "computed_tokens") > 40)
    stream.abort()
    cluster.finish()
    assert all(worker.empty for name, worker in cluster.processes.items() if name != "router-0")


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("ending", ["length", "stop string", "hang-up"])
def test_the_next_turn_finds_the_reply_unless_it_was_abandoned(model, ending):
    cluster = SimulatedCluster(model=model)
    turn = cluster.ask(text(10), max_tokens=20 if ending == "length" else 60)
    cluster.run_until(lambda: len(turn.tokens) >= 20)
    turn.abort(completed=ending == "stop string")
    cluster.finish()
    cached = served(cluster, text(10) + turn.expected[:30] + text(5, seed=1)).cached_tokens
    assert cached == 8 if ending == "hang-up" else cached >= 28


def test_a_conversation_is_kept_whole_though_another_copy_of_its_start_came_and_went():
    cluster = SimulatedCluster(pages=40, step_seconds=0.05)
    turn, other = cluster.ask(text(41), max_tokens=60), cluster.ask(text(8) + text(33, seed=1), max_tokens=1)
    cluster.run_until(lambda: other.finished)
    cluster["decode-0"].index.evict(list(cluster["decode-0"].pool._idle), save=False)
    cluster.finish()
    assert served(cluster, text(41) + turn.expected + [1]).cached_tokens == 100


def test_the_least_recently_used_prompt_goes_first_and_from_its_end():
    cluster = SimulatedCluster(prefill=0, pages=12)
    old, older, new = (text(17, seed) for seed in range(3))
    for prompt in (old, older, old, new):
        served(cluster, prompt)
    assert [served(cluster, prompt).cached_tokens for prompt in (old, new, older)] == [16, 16, 12]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tier", ["pool", "host"])
@pytest.mark.parametrize("other", [{"tenant": "b"}, {"cache_salt": "t"}, {"tenant": "as", "cache_salt": ""}], ids=str)
def test_tenants_and_salts_share_nothing_in_any_tier(model, tier, other):
    cluster, own = SimulatedCluster(model=model, pages=24, host_pages=(500,)), {"tenant": "a", "cache_salt": "s"}
    served(cluster, text(21), **own)
    if tier == "host":
        push_out(cluster)
    assert served(cluster, text(21), **own | other).cached_tokens == 0
    assert total(cluster, "host_pages_loaded") == total(cluster, "cached_tokens") == 0
    assert served(cluster, text(21), **own).cached_tokens == 20
    assert bool(total(cluster, "host_pages_loaded")) == (tier == "host")


def test_a_key_stands_for_every_earlier_token_and_for_its_place():
    def keys(tokens):
        extend_keys(found := [], Prompt(tokens), tokens, 2)
        return found

    assert keys([1, 2, 3, 4, 5]) == keys([1, 2, 3, 4]) != keys([1, 2, 3])
    assert len({*keys([1, 2, 1, 2]), *keys([2, 1, 1, 2]), *keys([1, 2 + 2**16, 1, 2])}) == 6


def test_a_prompt_that_wants_its_logprobs_reads_no_cache_but_fills_it():
    cluster = SimulatedCluster()
    hits = [served(cluster, text(21), prompt_logprobs=wanted).cached_tokens for wanted in (0, 0, None)]
    assert hits == [0, 0, 20]


def test_a_flush_harms_no_request_under_way_and_none_of_them_refills_the_cache():
    cluster = SimulatedCluster(pages=100)
    served(cluster, text(21))
    streams = [cluster.ask(text(21), max_tokens=40), cluster.ask(text(120, seed=1), max_tokens=4)]
    cluster.run_until(lambda: streams[0].tokens and held(cluster["prefill-0"], "seats"))
    cluster.flush()
    cluster.finish()
    assert all(stream.finished for stream in streams)


def test_with_caching_off_nothing_is_kept():
    cluster = SimulatedCluster(caching=False)
    assert [served(cluster, text(21)).cached_tokens for _ in range(2)] == [0, 0]
    assert cluster["prefill-0"].empty and cluster["decode-0"].empty


def damage_a_shared_prefix(decoders, own_tokens, seconds):
    """Prompts with a cached prefix are under way, with its checksums made, when one bit of it flips."""
    cluster = SimulatedCluster(decode=decoders, pages=100, transports="mooncake", step_seconds={"prefill": 0.2})
    served(cluster, text(21))
    prefill = cluster["prefill-0"]
    for number in range(decoders):
        forget(cluster, f"decode-{number}")
    cluster.world.reads_held_until = cluster.world.now + seconds
    streams = [cluster.ask(text(20) + text(tokens, seed)) for seed, tokens in enumerate(own_tokens, 1)]
    cluster.run_until(lambda: held(prefill, "seats") == len(streams))
    cluster.world.run(0.5)
    prefill.engine.memory[next(iter(prefill.scheduler.running)).pages[0, 0]][0] ^= 1
    return cluster, streams


def test_pages_that_were_computed_from_a_damaged_one_leave_the_cache():
    cluster, streams = damage_a_shared_prefix(3, [60, 60], seconds=3)
    streams.append(cluster.ask(text(20) + text(60, seed=3)))
    cluster.finish()
    assert all(stream.finished for stream in streams) and total(cluster, "checksum_failures")


def test_a_page_damaged_in_prefills_pool_reaches_nobody_though_another_prompt_shares_it():
    cluster, streams = damage_a_shared_prefix(2, [8], seconds=2)
    streams.append(cluster.ask(text(20) + text(120, seed=2)))  # Its checksums are of the damaged bytes.
    cluster.finish()
    assert all(stream.finished for stream in streams) and total(cluster, "checksum_failures")
    forget(cluster, "decode-0")
    assert served(cluster, text(25)).cached_tokens == 20
