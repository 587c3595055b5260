"""Which model a request is for, and which of that model's versions gets it."""

from collections.abc import Collection, Sequence

from baton.protocol.errors import Failure, unavailable
from baton.router.fleet.version import Version

NO_DECODE_WORKER = unavailable(
    "No decode worker is ready. GET /cluster shows what the router knows of each."
)
_MOST_NAMES_SHOWN = 8


def by_name(versions: Collection[Version]) -> dict[str, list[Version]]:
    """Return the versions that can be asked for, under each of their names.

    Models come in the order of their first names, and each one's other names follow that.
    """
    named: dict[str, list[Version]] = {}
    for version in sorted(versions, key=lambda version: (version.names, version.id)):
        # Reading the roster brings the capacity up to date.
        if version.is_ready or (version.card and version.capacity):
            for name in version.names:
                named.setdefault(name, []).append(version)
    return named


def find(
    versions: Collection[Version], name: str | None, default: str | None
) -> tuple[str, list[Version]] | Failure:
    """Return the name of the model that a request gets, and the versions that could serve it.

    While no version is ready, that is the one seen last, and the request waits for its workers.
    """
    named = by_name(versions)
    if not named:
        return NO_DECODE_WORKER
    if not name:
        ready = (each for each in named if any(version.is_ready for version in named[each]))
        name = default or next(ready, next(iter(named)))
    if name in named:
        ready_versions = [version for version in named[name] if version.is_ready]
        return name, ready_versions or [max(named[name], key=lambda each: each.decoders_seen_at)]
    if name == default or any(name in version.names for version in versions):
        return unavailable(f"No decode worker of the model {name[:200]!r} is ready.")
    served = ", ".join(map(repr, list(named)[:_MOST_NAMES_SHOWN]))
    message = f"The model {name[:200]!r} does not exist. This server has {served}."
    return Failure(404, message, "model_not_found", "model")


def take_turn(versions: Sequence[Version]) -> Version:
    """Choose among one model's versions, so that each gets requests in proportion to its room."""
    if len(versions) == 1:
        return versions[0]
    # If all of them are full, their numbers of workers decide.
    rooms = [version.room + len(version.roster.decoders) for version in versions]
    for version, room in zip(versions, rooms, strict=True):
        version.credit += room / sum(rooms)
    chosen = max(versions, key=lambda version: version.credit)
    chosen.credit -= 1
    return chosen
