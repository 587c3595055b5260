"""How much of the host's memory a worker may plan with."""

import resource
import sys

import psutil

from baton.engine import cgroups
from baton.engine.settings import EngineSettings

_UNPLANNED_ADDRESSES = 1 << 30
"""Threads' stacks and heaps, the compiler and libraries later take about this many addresses."""


def available_host_memory() -> int:
    """Return the bytes that this process and its neighbours may still take between them."""
    return int(min([psutil.virtual_memory().available, *cgroups.memory_left()]))


def memory_of_rank(settings: EngineSettings, shared_bytes: int = 0) -> int:
    """Return one rank's share of the available memory.

    It may plan with `shared_bytes` as a whole, which it has in common with the workers like it.
    """
    available = available_host_memory()
    if settings.memory_at_launch is None:
        return available // settings.places
    # What is available now lacks what the other workers have taken of their own shares.
    taken: int = psutil.Process().memory_full_info().uss
    share = settings.memory_at_launch // settings.places - taken
    if settings.workers_alike > 1:
        available += shared_bytes
        share += shared_bytes - shared_bytes // settings.workers_alike
    return max(0, min(available, share))


def address_space_left() -> int:
    """Return the bytes that `ulimit -v` leaves this process for its model and for pools."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    mapped: int = psutil.Process().memory_info().vms
    return max(0, limit - mapped - _UNPLANNED_ADDRESSES)
