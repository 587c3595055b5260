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


def memory_of_rank(settings: EngineSettings) -> int:
    """Return one rank's share of the available memory."""
    available = available_host_memory()
    if settings.memory_at_launch is None:
        return available // settings.places
    # What is available now lacks what the other workers have taken of their own shares.
    taken: int = psutil.Process().memory_full_info().uss
    return max(0, min(available, settings.memory_at_launch // settings.places - taken))


def address_space_left() -> int:
    """Return the bytes that `ulimit -v` leaves this process for its model and for pools."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    mapped: int = psutil.Process().memory_info().vms
    return max(0, limit - mapped - _UNPLANNED_ADDRESSES)
