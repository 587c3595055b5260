"""One rank of a worker as a process: it loads the model, and then serves or follows."""

import logging
import secrets
import socket
from dataclasses import asdict, replace
from pathlib import Path

from baton.engine import preflight
from baton.engine.capacity import choose_device, choose_tables, cuda_version, require_gpus
from baton.engine.cores import CoreShare, usable_cores
from baton.engine.kv.cache.host_memory import HostMemory
from baton.engine.kv.disk.rank import DiskRank
from baton.engine.kv.hisparse.allocator import BufferAllocator
from baton.engine.loading.weights import DummyWeights, SafetensorsWeights, Weights
from baton.engine.ranks import ALONE
from baton.engine.runner.engine import Engine
from baton.engine.scheduler.drafters import Drafter, NgramDrafter
from baton.engine.scheduler.limits import SchedulerLimits
from baton.engine.scheduler.model_drafter import ModelDrafter
from baton.engine.settings import EngineSettings
from baton.protocol.address import join_address, split_address
from baton.protocol.fingerprint import Fingerprint
from baton.protocol.ranks import Shard
from baton.settings.garbage_collector import quieten_collector
from baton.transport.handoff.pages import Pages, TestPage
from baton.transport.links.clock import AwakeClock
from baton.transport.links.zmq_network import CUT_OFF_BYTES, ZmqNetwork
from baton.transport.movers.choice import MoverChoice
from baton.transport.settings import LinkSettings, TransportSettings
from baton.worker.build import Machine, build_worker
from baton.worker.card import CardOptions, TextFiles
from baton.worker.draft_model import DraftPlan
from baton.worker.first_touch import DISK_LEAD_BYTES, FirstTouch
from baton.worker.halves import Role
from baton.worker.loop import Report, WorkerLoop
from baton.worker.lower_tiers import open_disk, open_folder, open_host_memory
from baton.worker.model_files import ModelFiles, find_files
from baton.worker.settings import WorkerSettings
from baton.worker.shared_weights import WeightSharing
from baton.worker.tp.follower import Follower
from baton.worker.tp.group import TpGroup
from baton.worker.tp.loop import FollowerLoop
from baton.worker.tp.meeting import Meeting
from baton.worker.tp.pages import GroupPages
from baton.worker.tp.place import RankPlace

log = logging.getLogger(__name__)

_CHEAP_STEP_TOKENS = {"cpu": 16, "cuda": 32}
"""The default size, in tokens, up to which drafts may fill a step.

On a CPU, more tokens make a step much slower. On a GPU, a step with drafts cannot overlap the next.
"""
_CHEAP_PACKED_STEP_TOKENS = _CHEAP_STEP_TOKENS | {"cpu": 8}
"""A CPU reads quantized weights so much sooner that fewer tokens' arithmetic hides behind that."""
_OVERLAP_FROM = {"cpu": 32, "cuda": 1}
"""The batch size at which overlap scheduling starts.

On a CPU the loop and the step share the cores, so overlap pays only where bookkeeping is long.
"""


class WorkerProcess:
    """Owns one rank's engine and movers. Making one meets the other ranks and loads the model."""

    def __init__(
        self,
        role: Role,
        place: RankPlace,
        settings: WorkerSettings,
        engine_settings: EngineSettings,
        transport: TransportSettings,
        card_options: CardOptions,
    ) -> None:
        self._role = role
        self._settings = settings
        require_gpus(engine_settings, place.on_this_node.tp_size)
        self._engine_settings = engine_settings.for_rank(place.on_this_node)
        self._device = choose_device(self._engine_settings)
        preflight.use_device(self._device)
        if warning := preflight.unseen_gpu(engine_settings):
            log.warning("%s", warning)
        self._meeting = self._meet(place, transport) if place.shard.tp_size > 1 else None
        self._ranks = self._meeting.ranks if self._meeting else ALONE
        self._movers = self._choose_movers(place, transport)
        self._cores = self._share_cores(place)
        self._folder = open_folder(settings, place.on_this_node)

        files = find_files(settings, engine_settings)
        self._config = files.model.config
        text = TextFiles(files.model.folder)
        weights = self._open_weights(files.model.folder, place.on_this_node)
        self.engine, self._drafter = self._load(weights, None if place.shard.rank else files.draft)
        self._tables = choose_tables(
            self.engine.layout,
            self.engine.limits,
            only_prompts=role.name == "prefill",
            many_prompts=role.name == "flex",
        )

        fingerprint = self._fingerprint(text, weights)
        if self._meeting:
            self._meeting.agree(asdict(fingerprint))
        self._card = text.card(card_options, fingerprint, self._config.vocab_size)

    async def serve(
        self, listener: socket.socket, links: LinkSettings, report: Report | None
    ) -> int:
        """Run as rank 0 until told to stop, and return the exit code."""
        clock = AwakeClock()
        network = ZmqNetwork(links, clock)
        machine = self._machine(network)
        worker = build_worker(
            self._role, self._settings, machine, network, clock, secrets.token_hex(8)
        )
        self._announce(listener, machine, worker.core.profile.limits.pool_tokens)
        network.listen(listener, worker)
        quieten_collector()
        loop = WorkerLoop(worker, self.engine, network, self._cores, report)
        return await loop.run()

    async def follow(self, links: LinkSettings) -> int:
        """Run as any other rank until rank 0 has gone, and return the exit code."""
        meeting = self._meeting
        assert meeting is not None and meeting.listener is not None
        network = ZmqNetwork(links, AwakeClock())
        host_memory = self._host_memory(network)
        pages = self._own_pages(network)
        meeting.test_pages(pages.make_test_page()[0])
        loop = FollowerLoop(network, self.engine, self._cores)
        disk = self._disk(network)
        follower = Follower(
            pages, host_memory, disk, self._tables.count, meeting.token, loop.launch
        )
        # One step may bring many long page tables, so its frame may be larger than a peer's.
        network.listen(meeting.listener, follower, CUT_OFF_BYTES)
        quieten_collector()
        return await loop.run(follower, self._settings.drain_timeout)

    def _open_weights(self, folder: Path, on_this_node: Shard) -> Weights:
        if self._settings.is_dummy:
            return DummyWeights(self._device)
        return SafetensorsWeights(folder, on_this_node)

    def _load(self, weights: Weights, draft: ModelFiles | None) -> tuple[Engine, Drafter | None]:
        settings = self._engine_settings
        sharing = WeightSharing() if settings.share_weights else None
        plan = draft and DraftPlan(draft.config, self._settings, settings, self._device)
        engine = Engine(
            self._config,
            weights,
            settings,
            self._cores,
            self._movers.pool_memory,
            self._ranks,
            sharing,
            bytes_beside=plan.bytes if plan else 0,
        )
        if draft and plan:
            own_weights = self._open_weights(draft.folder, Shard())
            return engine, ModelDrafter(plan.load(own_weights, self._cores, sharing, engine))
        return engine, NgramDrafter() if self._settings.speculative == "ngram" else None

    def _meet(self, place: RankPlace, transport: TransportSettings) -> Meeting:
        """Wait for the other ranks, and check that they were given the same flags."""
        meeting = Meeting(place, self._device)
        engine_flags = replace(self._engine_settings, device=self._device.type, place=0, places=0)
        meeting.agree(
            {
                "role": self._role.name,
                "transport": transport.transport,
                **asdict(engine_flags),
                "load_format": self._settings.load_format,
                "disk_cache_dir": self._settings.disk_cache_dir is not None,
                "drain_timeout": self._settings.drain_timeout,
            }
        )
        return meeting

    def _choose_movers(self, place: RankPlace, transport: TransportSettings) -> MoverChoice:
        advertised = self._settings.advertise_address
        if advertised and not place.settings.node_rank and not transport.mooncake_host:
            transport = replace(transport, mooncake_host=split_address(advertised)[0])
        host = self._meeting.host if self._meeting else place.host
        return MoverChoice(
            transport, self._role.name == "prefill", host, cuda_version(self._device)
        )

    def _share_cores(self, place: RankPlace) -> CoreShare:
        cores = self._settings.threads or usable_cores()
        if self._settings.core_board_fd is None:
            # With no launcher's board to show who is busy, the ranks split the cores for good.
            cores = max(1, cores // place.on_this_node.tp_size)
        return CoreShare(cores, self._settings.core_board_fd, self._engine_settings.place)

    def _fingerprint(self, text: TextFiles, weights: Weights) -> Fingerprint:
        layout = self.engine.layout
        return Fingerprint(
            architecture=self._config.architecture,
            rope=str(self._config.rope),
            kv_dtype=layout.kv_dtype,
            page_size=layout.page_size,
            page_layout=layout.name,
            tokenizer=text.tokenizer_digest,
            weights=weights.digest(self._meeting.gather_on_node if self._meeting else None),
            quantization=str(self._config.quantization or "none"),
        )

    def _machine(self, network: ZmqNetwork) -> Machine:
        engine, meeting = self.engine, self._meeting
        limits = engine.limits
        kind = engine.device.type
        cheap_tokens = (
            _CHEAP_PACKED_STEP_TOKENS if self._config.quantization else _CHEAP_STEP_TOKENS
        )
        host_memory = self._host_memory(network)
        pages = GroupPages(self._own_pages(network), TpGroup())
        if meeting:
            pages.followers_test_pages = meeting.test_pages(TestPage({}, b""))
            pages.group.lead(network, meeting.followers, meeting.token)
        machine = Machine(
            card=self._card,
            vocab_size=self._config.vocab_size,
            context=limits.context,
            tables=self._tables,
            limits=SchedulerLimits(
                limits.sequences, limits.tokens, limits.logit_rows, _OVERLAP_FROM[kind]
            ),
            cheap_step_tokens=cheap_tokens[kind],
            pool_pages=engine.pages,
            pages=pages,
            host_tiers=[host_memory] if host_memory else [],
            disk=self._disk(network),
            drafter=self._drafter,
            rank_pids=meeting.pids if meeting else (),
        )
        if engine.buffers:
            buffers = BufferAllocator(engine.buffers.sizes, limits.sequences, engine.buffers.totals)
            machine = replace(machine, buffers=buffers)
        if self._role.name != "prefill" and kind == "cpu":
            store, lead = engine.store, DISK_LEAD_BYTES if self._folder else 0
            first_touch = FirstTouch(store.address, store.page_bytes, lead, engine.pages)
            machine = replace(machine, on_pool_growth=first_touch.reach)
        return machine

    def _own_pages(self, network: ZmqNetwork) -> Pages:
        address = self._meeting.address_for_peers if self._meeting else ""
        self.engine.store.wake_with(network.wake)
        movers = self._movers.open(self.engine.store, network, address)
        return Pages(self.engine.store, movers, self._ranks.shard, self._config.kv_heads)

    def _host_memory(self, network: ZmqNetwork) -> HostMemory | None:
        if not self._settings.enable_prefix_caching:
            return None
        return open_host_memory(self.engine, self._engine_settings.host_cache_tokens, network.wake)

    def _disk(self, network: ZmqNetwork) -> DiskRank | None:
        if self._folder is None:
            return None
        return open_disk(
            self._folder,
            self._settings.disk_cache_tokens,
            self.engine,
            self._card.fingerprint,
            self._ranks.shard,
            self._config.kv_heads,
            network.wake,
        )

    @property
    def _precision(self) -> str:
        quantization = self._config.quantization
        return self.engine.layout.kv_dtype + (
            f", weights in {quantization}," if quantization else ""
        )

    def _announce(self, listener: socket.socket, machine: Machine, pool_tokens: int) -> None:
        engine = self.engine
        tp_size = self._ranks.shard.tp_size
        log.info(
            "ready at %s: %s on %s%s, a pool of %d tokens (%d MiB)%s, pages can move by %s",
            join_address(*listener.getsockname()[:2]),
            self._precision,
            engine.device,
            f" and {tp_size - 1} more" if tp_size > 1 else "",
            pool_tokens,
            tp_size * engine.pages * engine.layout.page_bytes >> 20,
            f" on the host with {engine.buffers.sizes}" if engine.buffers else "",
            ", ".join(
                f"{name} ({detail})" for name, detail in machine.pages.movers.details.items()
            ),
        )
        if (
            engine.buffers
            and not engine.buffers.sizes.index_keys_on_device
            and engine.device.type == "cuda"
        ):
            log.warning(
                "every step reads its index keys from the host; with a lower --host-cache-tokens they would fit"
            )
