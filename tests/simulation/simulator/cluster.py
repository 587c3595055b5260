"""Simulated routers and clients around the simulated workers."""

import itertools
from dataclasses import replace
from functools import partial

from baton.protocol.errors import Failure
from baton.protocol.requests import Prompt, Request, Sampling
from baton.router.fleet import models
from baton.router.fleet.dispatch import VERSION_GONE, Dispatcher
from baton.router.fleet.generation import Submission
from baton.router.settings import RouterSettings
from tests.simulation.simulator.disk import SimulatedFiles
from tests.simulation.simulator.model import MODELS, reference
from tests.simulation.simulator.worker import Worker
from tests.simulation.simulator.world import Process, World, require


class Stream:
    """A client's view of one choice. Each token is checked as it arrives."""

    def __init__(self, request, model):
        self.request, self.model = request, model
        self.expected, self.weights, self.moves = [], None, 0
        self.cached_tokens = None
        self.tokens = []
        self.prefilled_by = []
        self.told_moves = []
        self.transfers = []
        self.decoded_by = self.timeline = None
        self.generation = None
        self.failure = None
        self.finished = self.aborted = False

    @property
    def ended(self):
        return self.finished or self.aborted or self.failure is not None

    def expect(self, model):
        self.weights = model.weights
        self.expected, self._prompt_logprobs = reference(self.request, model)

    def abort(self, completed=False):
        """With `completed`, as when the router finds a stop string."""
        if not self.ended:
            self.aborted = True
            self.generation.complete() if completed else self.generation.cancel()

    def on_output(self, output, decode_id):
        require(not self.ended, f"{self.request.id} got output after its end")
        self.failure = output.failure
        if output.failure is None:
            scored = self.request.prompt.logprobs is not None and not self.tokens
            require(output.prompt_logprobs == (self._prompt_logprobs if scored else []), "wrong prompt logprobs")
            self.cached_tokens = self.cached_tokens if self.tokens else output.cached_tokens
            self._check_move(output, decode_id)
            self.tokens += [output.token.id] if output.token else []
            self.decoded_by, self.timeline = decode_id, self.timeline or output.timeline
            self.transfers += output.transfers
            self.prefilled_by += [output.prefill] if output.prefill else []
            self.finished = output.finish_reason is not None
            right = self.expected if self.finished else self.expected[: len(self.tokens)]
            require(self.tokens == right, f"{self.request.id} got wrong output")

    def _check_move(self, output, decode_id):
        """The page, the log and traces credit each token to a worker by these moves."""
        move = self.generation.move if output.prefill else None
        if move:
            self.told_moves.append(move)
            require((move.target, move.after_tokens) == (decode_id, len(self.tokens)), f"{move} is untrue")
        if self.decoded_by not in (None, decode_id):
            require(move and move.origin == self.decoded_by, f"{self.request.id} moved, but was told {move}")


class Router(Process):
    streamed = False

    def __init__(self, world, name, addresses, model, **settings):
        super().__init__(world, name)
        self._tables = MODELS[model]
        self.dispatcher = Dispatcher(RouterSettings(**settings), self, self.clock)
        self.dispatcher.fleet.set_addresses(addresses)
        self.streams = []
        self._numbers = itertools.count()

    def tick(self):
        self.dispatcher.tick()

    def ask(
        self, prompt, n=1, tenant="", cache_salt="", prompt_logprobs=None, model=None, weight=1, priority=0, **sampling
    ):
        number = f"{self.name}-{self.world.now}-{next(self._numbers)}"
        sampling = Sampling(**sampling)
        prompt = Prompt(prompt, tenant, cache_salt, prompt_logprobs, number, weight, priority)
        streams = [Stream(Request(f"{number}-{i}", prompt, replace(sampling, choice=i)), model) for i in range(n)]
        self._submit(streams, model)
        self.streams += streams
        return streams

    def _submit(self, streams, model):
        """Choose a version as the API does, and do so again if that one goes before the request begins."""
        found = models.find(self.dispatcher.fleet.versions, model, None)
        started = found
        if not isinstance(found, Failure):
            version = models.take_turn(found[1])
            for stream in streams:
                stream.expect(replace(self._tables, weights=version.fingerprint.weights))
            submission = Submission(found[0], version, self.streamed)
            on_outputs = [partial(self._on_output, streams, model, stream) for stream in streams]
            started = self.dispatcher.submit(submission, [stream.request for stream in streams], on_outputs)
        for index, stream in enumerate(streams):
            if isinstance(started, Failure):
                stream.failure, stream.generation = started, None
            else:
                stream.generation = started[index]

    def _on_output(self, streams, model, stream, output, decode_id):
        if output.failure is not VERSION_GONE:
            stream.on_output(output, decode_id)
            return
        for each in streams:
            require(not each.tokens, f"{each.request.id} was to leave its version after it had begun")
            each.generation.cancel()
            each.moves += 1
        self.after(0, lambda: streams[0].ended or self._submit([each for each in streams if not each.ended], model))

    def kill(self):
        for stream in self.streams:
            stream.aborted |= not stream.ended
        super().kill()


class SimulatedCluster:
    def __init__(
        self, seed=0, prefill=1, decode=1, routers=1, router_settings=None, disk=None, flex=0, **worker_settings
    ):
        """A worker's setting may be a dict by role, or by name. `disk` is "shared", or "own" for a folder each."""
        self.world = World(seed)
        self.streams = []
        names = [f"prefill-{i}" for i in range(prefill)] + [f"decode-{i}" for i in range(decode)]
        names += [f"flex-{i}" for i in range(flex)]
        self.makers, model = {}, worker_settings.get("model", "full")
        self.disks = [SimulatedFiles(self.world) for _ in {"own": names, "shared": [disk], None: []}[disk]]
        for name, files in zip(names, itertools.cycle(self.disks or [None])):
            given = {key: _for_worker(value, name) for key, value in worker_settings.items()} | {"files": files}
            self.makers[name] = partial(Worker, self.world, name, **{k: v for k, v in given.items() if v is not None})
        for name in (f"router-{i}" for i in range(routers)):
            self.makers[name] = partial(Router, self.world, name, names, model, **router_settings or {})
        self.processes = {name: make() for name, make in self.makers.items()}
        self.world.run(2)

    def __getitem__(self, name):
        return self.processes[name]

    @property
    def workers(self):
        return [process for process in self.processes.values() if isinstance(process, Worker)]

    def restart(self, name):
        self[name].kill()
        self.processes[name] = self.makers[name]()

    def ask(self, prompt, router="router-0", **options):
        streams = self[router].ask(prompt, **options)
        self.streams += streams
        return streams if "n" in options else streams[0]

    def run_until(self, condition, seconds=60):
        require(self.world.run(seconds, condition), f"still waiting after {seconds} simulated seconds")

    def finish(self):
        """Run until every stream has ended, and require a clean cluster soon after."""
        self.run_until(lambda: all(stream.ended for stream in reversed(self.streams)), 120)
        # Evicted pages are held until their copies end, and a slow host tier may have many to go.
        backlog = max((worker.copier.backlog_seconds for worker in self.workers if worker.alive), default=0)
        # A listener takes 10 seconds to give up on a dialer that has gone silent.
        require(self.world.run(10 + backlog, self._clean), "the cluster is not clean")

    def flush(self):
        """Have a router flush every cache, and require that nothing at all is then left."""
        alive = [process for process in self.processes.values() if process.alive]
        workers, routers = ([p for p in alive if isinstance(p, kind)] for kind in (Worker, Router))
        flushes = [member.flush_cache() for member in routers[0].dispatcher.fleet.members]

        def all_gone():
            known = (member.cached or member.expected for r in routers for member in r.dispatcher.fleet.members)
            return all(done() for done in flushes) and all(worker.empty for worker in workers) and not any(known)

        require(self.world.run(10, all_gone), "something is left after a flush")

    def _clean(self):
        alive = [process for process in self.processes.values() if process.alive]
        return all(p.clean if isinstance(p, Worker) else not p.dispatcher.in_flight for p in alive)


def _for_worker(value, name):
    return value.get(name, value.get(name.split("-")[0])) if isinstance(value, dict) else value
