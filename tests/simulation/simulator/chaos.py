"""One seed's run: a random cluster, random traffic and random faults."""

import random
from collections import Counter

from baton.engine.kv.cache import key_of
from baton.engine.kv.hisparse.sizes import Sizes
from baton.engine.step import SlotStatus
from baton.protocol.ledger import HANDOFF_SLOTS, TRANSFERS
from baton.protocol.prefix import hint
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.model import VOCAB_SIZE
from tests.simulation.simulator.rollouts import Rollouts
from tests.simulation.simulator.tenants import Tenants
from tests.simulation.simulator.worker import Worker
from tests.simulation.simulator.world import require

_BUSY_SECONDS = 3.0
_HISPARSE = (None, Sizes(3, 2, 6, 7), None, Sizes(2, 1, 6, 2), Sizes(4, 5, 6, 30))
_RECURRENT = {1: "recurrent", 2: "recurrent", 7: "mixed"}
"""The model of the seeds that leave these remainders of 11."""
_COUNTED = (
    "draft_tokens_accepted",
    "checksum_failures",
    "preemptions",
    "cached_tokens",
    "host_pages_loaded",
    "cache_loads_failed",
    "tokens_from_peer",
    "tokens_from_disk",
    "reads_failed",
    "disk_errors",
    "migrations_in",
    "prompts_turned_away",
)


def simulate(seed, always_flex=False):
    """Raise `Violation`, or whatever the product raised, if anything goes wrong. Return what happened."""
    return _Run(seed, always_flex).run()


def _flex_settings(seed, always):
    """In two seeds of five, all or some of the workers are flex, whatever their names say."""
    pick = random.Random(f"flex {seed}")
    if pick.random() > 0.4 and not always:
        return {}
    names = [f"{role}-{index}" for role in ("decode", "prefill") for index in range(4)]
    share = pick.choice([1, 1, 0.5])
    return {
        "is_flex": {name: name == "decode-0" or pick.random() < share for name in names},
        # A tight first token sends prompts wherever there is least work, and so both ways between two workers.
        "router_settings": {"target_itl": pick.choice([None, 20, 1000]), "target_ttft": pick.choice([None, 1, 60_000])},
    }


class _Run:
    def __init__(self, seed, always_flex):
        self.random = pick = random.Random(f"plan {seed}")
        self.happened = Counter()
        self.checksums = pick.random() < 0.8
        tp_sizes = pick.choice([(1, 1)] * 8 + [(2, 1), (1, 2), (2, 2), (2, 4), (4, 2)])
        hardware = random.Random(f"hardware {seed}")
        self.on_device = hardware.random() < 0.4
        first_choice = "cuda-ipc," if self.on_device and hardware.random() < 0.3 else ""
        self.rollouts = Rollouts(seed)
        draft_pages = (12, 60)[seed // 14 % 2] if seed % 7 == 4 else 0
        flex = _flex_settings(seed, always_flex)
        self.cluster = SimulatedCluster(
            seed,
            **flex,
            **self.rollouts.settings(prefill=pick.choice([0, 1, 1, 2, 2]), decode=pick.choice([1, 2, 2, 3])),
            routers=pick.choice([1, 1, 2]),
            pages={"prefill": max(pick.choice([10, 24]), 14 * bool(flex)), "decode": pick.choice([14, 14, 40])},
            slots=pick.choice([2, 4, 8]),
            step_tokens=pick.choice([3, 8, 16]),
            step_seconds=pick.choice([0.005, 0.03]),
            queue=pick.choice([4, 100, 100]),
            local_prefill_tokens=pick.choice([0, 0, 6, "adaptive"]),
            drain_timeout=pick.choice([0.1, 2]),
            step_timeout=1.5,
            on_device=self.on_device,
            transports=first_choice + pick.choice(["zmq", "zmq", "shm", "mooncake", "mooncake,zmq"]),
            checksums=self.checksums,
            model=(model := _RECURRENT.get(seed % 11, pick.choice(["full", "full", "hybrid", "window"]))),
            caching=(caching := pick.random() < 0.85),
            host_pages=pick.choice([(), (8,), (60,), (5, 40)]) if caching else (),
            disk=pick.choice([None, None, "shared", "own"]) if caching else None,
            max_checkpoints=pick.choice([0, 2, None, None]),
            tp_size=dict(zip(("prefill", "decode"), tp_sizes, strict=True)),
            kv_heads=min(2, max(tp_sizes)),
            guesses_right=pick.choice([0.8 if draft_pages else None] * 2 + [0.5, 0.9]),
            draft_pages=draft_pages,
            overlap_from=(32, 1, 2)[seed % 3],
            speculative_step_tokens=(24, 4)[seed % 2],
            hisparse={"decode": (hisparse := _HISPARSE[seed % len(_HISPARSE)] if model == "full" else None)},
        )
        self.happened["hisparse"] += hisparse is not None
        self.happened["recurrent"] += seed % 11 in _RECURRENT
        self.happened["flex"] += bool(flex)
        self.happened["on_device"] += self.on_device
        self.happened["cuda_ipc"] += bool(first_choice)
        self.happened["rollouts"] += self.rollouts.rolls
        self.happened["second_model"] += self.rollouts.has_second_model
        self.happened["ranks"] += max(tp_sizes) > 1
        self.world = self.cluster.world
        self.tenants = Tenants(self.cluster, seed)
        self.stems = [[pick.randrange(VOCAB_SIZE) for _ in range(36)] for _ in range(3)]
        self.connection_faults = 0
        self.calm_at = 0.0

    def run(self):
        faults = [self.crash, self.drain, self.pause, self.stall, self.cut, self.hold, self.hold_pages]
        faults += [self.flush, self.spoil_host_tier, self.slow_host_tier, self.break_a_release]
        faults += [self.hold_reads, self.corrupt, self.corrupt] if self.checksums else [self.hold_reads]
        faults += [self.hold_device] * 3 * self.on_device
        faults += [self.drain_streams] * 3 + [self.strike_a_migration] * 2 + [self.strike_a_read] * 3
        faults += [self.spoil_disk] * 4 * bool(self.cluster.disks)
        for worker in self.cluster.processes.values():
            if getattr(worker, "followers", None):
                self.keep_alive(worker.name)
        chosen = self.random.choices(faults, k=self.random.choice([0, 2, 4, 8]))
        for action in [self.ask] * self.random.randint(5, 25) + [self.converse] * self.random.randint(0, 4) + chosen:
            self.world.after(self.random.uniform(0, _BUSY_SECONDS), action)
        self.happened.update(fault.__name__ for fault in chosen)
        self.rollouts.start(self.cluster)
        self.world.run(_BUSY_SECONDS + 1)
        self.rollouts.finish(self.cluster)
        self.cluster.finish()
        self.world.run(max(0, self.calm_at - self.world.now))
        self.cluster.finish()  # a router that was paused has only now sent its requests
        for stream in self.cluster.streams:
            self.judge(stream)
        for process in self.cluster.processes.values():
            if isinstance(process, Worker):
                counters = process.status.counters
                self.happened.update({name: counters.get(name, 0) for name in _COUNTED})
                self.happened["checkpoints"] += process.index.usage["checkpoints"]
                self.happened["overlapped"] += sum(step.overlapped for step in process.steps_run)
                self.happened["model_guesses"] += sum(len(step.output.guesses) for step in process.steps_run)
                statuses = (status for step in process.steps_run for status in step.output.statuses.tolist())
                self.happened.update(SlotStatus(status).name.lower() for status in statuses if status)
                self.happened["late_landings"] += process.late_landings
            else:
                self.happened["failovers"] += process.dispatcher.counters["failovers"]
                self.happened["migrations"] += process.dispatcher.counters["migrations"]
        self.check_routers_know_the_caches()
        self.cluster.flush()
        return self.happened

    def check_routers_know_the_caches(self):
        """Once every fault has passed, however often they or the workers have restarted."""
        processes = self.cluster.processes

        def agree():
            if not all(process.alive for process in processes.values()):
                return False
            workers = {name: process for name, process in processes.items() if isinstance(process, Worker)}
            if any(worker.handler.core.health.leaving for worker in workers.values()):
                return False  # it is about to exit, and would not answer the flush that follows
            truth = {
                worker.handler.core.profile.incarnation: {
                    hint(key) for key in map(key_of, worker.index.every_name()) if worker.index.resumable(key)
                }
                for worker in workers.values()
            }
            fleets = (process.dispatcher.fleet for name, process in processes.items() if name not in workers)
            return all({m.status.incarnation: m.cached for m in fleet.members} == truth for fleet in fleets)

        for _ in range(40):
            if agree():
                return
            self.world.run(0.5)
        require(False, "a router is wrong about what the workers have cached")

    def judge(self, stream):
        """A request may be refused for load or by a router that has just started, or outlast too many workers."""
        failure = stream.failure
        self.happened["finished" if stream.finished else "aborted" if failure is None else failure.code] += 1
        self.happened["moved_between_versions"] += stream.moves
        self.rollouts.check(stream)
        if stream.tokens and not self.connection_faults:
            self.check_cached_tokens(stream)
        if failure is not None:
            new_router = failure.status in (404, 503) and stream.generation is None and self.connection_faults
            # A stream that has begun cannot go on once a fault has taken its version's last worker.
            stranded = failure.status == 503 and self.rollouts.rolls and self.connection_faults
            too_many = failure.code == "workers_lost" and self.connection_faults
            never_placed = stream.generation is not None and stream.generation.attempts == 0
            in_a_gap = failure.status == 503 and never_placed and self.rollouts.left_a_gap
            excused = failure.status == 429 or new_router or too_many or stranded or in_a_gap
            require(excused, f"{stream.request.id} failed: {failure}")

    def check_cached_tokens(self, stream):
        """Judged by the steps that ran, for a request of one choice that got its prompt's KV only once."""
        prompt = stream.request.prompt
        if sum(each.request.prompt is prompt for each in self.cluster.streams) > 1:
            return
        spans = [
            range(span.start, span.start + len(span.tokens))
            for worker in self.cluster.workers
            for step in worker.steps_run
            for sequence, span in zip(step.sequences, step.spans, strict=True)
            # A longer prompt is a preempted stream's, whose cached tokens were reported with its first token.
            if sequence.prompt.log_id == prompt.log_id and len(sequence.prompt.tokens) <= len(prompt.tokens)
        ]
        positions = [position for span in spans for position in span if position < len(prompt.tokens)]
        if positions.count(len(prompt.tokens) - 1) == 1 and stream.generation.attempts == 1:
            uncomputed = len(prompt.tokens) - len(set(positions))
            require(stream.cached_tokens <= uncomputed, "computed tokens were reported as cached")
            self.happened["cached_tokens_exact"] += 0 < stream.cached_tokens == uncomputed

    def lasting(self, *seconds):
        """How long a fault lasts. What it held up takes a little longer to arrive."""
        chosen = self.random.choice(seconds)
        self.calm_at = max(self.calm_at, self.world.now + 2) + chosen  # faults on one process add up
        return chosen

    def any_process(self, *roles):
        return self.random.choice([p for name, p in self.cluster.processes.items() if name.startswith(roles)])

    def any_rank(self, *roles):
        return self.random.choice([process := self.any_process(*roles), *getattr(process, "followers", ())])

    def keep_alive(self, name):
        """A worker ends when it loses a rank, which many faults can bring about."""
        if not self.cluster[name].alive:
            self.cluster.restart(name)
        self.world.after(1, lambda: self.keep_alive(name))

    def ask(self):
        pick, router = self.random, self.any_process("router")
        prompt = pick.choice(self.stems)[: pick.randint(1, 36)]
        options = {"max_tokens": pick.randint(0, 20), "seed": pick.randrange(1000), "stop_token_ids": (0,)}
        options |= {"n": pick.choice([1, 1, 1, 3]), "tenant": pick.choice("aab"), "cache_salt": pick.choice("sssst")}
        if self.cluster.streams and pick.random() < 0.3:  # its next turn, or an edit of it
            earlier = pick.choice(self.cluster.streams)
            prompt = [*earlier.request.prompt.tokens, *earlier.expected, 1][: pick.choice([36, pick.randint(1, 36)])]
            prompt[-1] = pick.randrange(VOCAB_SIZE)
            options |= {"tenant": earlier.request.prompt.tenant, "cache_salt": earlier.request.prompt.cache_salt}
        options |= {
            "prompt_logprobs": pick.choice([None, None, None, 0]),
            "grammar": pick.choice([None, None, "0.01", "0.1"]),
        }
        options["model"] = self.rollouts.any_model()
        options |= self.tenants.options(options["tenant"])
        leaves_after = pick.expovariate(6) if pick.random() < 0.3 else None
        stopped = pick.random() < 0.3

        def send():
            streams = router.ask(prompt, **options)
            self.cluster.streams += streams
            if leaves_after is not None:
                router.after(
                    leaves_after, lambda: [stream.abort(stopped and bool(stream.tokens)) for stream in streams]
                )

        router.do(send)

    def converse(self, history=(), tenant=None):
        """Each turn follows the last one's reply, which only a decode worker has."""
        pick, router = self.random, self.any_process("router")
        tenant = tenant or pick.choice("ab")
        prompt = [*history, *pick.choice(self.stems)[: pick.randint(2, 7)]]
        options = {"max_tokens": pick.randint(4, 10), "tenant": tenant, "cache_salt": "s"}

        def follow(stream):
            if self.world.now > _BUSY_SECONDS or len(prompt) > 18:
                return
            if stream.finished:
                self.converse(prompt + stream.tokens, tenant)
            elif not stream.ended:
                self.world.after(0.03, lambda: follow(stream))

        def send():
            (stream,) = router.ask(prompt, model=self.rollouts.any_model(), **options | self.tenants.options(tenant))
            self.cluster.streams.append(stream)
            follow(stream)

        router.do(send)

    def strike_a_read(self):
        """The next read of a peer's pages is damaged, or either end dies or freezes."""
        reads = [(w, end) for w in self.cluster.workers for end in w.handoffs.live.values() if w.alive and end.is_read]
        if not reads:
            if self.world.now < 1 + _BUSY_SECONDS:
                self.world.after(0.005, self.strike_a_read)
            return
        worker, _ = self.random.choice(reads)
        self.connection_faults += 1
        self.happened["reads_struck"] += 1
        fault = self.random.choice(["damage", "kill", "freeze"])
        if fault == "damage" and self.checksums:
            self.corrupt()
        elif fault == "kill":
            worker.kill()
            self.world.after(0.5, lambda: self.replace_when_dead(worker))
        else:
            worker.pause(self.lasting(0.3, 2.5, 5))

    def replace_when_dead(self, process):
        if self.cluster[process.name] is not process:
            return
        if process.alive:
            self.world.after(0.3, lambda: self.replace_when_dead(process))
        else:
            self.cluster.restart(process.name)

    def crash(self):
        self.connection_faults += 1
        (rank := self.any_rank("prefill", "decode", "router")).kill()
        process = getattr(rank, "leader", rank)
        self.world.after(self.random.choice([0.01, 0.5, 2]), lambda: self.replace_when_dead(process))

    def drain(self):
        self.connection_faults += 1
        worker = self.any_process("prefill", "decode")
        worker.do(worker.handler.drain)
        self.replace_when_dead(worker)

    def drain_streams(self):
        """Drain a decode worker as soon as it has a stream with some way to go, and a peer to take it."""
        if "decode-1" not in self.cluster.processes:
            return
        for worker in self.cluster.workers:
            streams = [each for each in worker.scheduler.running if each.generated and worker.generator]
            if worker.running and any(each.kv_target - len(each.tokens) > 8 for each in streams):
                self.connection_faults += 1
                worker.do(worker.handler.drain)
                self.replace_when_dead(worker)
                return
        if self.world.now < 2 + _BUSY_SECONDS:
            self.world.after(0.02, self.drain_streams)

    def strike_a_migration(self, has_drained=False):
        """Either side dies or freezes, at any stage."""
        if not has_drained:
            self.drain_streams()
        routers = [process for name, process in self.cluster.processes.items() if name.startswith("router")]
        under_way = [each for router in routers for each in router.dispatcher._migrations._of.values()]
        if not under_way or self.random.random() < 0.8:
            if self.world.now < 3 + _BUSY_SECONDS:
                self.world.after(0.01, lambda: self.strike_a_migration(has_drained=True))
            return
        migration = self.random.choice(under_way)
        worker = self.cluster[self.random.choice([migration.origin, migration.target]).contact.address]
        self.connection_faults += 1
        self.happened["migrations_struck"] += 1
        if self.random.random() < 0.5:
            worker.pause(self.lasting(0.3, 2.5, 5))
        else:
            worker.kill()
            self.world.after(0.5, lambda: self.replace_when_dead(worker))

    def spoil_disk(self):
        pick, files = self.random, self.random.choice(self.cluster.disks)
        fault = pick.choice(["full_until", "broken_until", "hangs_until", "flip", "shuffle", "tear", "delete"])
        if fault.endswith("until"):
            setattr(files, fault, self.world.now + self.lasting(0.3, 3, 7))
        elif fault == "tear":
            files.tears_next_write, files.limit = True, 2000
        elif fault == "delete":
            files.clear()
        else:
            files.flip_bits(pick) if fault == "flip" else files.shuffle(pick)

    def pause(self):
        self.connection_faults += 1
        self.any_rank("prefill", "decode", "router").pause(self.lasting(0.3, 2.5, 5, 9))

    def stall(self):
        """The engine is stuck while the rest of the worker lives."""
        self.connection_faults += 1
        worker = self.any_process("prefill", "decode")
        usual, worker.step_seconds = min(worker.step_seconds, 0.03), 3
        self.world.after(0.5, lambda: setattr(worker, "step_seconds", usual))

    def cut(self):
        self.connection_faults += 1
        if self.world.connections:
            self.random.choice(self.world.connections).cut()

    def hold(self):
        self.connection_faults += 1
        if self.world.connections:
            self.random.choice(self.world.connections).hold(self.lasting(0.3, 2.5, 6))

    def hold_pages(self):
        """Hold up the next link that has pages in flight."""
        self.connection_faults += 1
        for connection in self.world.connections:
            if any(flight.payload for side in connection.sides for _, flight in side.outbox):
                connection.hold(self.lasting(1, 9))
                return
        if self.world.now < 2 + _BUSY_SECONDS:
            self.world.after(0.01, self.hold_pages)

    def hold_reads(self):
        """Remote reads stall while the links stay healthy."""
        self.world.reads_held_until = self.world.now + self.random.choice([0.3, 3, 7])

    def hold_device(self):
        """One of a rank's streams stalls while its loop stays healthy."""
        store = self.any_rank("prefill", "decode").store
        if store.on_device:
            self.random.choice([store.edits, store.transfers]).held_until = self.world.now + self.lasting(0.3, 3, 7)

    def break_a_release(self):
        """A release raises in the middle of a hand-off. Where reads are under way, it is that of one of them."""
        self.world.reads_held_until = max(self.world.reads_held_until, self.world.now + 0.05)
        workers = [process for process in self.cluster.processes.values() if isinstance(process, Worker)]
        ends = [(worker, end) for worker in workers if worker.running for end in worker.handoffs.live.values()]
        ends = [(worker, end) for worker, end in ends if len(getattr(end, "_transfers", ())) > 1 or end._pages_moved]
        if not ends:
            if self.world.now < 2 + _BUSY_SECONDS:
                self.world.after(0.01, self.break_a_release)
            return
        worker, end = self.random.choice(ends)
        self.connection_faults += 1
        self.happened["failed_releases"] += 1
        worker.expects_failed_release = worker.fails_to_abandon = True
        end._account.enter(self.random.choice([HANDOFF_SLOTS, TRANSFERS]), 0, lambda: 1 / 0)
        worker.do(lambda: end.fail("it was given up"))
        self.replace_when_dead(worker)

    def flush(self):
        router = self.any_process("router")
        router.do(lambda: [member.flush_cache() for member in router.dispatcher.fleet.members])

    def spoil_host_tier(self):
        """Flip a bit in every page there and fail the next copy, now and then for as long as requests come."""
        rank = self.any_rank("prefill", "decode")
        rank.copier.fails_next = True
        for host in rank.hosts:
            for start in range(0, len(host._bytes), rank.engine.page_bytes):
                host._bytes[start + self.random.randrange(rank.engine.page_bytes)] ^= 1
        if self.world.now < 2 + _BUSY_SECONDS:
            self.world.after(0.2, self.spoil_host_tier)

    def slow_host_tier(self):
        self.any_rank("prefill", "decode").copier.seconds = 0.5

    def corrupt(self):
        """Flip a bit in the next frame, or in the next page."""
        in_page = self.random.random() < 0.7
        self.connection_faults += not in_page

        def tamper(frame, payload):
            if payload if in_page else frame:
                damaged = self.random.choice(payload) if in_page else frame
                damaged[self.random.randrange(len(damaged))] ^= 1 << self.random.randrange(8)
                self.world.tamper = None

        self.world.tamper = tamper
