"""The stand-in's recurrent state: a hash of all earlier tokens' values, kept in frames as a real one is."""

from array import array

from xxhash import xxh32_intdigest


def folded(state, value):
    return xxh32_intdigest(value.to_bytes(4), state)


class Frames:
    """One head of a span's frames. A snapshot's pages all have the state, and the last page has the records."""

    def __init__(self, store, span, tables, head, first_word):
        self._store, self._frames, self._size = store, span.frames.tolist(), tables.page_size
        self._words = slice(first_word, first_word + tables.page_size)
        # Each head and page keeps its own multiple, so that a mix-up shows and zeros stay zeros.
        self._factors = [2 * (head * tables.frame + page) + 1 for page in range(tables.frame)]
        block, known = divmod(span.start, self._size)
        *snapshot, records = map(self._read, self._frames[block % 2], self._factors)
        states = {word for page in snapshot for word in page}
        self.state = states.pop() if len(states) == 1 else 0xBAD
        for value in records[:known]:
            self.state = folded(self.state, value)

    def advance(self, position, value):
        block, offset = divmod(position, self._size)
        page = self._frames[block % 2][-1]
        self._store.check_writable([page])
        self._store.memory[page][self._words.start + offset] = value * self._factors[-1] % 2**32
        self.state = folded(self.state, value)
        if offset == self._size - 1:
            for page, factor in zip(self._frames[(block + 1) % 2][:-1], self._factors, strict=False):
                self._store.check_writable([page])
                self._store.memory[page][self._words] = array("I", [self.state * factor % 2**32] * self._size)

    def _read(self, page, factor):
        inverse = pow(factor, -1, 2**32)
        return [word * inverse % 2**32 for word in self._store.memory[page][self._words]]
