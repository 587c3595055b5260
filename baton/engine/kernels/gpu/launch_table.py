"""A card's launch parameters: the defaults, overridden by the card's tuning file."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
import triton
from triton.errors import TritonError

from baton.engine.kernels.gpu.launch_configs import Card, LaunchConfig, Problem
from baton.protocol.errors import StartupError

INTERPRETER = Card("Triton interpreter", 90)
_BLOCKS = (16, 32, 64, 128, 256)
_CURE = "delete it to use the defaults, or tune this card again"


@dataclass(frozen=True)
class LaunchTable:
    """Owns the tuned launch parameters of one card, by the name of their problem."""

    card: Card
    tuned: Mapping[str, LaunchConfig] = field(default_factory=dict)
    path: Path | None = None
    """This is the file that `tuned` was read from."""

    def __getitem__(self, problem: Problem) -> LaunchConfig:
        return self.tuned.get(problem.name, problem.default)

    @contextmanager
    def launching(self, problem: Problem) -> Iterator[LaunchConfig]:
        """Yield a problem's parameters, and blame the file if its own do not compile or fit.

        That shows only at a kernel's first launch, which is during warm-up.
        """
        try:
            yield self[problem]
        except Exception as error:
            if not (self.path and problem.name in self.tuned and does_not_compile(error)):
                raise
            reason = " ".join(str(error).split())[:200]
            raise StartupError(
                f"the tuning file {self.path} does not fit this card at '{problem.name}' ({reason}); {_CURE}"
            ) from error

    def write(self, path: Path) -> None:
        """Write a tuning file in one step, so that no worker reads half of it."""
        kernels = {name: config._asdict() for name, config in sorted(self.tuned.items())}
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.tmp")
        draft.write_text(json.dumps({"card": self.card.name, "kernels": kernels}, indent=2) + "\n")
        draft.replace(path)


def does_not_compile(error: Exception) -> bool:
    """Say whether a launch failed because its kernel does not compile or does not fit the card."""
    # Triton reports a failed pass of its compiler as a plain RuntimeError.
    return isinstance(error, TritonError) or "PassManager" in str(error)


def allowed_values(problem_name: str) -> dict[str, tuple[int, ...]]:
    """Return the values that each launch parameter may take. All of them give right results."""
    return {
        "rows": _BLOCKS,
        "step": _BLOCKS,
        "warps": (1, 2, 4, 8, 16),
        "stages": tuple(range(1, 10)),
        "columns": _BLOCKS if problem_name.startswith(("experts", "packed")) else (0,),
    }


def card_of(device: torch.device) -> Card:
    if device.type != "cuda" or triton.knobs.runtime.interpret:
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.name, 10 * properties.major + properties.minor)


def tuning_path(card: Card) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(os.environ.get("BATON_TUNING_DIR") or cache / "baton" / "tuning")
    # Unlike Path's, this `expanduser` does not raise for a user who has no home.
    return Path(os.path.expanduser(folder), re.sub(r"[^A-Za-z0-9]+", "-", card.name) + ".json")


def read_table(card: Card) -> LaunchTable:
    """Read the card's tuning file. A card that has none gets the defaults."""
    path = tuning_path(card)
    if not os.path.exists(path):
        return LaunchTable(card)
    try:
        return LaunchTable(card, _parse(json.loads(path.read_bytes()), card), path)
    except (OSError, ValueError) as error:
        raise StartupError(f"the tuning file {path} cannot be used: {error}; {_CURE}") from error


def _parse(content: object, card: Card) -> dict[str, LaunchConfig]:
    if not isinstance(content, dict) or not isinstance(content.get("kernels"), dict):
        raise ValueError("it has no table of kernels")
    if content.get("card") != card.name:
        raise ValueError(f"it is for {content.get('card')!r}, and this card is {card.name!r}")
    return {name: _parse_config(name, entry) for name, entry in content["kernels"].items()}


def _parse_config(name: str, entry: object) -> LaunchConfig:
    if not isinstance(entry, dict) or set(entry) != set(LaunchConfig._fields):
        raise ValueError(f"{name!r} must have exactly {', '.join(LaunchConfig._fields)}")
    for key, allowed in allowed_values(name).items():
        if type(entry[key]) is not int or entry[key] not in allowed:
            raise ValueError(f"{name!r} has {key} {entry[key]!r}, not one of {list(allowed)}")
    return LaunchConfig(**entry)
