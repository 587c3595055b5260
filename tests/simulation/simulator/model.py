"""A stand-in model. Each KV value depends on all earlier ones that its layers see, and on whose it is."""

from array import array
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from xxhash import xxh32_intdigest

from baton.engine.kv.tables import Tables
from baton.engine.runner.batch import BufferLease, Span
from baton.engine.scheduler.drafters import Drafter
from baton.protocol.requests import Request, Token
from tests.simulation.simulator.frames import Frames, folded
from tests.simulation.simulator.world import require
from tests.support.stores import ImmediateStore

PAGE_SIZE = 4
PAGE_BYTES = 4 * PAGE_SIZE
"""With one head."""
VOCAB_SIZE = 50


@dataclass(frozen=True)
class Model(Tables):
    weights: str = "none"
    """Every KV value depends on this, so a page or a stream that changes versions gives wrong tokens."""


MODELS = {
    "full": Model(PAGE_SIZE),
    "hybrid": Model(PAGE_SIZE, full=1, windowed=2, window=6, stride=5),
    "window": Model(PAGE_SIZE, full=0, windowed=1, window=9, stride=8),
    "recurrent": Model(PAGE_SIZE, frame=3, snapshot=2),
    "mixed": Model(PAGE_SIZE, full=1, windowed=1, window=6, stride=9, frame=2, snapshot=1),
}


def _feed(kv, tables, prompt, token, state):
    """Add a token's KV to each table's, and return the first. `state` is the recurrent one."""
    start = max(0, len(kv[0]) - tables.window + 1)
    seen = b"".join([*kv[: tables.full], *(values[start:] for values in kv[tables.full :])])
    value = xxh32_intdigest(seen + f"{tables.weights}/{prompt.tenant}/{prompt.cache_salt}".encode(), token ^ state)
    for table, values in enumerate(kv):
        values.append(value ^ table)
    return value


def _sample(value, sampling, position, output, mask):
    """Like a real token, it depends on the seed, the choice, the position, the penalties' counts and the mask."""
    noise = xxh32_intdigest(value.to_bytes(4), (sampling.seed * 131 + sampling.choice) * 1000 + position)
    return (noise + sum(output) + mask) % VOCAB_SIZE


def _mask(output):
    """It depends on every token that the guide was told of, and on their order."""
    return xxh32_intdigest(bytes(output))


def reference(request, tables):
    """The tokens that a request must give, and its prompt's logprobs."""
    kv, output, prompt, sampling = [array("I") for _ in range(tables.count)], [], request.prompt, request.sampling
    state = 0

    def feed(token):
        nonlocal state
        value = _feed(kv, tables, prompt, token, state)
        state = folded(state, value) if tables.frame else 0
        return value

    *values, last = map(feed, prompt.tokens)
    while len(output) < sampling.max_tokens and not (output and output[-1] in sampling.stop_token_ids):
        mask = _mask(output) if sampling.grammar else 0
        output.append(_sample(last, sampling, len(prompt.tokens) + len(output), output, mask))
        last = feed(output[-1])
    return output, [Token(token, float(value)) for token, value in zip(prompt.tokens[1:], values, strict=True)]


class StandInSampler:
    """A row of logits is one number here."""

    def __init__(self, model):
        self._model, self._sampling, self._outputs = model, {}, {}

    def start(self, new):
        self._sampling[new.slot] = new.sampling
        self._outputs[new.slot] = list(new.tokens[new.prompt_length :])

    def wait_for(self, logits):
        pass

    def sample(self, logits, rows):
        ids = []
        for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
            output = [*self._outputs[slot], *rows.drafts.get(row, ())]
            ids.append(_sample(int(logits[row]), self._sampling[slot], position, output, rows.masks.get(row, 0)))
        self._model.sampled = ids
        return lambda: (np.array(ids, np.int32), [])

    def count(self, slots, token_ids):
        for slot, token_id in zip(slots.tolist(), token_ids.tolist(), strict=True):
            self._outputs[slot].append(token_id)

    def logprobs_of(self, logits, token_ids, alternatives):
        return list(map(Token, token_ids, map(float, logits)))


class Copier:
    """The host tier's thread: one job after another, each taking a while."""

    def __init__(self, worker):
        self.seconds = 0.02
        self.fails_next = False
        self._worker, self._free_at = worker, 0.0

    @property
    def backlog_seconds(self):
        return max(0.0, self._free_at - self._worker.world.now)

    def __call__(self, job):
        world, future = self._worker.world, Future()
        self._free_at = max(self._free_at, world.now) + world.random.uniform(0.1, 1) * self.seconds
        self._worker.after(self._free_at - world.now, lambda: self._run(job, future))
        return future

    def _run(self, job, future):
        fails, self.fails_next = self.fails_next, False
        try:
            if fails:
                raise ValueError("the copy failed")
            future.set_result(job())
        except ValueError as error:
            future.set_exception(error)


class StandInGuide:
    """Its grammar is the most seconds that a mask may take."""

    error = None

    def __init__(self, worker, grammar, output):
        self._worker, self._slowest, self._output = worker, float(grammar), list(output)
        self._start()

    def prepare(self):
        pass

    def mask(self, patience):
        self.behind = not self._ready
        return _mask(self._output) if self._ready else None

    def masks_along(self, draft):
        quick = len(draft) if self._slowest < 0.05 else 1
        return [_mask(self._output + list(draft)[: ahead + 1]) for ahead in range(len(draft))][:quick]

    def accept(self, token_ids):
        self._output += token_ids
        self._start()

    def release(self):
        pass

    def _start(self):
        self._ready = self.behind = False
        self._worker.after(self._worker.world.random.uniform(0, self._slowest), self._finish)

    def _finish(self):
        self._ready, self.behind = True, False


class StandInDrafter(Drafter):
    """It has seen the answers of a worker's requests, and gets each token right with some chance."""

    def __init__(self, world, tables, chance):
        self.chance = chance
        self.answers = {}
        self._world, self._tables = world, tables

    def propose(self, wanted):
        return [self.guess_after(sequence, len(sequence.tokens), most) for sequence, most in wanted.items()]

    def release(self, sequence):
        self.answers.pop(sequence, None)

    def guess_after(self, sequence, length, most):
        if sequence not in self.answers:
            output, _ = reference(Request("", sequence.prompt, sequence.sampling), self._tables)
            self.answers[sequence] = sequence.prompt.tokens + output + [1] * 20
        right = self.answers[sequence][length:][:most]
        return [(token + (self._world.random.random() > self.chance)) % VOCAB_SIZE for token in right]


class StandIn(ImmediateStore):
    """One rank's model and page store. Every head has the same KV, but under a mask of its own."""

    def __init__(self, pages, tables, heads):
        self.pages, self.page_bytes = pages + 1, len(heads) * PAGE_SIZE * 4
        self.memory = [array("I", [0xDEAD + page] * PAGE_SIZE * len(heads)) for page in range(self.pages)]
        self.pool = None
        """On rank 0, the pool that every write is checked against."""
        self.prompts = []
        """Whose each span of the next batch is. A real model cannot tell, but this one's KV shows its tenant."""
        self.values = []
        """What the last batch gave for each of its rows."""
        self.sampled = []
        self.leader = self
        """Rank 0's model, which runs each step first, and whose tokens all ranks take."""
        self._tables, self._heads = tables, heads
        self._buffers = {}

    def starts_at_once(self, batch):
        """As on a GPU, where only a step of short spans replays a graph."""
        return np.diff(batch.row_starts).max() <= PAGE_SIZE

    def mark(self):
        return lambda: None

    def before_step(self):
        pass

    def run_batch(self, batch):
        self.before_step()
        self.values = []
        self.tokens = [self.sampled[~token] if token < 0 else token for token in batch.tokens.tolist()]
        rows, blocks, leases = batch.row_starts.tolist(), batch.page_starts.tolist(), batch.leases.tolist()
        tokens, positions = self.leader.tokens, batch.positions.tolist()
        for index, prompt in enumerate(self.prompts):
            first, end = rows[index : index + 2]
            pages = batch.pages[blocks[index] : blocks[index + 1]]
            span = Span(tokens[first:end], positions[first], pages, 0, BufferLease(*leases[index]) if leases else None)
            span.frames = batch.frames[index] if self._tables.frame else None
            values, *others = (self._forward(prompt, span, head) for head in self._heads)
            require(all(other == values for other in others), "the heads disagree")
            self.values += values
        return np.array(self.values)[batch.logit_rows] if len(batch.logit_rows) else None

    def _forward(self, prompt, span, head):
        by_table, first, results = span.pages.T.tolist(), self._heads.index(head) * PAGE_SIZE, []

        def put(position, values):
            for pages, value in zip(by_table, values, strict=True):
                self.check_writable([page := pages[position // PAGE_SIZE]])
                self.memory[page][first + position % PAGE_SIZE] = value ^ head << 8

        def stored(pages):
            values = array("I", b"".join(self.memory[page][first : first + PAGE_SIZE] for page in pages))[: span.start]
            return array("I", [value ^ head << 8 for value in values]) if head else values

        # A real layer writes a whole span's KV before it attends, so a ring that is too short must show.
        for position in range(span.start, span.start + len(span.tokens)):
            put(position, [0] * len(by_table))
        kv = list(map(stored, by_table))
        if span.lease:
            self._read_through_buffer(kv[0], span.lease, head)
        frames = None if span.frames is None else Frames(self, span, self._tables, head, first)
        for position, token in enumerate(span.tokens, span.start):
            results.append(_feed(kv, self._tables, prompt, token, frames.state if frames else 0))
            if frames:
                frames.advance(position, results[-1])
            put(position, [values[-1] for values in kv])
        return results

    def _read_through_buffer(self, values, given, head):
        """A device buffer keeps the latest values that it has seen, and is believed until its lease changes."""
        lease, kept = self._buffers.get((given.buffer, head), (None, {}))
        for position, value in kept.items() if lease == given.number else ():
            if position < len(values):
                values[position] = value
        self._buffers[given.buffer, head] = given.number, dict(list(enumerate(values))[-6:])

    def check_writable(self, pages):
        # A follower carries out an order later, when rank 0 may rightly have moved on.
        for page in pages:
            if self.pool and page < self.pool.total:
                require(self.pool._holders[page] and not self.pool._kept[page], "a free or cached page was written")

    def read(self, pages):
        return [memoryview(self.memory[page]).cast("B") for page in pages]

    def write(self, pages, contents, offset=0):
        self.check_writable(pages)
        self.put(pages, contents, offset)

    def put(self, pages, contents, offset=0):
        for view, content in zip(self.read(pages), contents, strict=True):
            view[offset : offset + len(content)] = content

    def twin(self):
        return self

    def copy(self, sources, targets):
        self.write(targets, self.read(sources))

    def checksums(self, pages):
        starts = range(0, len(self._heads) * PAGE_SIZE, PAGE_SIZE)
        sums = [xxh32_intdigest(self.memory[page][at : at + PAGE_SIZE]) for page in pages for at in starts]
        return array("I", sums).tobytes()

    def clear(self, pages):
        self.check_writable(pages)
        self.put(pages, [bytes(self.page_bytes)] * len(pages))

    def clear_tail(self, page, tokens, table=0):
        for offset in range(len(self.memory[page])):
            self.memory[page][offset] *= offset % PAGE_SIZE < tokens


class StandInDraftModel:
    """A draft model and its sampler. Its KV is the tokens themselves, so what it reads back can be checked."""

    def __init__(self, drafter):
        self.owners = {}
        """The sequence that each row of logits is for, by the first of its pages."""
        self._drafter, self._memory = drafter, {}

    def run_batch(self, batch):
        self._memory |= zip(batch.slot_mapping[:, 0].tolist(), batch.tokens.tolist(), strict=True)
        contexts = []
        for row in batch.logit_rows.tolist():
            pages = batch.pages[batch.page_starts[batch.row_starts.searchsorted(row, "right") - 1] :, 0].tolist()
            slots = (pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(batch.positions[row] + 1))
            contexts.append((self.owners[pages[0]], list(map(self._memory.get, slots))))
        return contexts or None

    def mark(self):
        return lambda: None

    def start(self, new):
        pass

    def sample(self, contexts, rows):
        ids = []
        for sequence, context in contexts:
            known = min(len(context), len(sequence.tokens))
            require(context[:known] == sequence.tokens[:known], "the draft model reads wrong KV")
            ids.append([*self._drafter.guess_after(sequence, len(context), 1), 1][0])
        return lambda: (np.array(ids, np.int32), [])
