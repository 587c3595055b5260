"""The settings that only the command itself uses: where to listen, what to launch, whom to ask."""

from dataclasses import dataclass

from baton.router.tenants.key_file import checked_path
from baton.settings import Group, commands, flag, repeated, switch, values


@dataclass(frozen=True)
class ListenSettings:
    """Where a router or a worker accepts connections."""

    host: str = flag(
        default="127.0.0.1",
        parse=values.host,
        metavar="HOST",
        help="address to listen on",
        group=Group.ADDRESS,
        commands=commands.WITH_ANY_ROLE,
    )
    port: int = flag(
        default=8000,
        parse=values.whole(0, 65535),
        metavar="PORT",
        help="port to listen on; 0 takes a free one",
        group=Group.ADDRESS,
        commands=commands.WITH_ANY_ROLE,
        default_in={"prefill": 8100, "decode": 8200, "flex": 8200},
    )
    listener_fd: int | None = flag(
        default=None,
        parse=values.whole(0),
        metavar="FD",
        help=None,
        group=Group.LAUNCHER,
        commands=commands.ONE_ROLE,
    )
    """A socket that the launcher has already opened, to use in place of `host` and `port`."""


@dataclass(frozen=True)
class LaunchSettings:
    """How many workers of each role `baton serve` starts."""

    prefill: int | None = flag(
        default=None,
        parse=values.whole(0, 64),
        metavar="N",
        help="prefill workers; with 0, decode computes prompts itself (default: 1, or 0 with --flex)",
        group=Group.CLUSTER,
        commands=commands.SERVE,
    )
    decode: int | None = flag(
        default=None,
        parse=values.whole(0, 64),
        metavar="N",
        help="decode workers (default: 1, or 0 with --flex)",
        group=Group.CLUSTER,
        commands=commands.SERVE,
    )
    flex: int = flag(
        default=0,
        parse=values.whole(0, 64),
        metavar="N",
        help="workers that take either role, request by request",
        group=Group.CLUSTER,
        commands=commands.SERVE,
    )

    @property
    def workers(self) -> dict[str, int]:
        """The counts by role, in the order in which the launcher gives out GPUs."""
        usual = 0 if self.flex else 1
        return {
            "flex": self.flex,
            "decode": usual if self.decode is None else self.decode,
            "prefill": usual if self.prefill is None else self.prefill,
        }

    @property
    def pairs(self) -> int:
        """How many ways there are for a prompt's pages to go from one worker to another."""
        flex, decode, prefill = self.workers.values()
        return (decode + flex) * (prefill + flex) - flex

    def check(self) -> None:
        if not self.flex and self.decode == 0:
            raise ValueError("--decode 0 leaves no worker to generate; raise it, or add --flex")


@dataclass(frozen=True)
class DoctorSettings:
    """What `baton doctor` takes beyond the flags of `baton serve`."""

    for_launcher: str | None = flag(
        default=None,
        parse=values.one_of("gpus", "files"),
        metavar="JOB",
        help=None,
        group=Group.LAUNCHER,
        commands=("doctor",),
    )
    """If set, it only checks the GPUs or fetches the model's files, and reports to the launcher."""


@dataclass(frozen=True)
class StatusSettings:
    """Which router `baton status` asks, and how it shows the answer."""

    url: str | None = flag(
        default=None,
        parse=values.url,
        metavar="URL",
        help="the router to ask (default: this machine's, at --port)",
        group=Group.STATUS,
        commands=commands.STATUS,
    )
    port: int = flag(
        default=8000,
        parse=values.whole(1, 65535),
        metavar="PORT",
        help="the router's port on this machine",
        group=Group.STATUS,
        commands=commands.STATUS,
    )
    api_key: tuple[str, ...] = repeated(
        parse=values.api_key,
        metavar="KEY",
        help="the router's key, if it has any",
        group=Group.STATUS,
        commands=commands.STATUS,
        secret=True,
    )
    api_key_file: str | None = flag(
        default=None,
        parse=checked_path,
        metavar="FILE",
        help="the router's file of keys, whose first is used if there is no --api-key",
        group=Group.STATUS,
        commands=commands.STATUS,
        secret=True,
    )
    watch: bool = switch(
        default=False,
        help="show it again every second, with rates",
        group=Group.STATUS,
        commands=commands.STATUS,
    )
    json: bool = switch(
        default=False,
        help="print GET /cluster as it is; with --watch, one line each time",
        group=Group.STATUS,
        commands=commands.STATUS,
    )
