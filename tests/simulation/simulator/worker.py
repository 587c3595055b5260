"""A simulated worker: the production one, built by `build_worker`, with a simulated loop and step thread."""

from collections import deque
from dataclasses import dataclass, replace
from functools import partial

from baton.decode.generator import Generator
from baton.engine.kv.hisparse.allocator import BufferAllocator
from baton.engine.kv.tables import Tables
from baton.engine.runner.batch import BufferLease, Span
from baton.engine.runner.drafts import DraftRunner
from baton.engine.scheduler.limits import SchedulerLimits
from baton.engine.scheduler.model_drafter import DraftModel, ModelDrafter
from baton.engine.step import StepInput, StepOutput
from baton.flex.role import PacedGenerator, YieldingPageServer
from baton.prefill.page_server import PREFILL
from baton.protocol.fingerprint import Fingerprint
from baton.protocol.messages import ModelCard, Submit
from baton.protocol.ranks import Shard
from baton.worker.build import Machine, build_worker
from baton.worker.halves import Role
from baton.worker.settings import WorkerSettings
from baton.worker.tp.group import TpGroup
from baton.worker.tp.pages import GroupPages
from tests.simulation.simulator import invariants
from tests.simulation.simulator.model import (
    MODELS,
    PAGE_SIZE,
    VOCAB_SIZE,
    StandInDrafter,
    StandInDraftModel,
    StandInGuide,
)
from tests.simulation.simulator.ranks import TOKEN, FollowingRank, Rank
from tests.simulation.simulator.world import require

FINGERPRINT = Fingerprint("stand-in", "none", "uint32", PAGE_SIZE, "flat", "none", "none")
MAX_MODEL_LEN = 200


@dataclass(eq=False)
class Launched:
    """A step as the tests see it."""

    input: StepInput
    sequences: list
    spans: list[Span]
    """With the pages that their sequences had at the launch."""
    overlapped: bool
    """Whether it was scheduled while another step was in flight."""
    started: bool = False
    output: StepOutput | None = None


def true_seconds(costs, model):
    """How long a step takes. This shares no code with the worker's own count of a step's terms."""
    seconds = costs.step
    for start, length in zip(model.starts.tolist(), model.lengths.tolist(), strict=True):
        if length == 1:
            seconds += costs.stream + costs.context * start
        else:
            seconds += length * (costs.token + costs.pair * (start + length / 2))
    return seconds


class WatchedGenerator(Generator):
    """It tells the invariants from which token on it has taken each migrating stream over."""

    def __init__(self, worker, core):
        super().__init__(core, grammars=lambda grammar, owner: partial(StandInGuide, worker, grammar))
        self._taken_over = worker.world.taken_over

    def on_message(self, link, message, payload):
        if isinstance(message, Submit) and message.source:
            self._taken_over[message.source.incarnation, message.source.stream] = len(message.requests[0].output)
        return super().on_message(link, message, payload)


class WatchedPacedGenerator(WatchedGenerator, PacedGenerator):
    pass


class Worker(Rank):
    def __init__(
        self,
        world,
        name,
        pages=32,
        slots=4,
        step_tokens=8,
        step_seconds=0.02,
        queue=100,
        fingerprint=FINGERPRINT,
        model_name="stand-in",
        weights="none",
        transports="zmq",
        checksums=True,
        model="full",
        caching=True,
        host_pages=(),
        checkpoint_interval=2,
        max_model_len=MAX_MODEL_LEN,
        tp_size=1,
        kv_heads=1,
        guesses_right=None,
        draft_pages=0,
        hisparse=None,
        overlap_from=32,
        on_device=False,
        files=None,
        costs=None,
        is_flex=False,
        **settings,
    ):
        """`pages` are for each table, and `host_pages` has the size of each lower tier. `hisparse` is its `Sizes`.

        A step takes about `step_seconds` whatever is in it, or else exactly what `costs` say.
        """
        super().__init__(world, name)
        self.tables = tables = replace(MODELS[model], weights=weights)
        self.fingerprint = replace(fingerprint, weights=weights)
        self.hisparse, self.files = hisparse, files
        self.step_seconds, self.costs = step_seconds, costs
        self.had_scratch = set()
        self.launched = deque()
        self.steps_run = []
        self.reads = {}
        """Each remote read of any rank that has not landed, with the pages that it will write."""
        self.late_landings = 0
        self.expects_failed_release = False
        self.claims = {}
        """What the invariants last worked out of each sequence's pages."""
        self._step_is_due = False

        host_pages = () if hisparse else host_pages
        tiers = host_pages if tp_size == 1 else host_pages[-1:]  # A follower has one host tier.
        pool_pages = pages * tables.count + 2 * tables.frame_pages
        common = (pool_pages, slots, kv_heads, transports, tiers, on_device and not hisparse, files)
        self.load(self, Shard(0, tp_size), *common)
        self.followers = [FollowingRank(self, Shard(rank, tp_size), *common) for rank in range(1, tp_size)]
        every_rank = GroupPages(self.own_pages, TpGroup())
        every_rank.followers_test_pages = [follower.own_pages.make_test_page()[0] for follower in self.followers]
        every_rank.group.lead(self, [follower.name for follower in self.followers], TOKEN)

        is_flex |= name.startswith("flex")
        generates = is_flex or not name.startswith("prefill")
        self.drafter = StandInDrafter(world, tables, guesses_right) if generates and guesses_right is not None else None
        self.model_drafter = self.draft_model = None
        if generates and draft_pages:
            self._draft_with_a_model(draft_pages)
        machine = Machine(
            card=ModelCard((model_name,), self.fingerprint, b"", {}, {}, (), {}),
            vocab_size=VOCAB_SIZE,
            context=max_model_len,
            tables=tables,
            limits=SchedulerLimits(slots, step_tokens, slots, overlap_from),
            cheap_step_tokens=24,
            pool_pages=pool_pages,
            pages=every_rank,
            host_tiers=self.hosts,
            disk=self.disk,
            buffers=hisparse and BufferAllocator(hisparse, slots, lambda: (0, 0)),
            drafter=self.model_drafter or self.drafter,
        )
        usual = {
            "local_prefill_tokens": 0,
            "handoff_timeout": 5.0,
            "speculative_tokens": 6,
            "max_queued_seqs": queue,
            "max_queued_tokens": 100 * pages * PAGE_SIZE,
            "kv_checksums": checksums,
            "enable_prefix_caching": caching,
            "checkpoint_interval": checkpoint_interval * PAGE_SIZE,
        }
        role = Role("decode", (partial(WatchedGenerator, self),)) if generates else PREFILL
        if is_flex:
            role = Role("flex", (partial(WatchedPacedGenerator, self), YieldingPageServer))
        if settings.get("local_prefill_tokens") == "adaptive":
            settings["local_prefill_tokens"] = None
        settings = WorkerSettings(model="stand-in", worker_id=name, **usual | settings)
        incarnation = f"{world.random.getrandbits(32):x}"
        self.handler = build_worker(role, settings, machine, self, self.clock, incarnation)

        core = self.handler.core
        self.scheduler, self.ledger, self.handoffs = core.scheduler, core.ledger, core.handoffs
        self.kv, self.group, self.quarantine = core.scheduler.kv, every_rank.group, core.handoffs.quarantine
        self.index = self.kv.index
        self.generator = self.handler.halves[0] if generates else None
        self.pool = self.engine.pool = self.kv.pool
        for rank in (self, *self.followers):
            rank.serving = True

    def _draft_with_a_model(self, pages):
        self.draft_model = model = StandInDraftModel(self.drafter)
        self.drafter = None
        self.runner._drafts = DraftRunner(model, model, PAGE_SIZE, VOCAB_SIZE, clear_pages=None)
        sizes = {"context": 150, "streams": 3, "step_tokens": 16, "catch_up_tokens": 6}
        described = DraftModel(Tables(PAGE_SIZE), pages, **sizes, cost=0.1, vocab_size=VOCAB_SIZE)
        self.model_drafter = ModelDrafter(described)

    @property
    def status(self):
        return self.handler.status()

    @property
    def step(self):
        """The step that is running, if any."""
        return self.launched[0] if self.launched else None

    @property
    def clean(self):
        return self.kv.allocator.available == self.pool.total and not any(self.ledger.held.values())

    @property
    def empty(self):
        return invariants.is_empty(self)

    def tick(self):
        self.handler.tick()

    def settle(self):
        if self._step_is_due and (self.step.started or self._ranks_have_next_step()):
            self._complete()
        self.handler.advance(self._launch)
        invariants.check(self)
        if self.handler.drained or self.group.lost:
            self.kill()

    def kill(self):
        super().kill()
        for follower in self.followers:
            follower.kill()

    def duration(self, step):
        if self.costs:
            return true_seconds(self.costs, step.input.model)
        return self.step_seconds * self.world.random.uniform(0.5, 1.5)

    def execute(self, step):
        for rank in (self, *self.followers):
            rank.engine.prompts = [sequence.prompt for sequence in step.sequences]
        step.started = True
        self.runner.launch(step.input, partial(setattr, step, "output"))
        for follower in self.followers:
            follower.runner.follow(follower.steps.pop(0))
            require(follower.engine.values == self.engine.values, "the ranks disagree")

    def _launch(self, step):
        model, sequences = step.model, self.scheduler.steps_in_flight[-1].sequences.tolist()
        tokens, leases, spans = model.tokens.tolist(), model.leases.tolist(), []
        columns = (model.starts.tolist(), model.lengths.tolist(), model.logit_counts.tolist())
        for sequence, start, length, logit_rows in zip(sequences, *columns, strict=True):
            lease = BufferLease(*leases[len(spans)]) if leases else None
            spans.append(Span(tokens[:length], start, sequence.pages, logit_rows, lease, sequence.frames))
            del tokens[:length]
        for work in step.draft_spans:
            self.draft_model.owners[work.pages[0, 0]] = sequences[work.span]
        self.launched.append(Launched(step, sequences, spans, overlapped=bool(self.launched)))
        if len(self.launched) == 1:
            self._start_timer()

    def _start_timer(self):
        self.after(self.duration(self.step), partial(setattr, self, "_step_is_due", True))

    def _ranks_have_next_step(self):
        return all(follower.steps and follower.running for follower in self.followers)

    def _complete(self):
        step, self._step_is_due = self.launched.popleft(), False
        if not step.started:
            self.execute(step)
        if self.launched:
            self._start_timer()
            # A real step thread goes straight on, so the next step's writes may come before this one's update.
            if self._ranks_have_next_step() and self.world.random.random() < 0.5:
                self.execute(self.step)
        if step.output is None:
            self.runner.finish()
        self.steps_run.append(step)
        self.handler.on_output(step.output)
