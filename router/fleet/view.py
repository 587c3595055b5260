"""The fleet as /cluster and the metrics show it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import asdict

from baton.protocol.messages import Pair
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.member import Member
from baton.router.fleet.version import Version, distinct

STATES = ("ready", "draining", "silent", "stuck", "unpaired", "incompatible", "leaving", "waiting")
"""docs/watching.md says what each state means."""

_DOING = {
    (False, False): "idle",
    (True, False): "prompts",
    (False, True): "streams",
    (True, True): "both",
}


class Standing(NamedTuple):
    """One worker's place in the fleet."""

    member: Member
    version: Version
    state: str
    error: str | None
    """This is the reason for a state that the router itself has decided."""
    pairs: list[Pair]
    """A decode worker has reported these. For a prefill worker, they are those that it is in."""


def standings(fleet: Fleet) -> list[Standing]:
    """Return every worker's standing, in the order of their ids."""
    with_decoders = [version for version in fleet.versions if version.all_decoders]
    found = [each for version in fleet.versions for each in _standings(version, with_decoders)]
    return sorted(found, key=lambda standing: standing.member.status.id)


def describe(fleet: Fleet) -> dict[str, Any]:
    workers = standings(fleet)
    ids = {each.member.status.incarnation: each.member.status.id for each in workers}
    return {
        "workers": [_describe(standing, ids) for standing in workers],
        "unreachable": [
            {
                "address": address,
                "error": contact.error or "no answer yet",
                "id": contact.last_id or fleet.given_names.get(address),
                "state": "lost" if contact.last_id else "starting",
            }
            for address, contact in fleet.contacts.items()
            if contact.status is None
        ],
    }


def _standings(version: Version, with_decoders: list[Version]) -> Iterator[Standing]:
    as_sender = defaultdict(list)
    for decoder in version.all_decoders:
        for pair in decoder.status.pairs:
            as_sender[pair.incarnation].append(pair)
    for member in distinct(version.members):
        pairs = [*member.status.pairs, *as_sender[member.status.incarnation]]
        state = member.state
        error = None
        if with_decoders and version not in with_decoders and state != "draining":
            state, error = "incompatible", _mismatch(version, with_decoders)
        elif version.card is None:
            state, error = "waiting", "no decode worker has described the model yet"
        elif state == "leaving":
            error = "its address is no longer listed"
        elif state == "ready" and _is_unpaired(member, version):
            errors = (pair.error for pair in pairs if pair.error)
            state, error = "unpaired", next(errors, "no decode worker has reached it yet")
        yield Standing(member, version, state, error, pairs)


def _is_unpaired(member: Member, version: Version) -> bool:
    if member.status.role != "prefill" or not version.roster.decoders:
        return False
    return member.status.incarnation not in version.roster.prefillers


def _mismatch(version: Version, others: list[Version]) -> str:
    """Say how a prefill worker differs from the decode workers that are most like it."""

    def differences(other: Version) -> list[str]:
        found = other.fingerprint.differences(version.fingerprint)
        if other.names != version.names:
            found.insert(0, f"name is {','.join(version.names)}, not {','.join(other.names)}")
        return found

    nearest = min(map(differences, others), key=lambda found: (len(found), found))
    return f"it matches no decode worker: its {'; '.join(nearest)}"


def _describe(standing: Standing, ids: dict[str, str]) -> dict[str, Any]:
    """`ids` has each worker's id, by its incarnation."""
    member = standing.member
    status = member.status
    pairs = [pair for pair in standing.pairs if pair.incarnation in ids]
    in_use = sorted({pair.transport for pair in pairs if pair.transport})
    return {
        "id": status.id,
        "role": status.role,
        "models": list(standing.version.names),
        "version": standing.version.id,
        "state": standing.state,
        "error": standing.error,
        "pid": status.pid,
        "rank_pids": list(status.rank_pids or [status.pid]),
        "address": member.contact.address,
        "incarnation": status.incarnation,
        "transport": ",".join(in_use) or next(iter(status.transports), None),
        "transports": status.transports,
        "queued_tokens": status.queued_tokens,
        "doing": _DOING[bool(status.load.prompts), bool(status.load.streams)],
        "load": asdict(status.load),
        "costs": status.costs and asdict(status.costs),
        "pages": status.pages,
        "cache": status.cache,
        "held": status.held,
        "counters": status.counters,
        "pairs": [
            {
                "prefill": ids[pair.incarnation],
                "ready": pair.ready,
                "error": pair.error,
                "transport": pair.transport,
                "passed_over": pair.passed_over,
            }
            for pair in status.pairs
            if pair.incarnation in ids
        ],
    }
