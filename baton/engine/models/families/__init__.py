"""The families of models. Each file lists its own in `FAMILIES`, and is found by being here."""

import importlib
import pkgutil
from functools import cache

from baton.engine.models.family import Family


@cache
def every_family() -> tuple[Family, ...]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return tuple(family for name in names for family in importlib.import_module(name).FAMILIES)
