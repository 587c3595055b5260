"""A folder in memory, which may be shared, and all that can go wrong with it."""

import errno

from tests.simulation.simulator.model import Copier


class SimulatedFiles:
    """The product's `Files`. The format, and everything above it, is the product's own."""

    def __init__(self, world, limit=10**6):
        self.world, self.limit = world, limit
        self.contents, self._used_at = {}, {}
        self.full_until = self.broken_until = self.hangs_until = 0.0
        self.tears_next_write = False

    @property
    def used(self):
        return sum(map(len, self.contents.values()))

    def names_in(self, path):
        return list({each.split("/")[1] for each in self.contents if each.startswith(path)})

    def exists(self, path):
        return path in self.contents

    def touch(self, path, used_at):
        self._used_at[path] = used_at

    def read_ahead(self, path):
        pass

    def read(self, path, size):
        if self.world.now < self.broken_until:
            raise OSError(errno.EIO, "Input/output error")
        return self.contents[path][: size + 1]

    def write(self, path, parts, used_at):
        if self.world.now < self.full_until:
            raise OSError(errno.ENOSPC, "No space left on device")
        content, tears, self.tears_next_write = b"".join(parts), self.tears_next_write, False
        self.contents[path] = content[: len(content) // 2] if tears else content
        self._used_at[path] = used_at
        while self.used > self.limit:
            del self.contents[min(self.contents, key=self._used_at.get)]

    def remove(self, path):
        self.contents.pop(path, None)

    def clear(self):
        self.contents.clear()

    def flip_bits(self, pick):
        for path in pick.sample(list(self.contents), len(self.contents) // 3):
            content = bytearray(self.contents[path])
            content[pick.randrange(len(content))] ^= 1 << pick.randrange(8)
            self.contents[path] = bytes(content)

    def shuffle(self, pick):
        """Each file is whole, but in another's place, which may be another tenant's."""
        contents = list(self.contents.values())
        pick.shuffle(contents)
        self.contents = dict(zip(self.contents, contents, strict=True))


class DiskThread(Copier):
    def __init__(self, rank, files):
        super().__init__(rank)
        self.seconds, self._files = 0.01, files

    def __call__(self, job):
        self._free_at = max(self._free_at, self._files.hangs_until)
        return super().__call__(job)
