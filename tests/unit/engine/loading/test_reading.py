"""How much of a checkpoint each rank reads and hashes, and what the digest covers."""

import shutil
from collections import Counter
from functools import partial
from threading import current_thread

import pytest
import torch

from baton.engine.cores import CoreShare
from baton.engine.loading import weights
from baton.engine.loading.tensor_files import Stored, stored_tensors
from baton.engine.loading.weights import SafetensorsWeights
from baton.engine.models import read_config
from baton.engine.runner.engine import Engine
from baton.engine.settings import EngineSettings
from baton.protocol.ranks import Shard
from tests.support.checkpoints import make_checkpoint
from tests.support.models.published import edit_config, edit_weights
from tests.support.models.threads import on_every_rank

SETTINGS = EngineSettings(dtype="float32", device="cpu", kv_cache_tokens=16)
UP = "model.layers.0.mlp.up_proj.weight"
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """A tiny matrix then has many blocks, as a real one does."""
    monkeypatch.setattr(weights, "_BLOCK_ELEMENTS", 300)


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def digests(folder, tp_size, nodes=1):
    """Load the model on every rank, and return the digests that they arrive at."""
    on_node = tp_size // nodes

    def load(ranks):
        node, rank = divmod(ranks.shard.rank, on_node)
        source = SafetensorsWeights(folder, Shard(rank, on_node))
        Engine(read_config(folder / "config.json"), source, SETTINGS, CoreShare(1), ranks=ranks)
        return source.digest(lambda own: ranks._exchange(own)[node * on_node : (node + 1) * on_node])

    return set(on_every_rank(tp_size, load))


def size_of(stored):
    return stored.shape[0] * stored.row_bytes


@pytest.fixture
def hashed(monkeypatch):
    """The bytes that each rank hashes."""
    counts, original = Counter(), weights._hash

    def counted(block, seed):
        counts[current_thread()] += block.nbytes
        return original(block, seed)

    monkeypatch.setattr(weights, "_hash", counted)
    return counts


@pytest.fixture
def mapped(monkeypatch):
    """For each tensor, the bytes that each rank maps."""
    counts, original = {}, Stored.rows

    def counted(stored, first, end):
        counts.setdefault(stored, Counter())[current_thread()] += (end - first) * stored.row_bytes
        return original(stored, first, end)

    monkeypatch.setattr(Stored, "rows", counted)
    return counts


@pytest.mark.parametrize(("tp_size", "nodes"), [(1, 1), (2, 1), (6, 1), (6, 2)])
def test_each_node_hashes_every_byte_once_and_its_ranks_share_the_work(tiny, hashed, tp_size, nodes):
    checkpoint = sum(map(size_of, stored_tensors(tiny).values()))
    digests(tiny, tp_size, nodes)
    assert hashed.total() == nodes * checkpoint
    assert max(hashed.values()) < 1.15 * nodes * checkpoint / tp_size


def test_a_rank_maps_only_the_blocks_that_hold_its_rows(tiny, mapped):
    digests(tiny, 6)
    tensors = stored_tensors(tiny)
    for name in (UP, "model.layers.1.self_attn.q_proj.weight", "lm_head.weight"):
        stored = tensors[name]
        # The rank that hashes a block at the edge of its shard maps all of that block.
        assert size_of(stored) <= mapped[stored].total() <= 1.15 * size_of(stored)


def test_a_rank_compares_only_its_own_rows_of_a_tied_head(copy, mapped):
    edit_config(copy, tie_word_embeddings=True)
    edit_weights(copy, lambda stored: stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()})
    digests(copy, 6)
    head = stored_tensors(copy)["lm_head.weight"]
    assert mapped[head].total() == size_of(head)


def test_a_tied_head_that_differs_only_on_the_last_rank_is_used_by_all(copy):
    def nearly_tied(stored):
        head = stored["model.embed_tokens.weight"].clone()
        head[-1, -1] += 1
        return stored | {"lm_head.weight": head}

    edit_weights(copy, nearly_tied)
    untied = digests(copy, 1)
    edit_config(copy, tie_word_embeddings=True)
    assert digests(copy, 6) == untied


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_the_digest_is_the_same_on_any_ranks_nodes_and_files(tmp_path, family):
    whole = make_checkpoint(tmp_path / "whole", family=family)
    in_pieces = make_checkpoint(tmp_path / "pieces", family=family, shard_size="100KB")
    assert digests(whole, 1) == digests(in_pieces, 2) == digests(whole, 6, nodes=2)


def test_the_digest_changes_with_any_row_and_with_the_order_of_blocks(copy):
    def digest():
        ranks = [SafetensorsWeights(copy, Shard(rank, 3)) for rank in range(3)]
        for rank, source in enumerate(ranks):
            source.get(DOWN, 72, 100, part=weights.Part(1, Shard(rank, 3).part(100)))
        return ranks[0].digest(lambda _: [source._sum_of_hashes for source in ranks])

    def change_one_value(row, stored):
        stored[DOWN][row, row] += 1
        return stored

    seen = {digest()}
    for row in range(72):
        edit_weights(copy, partial(change_one_value, row))
        seen.add(digest())
    edit_weights(copy, lambda stored: stored | {DOWN: torch.roll(stored[DOWN], 2, 0)})
    seen.add(digest())
    assert len(seen) == 74
