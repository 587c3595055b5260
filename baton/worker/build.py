"""Putting a `Worker` together. Production and the simulator both call `build_worker`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.engine.kv.cache.checkpoints import CheckpointPolicy
from baton.engine.kv.cache.host import HostTier
from baton.engine.kv.cache.host_memory import HostMemory, Trip
from baton.engine.kv.disk.rank import DiskRank
from baton.engine.kv.hisparse.allocator import BufferAllocator
from baton.engine.kv.manager import KVManager
from baton.engine.kv.pool import PagePool
from baton.engine.kv.tables import Tables
from baton.engine.scheduler.drafters import Drafter
from baton.engine.scheduler.limits import SchedulerLimits
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.speculation import Speculation
from baton.protocol.door import Limits
from baton.protocol.ledger import Ledger
from baton.protocol.messages import ModelCard
from baton.protocol.orders import HostCopy
from baton.protocol.outcome import Outcome
from baton.protocol.quota import Allowance
from baton.transport.handoff.ends import Handoffs
from baton.transport.links.clock import Clock
from baton.transport.links.link import Network
from baton.worker.halves import Core, Role
from baton.worker.health import Health
from baton.worker.journal import Journal
from baton.worker.profile import Profile
from baton.worker.settings import WorkerSettings
from baton.worker.sharing.disk_tier import DiskTier
from baton.worker.sharing.fetches import FetchTools
from baton.worker.sharing.lender import Lender
from baton.worker.sharing.peers import Peers
from baton.worker.sharing.prefetcher import Prefetcher
from baton.worker.sharing.rates import FetchRates
from baton.worker.step_costs import LEAST_LOCAL_TOKENS, StepCosts
from baton.worker.tp.group import TpGroup
from baton.worker.tp.pages import GroupPages
from baton.worker.worker import Worker

_QUEUED_POOLS = 16
"""By default, a tenant may queue prompts that would fill the pool this many times."""


@dataclass(frozen=True)
class Machine:
    """What loading a model has settled, and the parts that touch real memory.

    The simulator fills it with stand-ins.
    """

    card: ModelCard
    vocab_size: int
    context: int
    tables: Tables
    limits: SchedulerLimits
    cheap_step_tokens: int
    """Up to this many tokens, a step takes hardly longer than one of a single token."""
    pool_pages: int
    pages: GroupPages
    host_tiers: Sequence[HostMemory] = ()
    disk: DiskRank | None = None
    buffers: BufferAllocator | None = None
    drafter: Drafter | None = None
    on_pool_growth: Callable[[int], None] = lambda pages: None
    rank_pids: tuple[int, ...] = ()


def build_worker(
    role: Role,
    settings: WorkerSettings,
    machine: Machine,
    network: Network,
    clock: Clock,
    incarnation: str,
) -> Worker:
    ledger = Ledger()
    kv = _kv_manager(settings, machine, ledger)
    speculation = None
    if machine.drafter is not None:
        step_tokens = settings.speculative_step_tokens or machine.cheap_step_tokens
        speculation = Speculation(machine.drafter, settings.speculative_tokens, step_tokens)
    handoffs = Handoffs(
        pages=machine.pages,
        pool=kv.allocator,
        ledger=ledger,
        fingerprint=machine.card.fingerprint,
        clock=clock,
        timeout=settings.handoff_timeout,
        checksums=settings.kv_checksums,
        read_timeout=settings.cache_read_timeout,
    )
    profile = _profile(role, settings, machine, kv, incarnation)
    scheduler = Scheduler(kv, machine.limits, speculation)
    journal = Journal(clock)
    health = Health(clock, ledger, settings.step_timeout, settings.drain_timeout)
    peers = Peers(network, handoffs, only_reads=role.name == "prefill")
    tools = FetchTools(kv, handoffs, peers, FetchRates(clock), StepCosts(machine.cheap_step_tokens))
    disk = DiskTier(machine.disk, machine.pages.group, kv, handoffs) if machine.disk else None
    kv.cache.archive = disk
    core = Core(
        profile=profile,
        scheduler=scheduler,
        handoffs=handoffs,
        ledger=ledger,
        journal=journal,
        health=health,
        network=network,
        clock=clock,
        costs=tools.costs,
        peers=peers,
        lender=Lender(profile, kv, handoffs, health),
        prefetcher=Prefetcher(tools, scheduler, journal, disk, incarnation),
        disk=disk,
    )
    return Worker(core, [make_half(core) for make_half in role.halves], machine.pages.group)


def _kv_manager(settings: WorkerSettings, machine: Machine, ledger: Ledger) -> KVManager:
    tables = machine.tables
    policy = CheckpointPolicy.choose(
        tables, machine.pool_pages, settings.checkpoint_interval, settings.max_checkpoints
    )
    return KVManager(
        pool=PagePool(machine.pool_pages, machine.on_pool_growth),
        tables=tables,
        ledger=ledger,
        page_bytes=machine.pages,
        checkpoints=policy,
        caching=settings.enable_prefix_caching,
        tiers=[_host_tier(memory, machine.pages.group) for memory in machine.host_tiers],
        buffers=machine.buffers,
    )


def _host_tier(memory: HostMemory, group: TpGroup) -> HostTier:
    def start_on_every_rank(trip: Trip) -> Outcome:
        return group.ask(lambda ticket: HostCopy(ticket, *trip), own=memory.start(trip))

    return HostTier(memory.slots, start_on_every_rank)


def _profile(
    role: Role, settings: WorkerSettings, machine: Machine, kv: KVManager, incarnation: str
) -> Profile:
    pool_tokens = machine.tables.longest(machine.pool_pages, machine.context)
    queued_tokens = settings.max_queued_tokens
    if queued_tokens is None:
        queued_tokens = _QUEUED_POOLS * pool_tokens
    local_tokens = settings.local_prefill_tokens
    limits = Limits(
        role=role.name,
        vocab_size=machine.vocab_size,
        max_model_len=machine.context,
        pool_tokens=pool_tokens,
        local_prefill_tokens=LEAST_LOCAL_TOKENS if local_tokens is None else local_tokens,
        caches_prefixes=settings.enable_prefix_caching,
        pool_flag=kv.buffers.pool_flag,
        outgrows_prefill=kv.buffers.outgrows_prefill,
    )
    allowance = Allowance(
        sequences=machine.limits.sequences + settings.max_queued_seqs,
        pages=machine.tables.blocks_for(pool_tokens + queued_tokens),
    )
    return Profile(
        id=settings.worker_id or f"{role.name}-{incarnation[:6]}",
        role=role.name,
        incarnation=incarnation,
        pid=os.getpid(),
        card=machine.card,
        limits=limits,
        allowance=allowance,
        advertised=settings.advertise_address,
        serves_metrics=settings.metrics_port is not None,
        rank_pids=machine.rank_pids,
        adapts_local_prefill=local_tokens is None and role.name == "decode",
    )
