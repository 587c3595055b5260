"""A stand-in model. Each KV value depends on all earlier ones as read from the pages, and so does each token."""

from array import array

from xxhash import xxh32_intdigest

from protocol.requests import Token

PAGE_SIZE = 4
VOCAB_SIZE = 50


def _kv(earlier, token):
    return xxh32_intdigest(earlier, token)


def _draw(kv, sampling):
    return xxh32_intdigest(kv, sampling.seed * 131 + sampling.choice) % VOCAB_SIZE


def reference(prompt, sampling):
    """The tokens that a request must give."""
    kv, output = array("I"), []
    for token in prompt:
        kv.append(_kv(kv, token))
    while len(output) < sampling.max_tokens and not (output and output[-1] in sampling.stop_token_ids):
        output.append(_draw(kv, sampling))
        kv.append(_kv(kv, output[-1]))
    return output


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
            if span.wants_logits:
                tokens.append(Token(_draw(kv, sequence.request.sampling)))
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
