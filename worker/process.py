"""Putting a worker together: load the model, build the role, and serve it."""

import gc
import logging
import os
import secrets
import socket
from dataclasses import replace

from engine.capacity import choose_device, choose_tables, cuda_version
from engine.config import ModelConfig, read_config
from engine.cores import CoreShare, usable_cores
from engine.engine import Engine
from engine.hub import find_model
from engine.pool import PagePool
from engine.scheduler import Scheduler
from engine.settings import EngineSettings
from engine.weights import DummyWeights, SafetensorsWeights, Weights
from protocol.address import join_address, split_address
from protocol.door import Limits
from protocol.fingerprint import Fingerprint
from protocol.messages import ModelCard
from protocol.quota import Allowance
from transport.clock import AwakeClock
from transport.handoff import Handoffs
from transport.movers.choice import MoverChoice
from transport.quarantine import Quarantine
from transport.settings import LinkSettings, TransportSettings
from transport.zmq_network import ZmqNetwork
from worker.caching import make_cache
from worker.card import TextFiles
from worker.loop import Report, WorkerLoop
from worker.role import Profile, Role
from worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_QUEUED_POOLS = 16
"""By default, a tenant may queue prompts that would fill the pool this many times."""


class Worker:
    def __init__(
        self,
        role: type[Role],
        listener: socket.socket,
        settings: WorkerSettings,
        engine_settings: EngineSettings,
        transport: TransportSettings,
    ) -> None:
        self._role = role
        self._listener = listener
        self._settings = settings
        device = choose_device(engine_settings)
        cuda = cuda_version(device)
        advertised = split_address(settings.advertise_address)[0] if settings.advertise_address else None
        transport = replace(transport, mooncake_host=transport.mooncake_host or advertised)
        self._movers = MoverChoice(transport, role.name == "prefill", listener.getsockname()[0], cuda)
        self._cores = CoreShare(settings.threads or usable_cores(), settings.core_board_fd, engine_settings.place)
        dummy = settings.load_format == "dummy"
        folder = find_model(settings.model, with_weights=not dummy)
        config, text = read_config(folder / "config.json"), TextFiles(folder)
        weights: Weights = DummyWeights(device) if dummy else SafetensorsWeights(folder)
        self.engine = Engine(config, weights, engine_settings, self._cores, self._movers.pool_memory)
        layout = self.engine.layout
        self._tables = choose_tables(layout, self.engine.limits, only_prompts=role.name == "prefill")
        self._host_pages = layout.pages_for(engine_settings.host_cache_tokens) * layout.tables
        fingerprint = Fingerprint(
            architecture=config.architecture,
            rope=str(config.rope),
            kv_dtype=str(layout.dtype).removeprefix("torch."),
            page_size=layout.page_size,
            page_layout=layout.name,
            tokenizer=text.tokenizer_digest,
            weights=weights.digest(),
        )
        self._profile = self._make_profile(config, text.card(settings.model, fingerprint, config.vocab_size))

    async def serve(self, links: LinkSettings, report: Report | None) -> int:
        """Run until told to stop, and return the exit code."""
        engine, settings, profile, clock = self.engine, self._settings, self._profile, AwakeClock()
        fingerprint = profile.card.fingerprint
        network = ZmqNetwork(links, clock)
        pool, limits = PagePool(engine.pages), engine.limits
        scheduler = Scheduler(pool, self._tables, limits.sequences, limits.tokens, limits.logit_rows)
        cache = make_cache(scheduler, engine.store, self._host_pages, settings, network.wake)
        movers = self._movers.open(engine.store, network.wake)
        handoffs = Handoffs(
            engine.store, movers, Quarantine(pool), fingerprint, clock, settings.handoff_timeout, settings.kv_checksums
        )
        role = self._role(profile, scheduler, cache, handoffs, network)
        log.info(
            "ready at %s: %s on %s, a pool of %d tokens (%d MiB), pages can move by %s",
            join_address(*self._listener.getsockname()[:2]),
            fingerprint.kv_dtype,
            engine.device,
            profile.limits.pool_tokens,
            engine.pages * engine.layout.page_bytes >> 20,
            ", ".join(f"{name} ({detail})" for name, detail in movers.details.items()),
        )
        network.listen(self._listener, role)
        gc.freeze()  # or each full collection would walk all of torch, and pause every stream
        return await WorkerLoop(role, network, engine.run, self._cores, report).run()

    def _make_profile(self, config: ModelConfig, card: ModelCard) -> Profile:
        settings, engine, incarnation = self._settings, self.engine, secrets.token_hex(8)
        pool_tokens = self._tables.longest(engine.pages, engine.limits.context)
        queued_tokens = (
            _QUEUED_POOLS * pool_tokens if settings.max_queued_tokens is None else settings.max_queued_tokens
        )
        return Profile(
            id=settings.worker_id or f"{self._role.name}-{incarnation[:6]}",
            incarnation=incarnation,
            pid=os.getpid(),
            card=card,
            limits=Limits(
                self._role.name,
                config.vocab_size,
                engine.limits.context,
                pool_tokens,
                settings.local_prefill_tokens,
                settings.enable_prefix_caching,
            ),
            allowance=Allowance(
                sequences=engine.limits.sequences + settings.max_queued_seqs,
                pages=self._tables.blocks_for(pool_tokens + queued_tokens),
            ),
            advertised=settings.advertise_address,
            serves_metrics=settings.metrics_port is not None,
            step_timeout=settings.step_timeout,
            drain_timeout=settings.drain_timeout,
        )
