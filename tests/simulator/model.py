"""A stand-in model. Each KV value depends on all earlier ones as read from the pages, and so does each token."""

from array import array

from xxhash import xxh32_intdigest

from engine.guide import NOT_YET
from protocol.requests import Token

PAGE_SIZE = 4
VOCAB_SIZE = 50


def _kv(earlier, token):
    return xxh32_intdigest(earlier, token)


def _draw(kv, sampling, mask):
    return (xxh32_intdigest(kv, sampling.seed * 131 + sampling.choice) + mask) % VOCAB_SIZE


def _mask(output):
    """It depends on every token that the guide was told of, and on their order."""
    return xxh32_intdigest(bytes(output))


def reference_scores(prompt):
    kv = array("I")
    for token in prompt[:-1]:
        kv.append(_kv(kv, token))
    return [Token(token, float(value)) for token, value in zip(prompt[1:], kv, strict=True)]


def reference(prompt, sampling):
    """The tokens that a request must give."""
    kv, output = array("I"), []
    for token in prompt:
        kv.append(_kv(kv, token))
    while len(output) < sampling.max_tokens and not (output and output[-1] in sampling.stop_token_ids):
        output.append(_draw(kv, sampling, _mask(output) if sampling.grammar else 0))
        kv.append(_kv(kv, output[-1]))
    return output


class StandInGuide:
    """Its grammar is the most seconds that a mask may take."""

    error = None

    def __init__(self, worker, grammar, output):
        self._worker, self._slowest, self._output = worker, float(grammar), list(output)
        self._start()

    def mask(self, patience):
        self.behind = not self._ready
        return _mask(self._output) if self._ready else None

    def accept(self, token_id):
        self._output.append(token_id)
        self._start()

    def release(self):
        pass

    def _start(self):
        self._ready = self.behind = False
        self._worker.after(self._worker.world.random.uniform(0, self._slowest), self._finish)

    def _finish(self):
        self._ready, self.behind = True, False


class StandIn:
    """The engine and its page store."""

    page_bytes = PAGE_SIZE * 4

    def __init__(self, pages):
        self.pages = pages + 1
        self.memory = [array("I", [0xDEAD + page] * PAGE_SIZE) for page in range(self.pages)]

    def run(self, step):
        tokens = []
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            pages = [self.memory[page] for page in span.pages.tolist()]
            kv = array("I", b"".join(pages))[: span.start]
            for position, token in enumerate(span.tokens, span.start):
                kv.append(_kv(kv, token))
                pages[position // PAGE_SIZE][position % PAGE_SIZE] = kv[-1]
                if sequence.scoring:
                    tokens.append(Token(sequence.request.prompt[position + 1], float(kv[-1])))
            if span.logit_rows and not sequence.scoring:
                mask = sequence.guide.mask(0) if sequence.guide else 0
                tokens.append(NOT_YET if mask is None else Token(_draw(kv, sequence.request.sampling, mask)))
        return tokens

    def read(self, pages):
        return [memoryview(self.memory[page]).cast("B") for page in pages]

    def read_into(self, pages, targets):
        for view, target in zip(self.read(pages), targets, strict=True):
            target[:] = view

    def pin(self, memory):
        pass

    def write(self, pages, contents):
        for view, content in zip(self.read(pages), contents, strict=True):
            view[:] = content

    def checksums(self, pages):
        return array("I", [xxh32_intdigest(self.memory[page]) for page in pages]).tobytes()

    def clear_tail(self, page, tokens):
        for offset in range(tokens, PAGE_SIZE):
            self.memory[page][offset] = 0
