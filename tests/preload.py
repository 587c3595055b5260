"""What the server that forks test processes does once, so that each of them need not."""

import gc
from importlib import import_module

from tests.compile_kernels import compile_kernels

_ROLES = ("baton.cli", "router.server", "worker.process", "worker.probes", "decode.role", "prefill.role", "tests.roles")

for name in (*_ROLES, "tests.faults", "uvicorn.protocols.http.httptools_impl", "uvicorn.lifespan.on"):
    import_module(name)
compile_kernels("float32")
gc.freeze()
