"""The `baton` command's entry point."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

PACKAGES = ("router", "prefill", "decode", "worker", "engine", "transport", "protocol")


class _OwnPackages:
    """Finds Baton's packages beside this one. Their names are common, and a user's router.py must not stand in."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(Path(__file__).parent.parent)]) if name in PACKAGES else None


def main() -> None:
    sys.meta_path.insert(0, _OwnPackages())
    try:
        from baton.cli import run

        run(sys.argv[1:], ("baton", *PACKAGES))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
