"""`--speculative draft`: the sizes of a draft model's engine, and loading it."""

from dataclasses import replace

import torch

from baton.engine import capacity
from baton.engine.cores import CoreShare
from baton.engine.kernels import ShareMemory
from baton.engine.kv.tables import Tables
from baton.engine.loading.config import ModelConfig
from baton.engine.loading.config.schemes import at_load
from baton.engine.loading.weights import Weights
from baton.engine.runner.engine import Engine
from baton.engine.scheduler.model_drafter import DraftModel
from baton.engine.settings import EngineSettings
from baton.worker.settings import WorkerSettings

_CATCH_UP_TOKENS = {"cpu": 64, "cuda": 512}
"""The draft model takes this many of the prompts' tokens in a step, which is a fraction of its time."""
_MOST_STREAMS = 32
_STREAMS_TOKENS = 64
_STREAMS_WITH_FRAMES = 8
"""A draft model's pool has room for the recurrent state of this many streams."""


class DraftPlan:
    """A draft model before it is loaded. It runs on rank 0 alone."""

    def __init__(
        self,
        config: ModelConfig,
        worker: WorkerSettings,
        engine: EngineSettings,
        device: torch.device,
    ) -> None:
        # Whatever it guesses, the text is the same. On a CPU, fewer bytes make a guess cheaper.
        if device.type == "cpu" and config.quantization is None:
            config = replace(config, quantization=at_load("int8"))
        self._config = config
        self._catch_up_tokens = _CATCH_UP_TOKENS[device.type]
        context = min(config.context, worker.speculative_cache_tokens)
        self._settings = replace(
            engine,
            max_model_len=min(context, engine.max_model_len or context),
            max_num_seqs=min(_MOST_STREAMS, engine.max_num_seqs or _MOST_STREAMS),
            max_num_batched_tokens=self._catch_up_tokens + _STREAMS_TOKENS,
        )
        limits = capacity.choose_limits(self._settings, config, device)
        layout = capacity.choose_layout(self._settings, config, limits.context, device, 1)
        self._pages = layout.pages_for(worker.speculative_cache_tokens) * layout.tables
        self._pages += _STREAMS_WITH_FRAMES * layout.frame_pages
        on_gpu = device.type == "cuda"
        fixed = capacity.model_bytes(config, limits, layout.dtype, on_gpu=on_gpu)
        self.bytes = fixed + self._pages * layout.page_bytes

    def load(
        self,
        weights: Weights,
        cores: CoreShare,
        share_memory: ShareMemory | None,
        target: Engine,
    ) -> DraftModel:
        """Load the model, give it to the `target`'s runner, and describe it for the scheduler."""
        draft = Engine(
            self._config,
            weights,
            self._settings,
            cores,
            share_memory=share_memory,
            pages=self._pages,
        )
        target.draft_with(draft)
        layout = draft.layout
        frame = layout.frame.pages if layout.frame else 0
        return DraftModel(
            # A window's table is not made a ring, so that it grows as the others do.
            tables=Tables(layout.page_size, layout.tables, frame=frame),
            pages=draft.pages,
            context=draft.limits.context,
            streams=draft.limits.sequences,
            step_tokens=draft.limits.tokens,
            catch_up_tokens=self._catch_up_tokens,
            cost=draft.bytes_a_token / target.bytes_a_token,
            vocab_size=target.vocab_size,
        )
