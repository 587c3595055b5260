"""Each command of `baton`, as the typed settings that it receives.

A command takes those flags of its settings classes that name it in `commands`. The other fields
keep their defaults. Within a heading of `--help`, flags come in the order of the classes here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from baton.bench.settings import (
    CompareSettings,
    LoadSettings,
    RequestSettings,
    ResultSettings,
    ServerSettings,
)
from baton.cli.settings import DoctorSettings, LaunchSettings, ListenSettings, StatusSettings
from baton.engine.settings import EngineSettings
from baton.router.chat.settings import ChatSettings
from baton.router.settings import RouterSettings
from baton.settings import Flag, Group, flags_in
from baton.telemetry.logs import LogSettings
from baton.transport.settings import LinkSettings, TransportSettings
from baton.worker.settings import WorkerSettings
from baton.worker.tp.settings import RankSettings


@dataclass(frozen=True)
class Command:
    """A parsed command line. A subclass has one field for each settings class that it needs."""

    name: ClassVar[str]
    summary: ClassVar[str]

    @classmethod
    def parts(cls) -> dict[str, type]:
        """Return the command's settings classes, by the names of the fields that hold them."""
        parts: dict[str, type] = {}
        for each in fields(cls):
            if isinstance(each.type, type) and is_dataclass(each.type):
                parts[each.name] = each.type
        return parts

    @classmethod
    def flags(cls) -> list[Flag]:
        """Return the flags that the command takes, in the order of `--help`."""
        declared = [flag for part in cls.parts().values() for flag in flags_in(part)]
        taken = [flag for flag in declared if cls.name in flag.commands]
        return sorted(taken, key=lambda flag: list(Group).index(flag.group))

    def flag_values(self) -> dict[Flag, Any]:
        """Return every field of the command's settings by its flag, to hand on or to save."""
        return {
            flag: getattr(getattr(self, name), flag.key)
            for name, part in self.parts().items()
            for flag in flags_in(part)
            if flag.file_for is None
        }

    def check(self) -> None:
        """Raise ValueError if flags of different settings classes do not go together."""


class PlannedWorker(NamedTuple):
    """One of the workers that `baton serve` starts."""

    name: str
    role: str
    tp_size: int
    engine: EngineSettings


@dataclass(frozen=True)
class ServeCommand(Command):
    name = "serve"
    summary = "start a router and its workers on this machine"

    listen: ListenSettings
    launch: LaunchSettings
    router: RouterSettings
    links: LinkSettings
    engine: EngineSettings
    transport: TransportSettings
    worker: WorkerSettings
    ranks: RankSettings
    logs: LogSettings

    def check(self) -> None:
        self.worker.check()
        self.engine.check(self.worker.enable_prefix_caching)
        self.launch.check()

    def with_one_copy(self) -> Self:
        return replace(self, launch=LaunchSettings(flex=1))

    def workers(self) -> list[PlannedWorker]:
        """Return the workers to start. Their ranks have consecutive places, which decide GPUs."""
        counts = self.launch.workers
        places = sum(count * self.ranks.tp_size(role) for role, count in counts.items())
        shared = replace(self.engine, workers_here=sum(counts.values()), places=places)
        workers = []
        place = 0
        for role, count in counts.items():
            tp_size = self.ranks.tp_size(role)
            alike = sum(counts[each] for each in counts if self.ranks.tp_size(each) == tp_size)
            for index in range(count):
                engine = replace(shared.for_role(role), place=place, workers_alike=alike)
                workers.append(PlannedWorker(f"{role}-{index}", role, tp_size, engine))
                place += tp_size
        return workers


@dataclass(frozen=True)
class DoctorCommand(ServeCommand):
    name = "doctor"
    summary = "check whether `baton serve` would run here with the same flags, and say how to cure what is amiss"

    doctor: DoctorSettings


@dataclass(frozen=True)
class RouterCommand(Command):
    name = "router"
    summary = "run the OpenAI API in front of workers that are started separately"

    listen: ListenSettings
    router: RouterSettings
    links: LinkSettings
    logs: LogSettings


@dataclass(frozen=True)
class WorkerCommand(Command):
    """What every command that runs one worker receives. The command's name is the worker's role."""

    listen: ListenSettings
    chat: ChatSettings
    links: LinkSettings
    engine: EngineSettings
    transport: TransportSettings
    worker: WorkerSettings
    ranks: RankSettings
    logs: LogSettings

    def check(self) -> None:
        self.worker.check()
        self.engine.check(self.worker.enable_prefix_caching)


class PrefillCommand(WorkerCommand):
    name = "prefill"
    summary = "run one worker that turns prompts into KV pages"


class DecodeCommand(WorkerCommand):
    name = "decode"
    summary = "run one worker that generates tokens"


class FlexCommand(WorkerCommand):
    name = "flex"
    summary = "run one worker that does both, as the routers choose for each request"


@dataclass(frozen=True)
class StatusCommand(Command):
    name = "status"
    summary = "show a running cluster's workers"

    status: StatusSettings


@dataclass(frozen=True)
class BenchCommand(Command):
    """The settings of `baton bench`."""

    name = "bench"
    summary = "measure any server with the OpenAI API, or find the best split of this machine with --compare"

    server: ServerSettings
    comparison: CompareSettings
    requests: RequestSettings
    load: LoadSettings
    results: ResultSettings
    # --compare only passes most flags of `baton serve` on. These are the ones that it also reads.
    engine: EngineSettings
    worker: WorkerSettings
    ranks: RankSettings
    logs: LogSettings

    changed: Mapping[Flag, Any] = field(repr=False)
    """The values that the command line changed from what variables and defaults alone would give.

    Only these are refused where they have no effect, since a variable may be for another command.
    """

    @classmethod
    def flags(cls) -> list[Flag]:
        """Return its own flags, and then each flag of `baton serve` whose name is still free."""
        own = super().flags()
        names = {flag.name for flag in own}
        return own + [flag for flag in ServeCommand.flags() if flag.name not in names]

    @property
    def passed_on(self) -> dict[Flag, Any]:
        """The flags of `baton serve` that were given for the servers that --compare starts."""
        changed = self.changed.items()
        return {flag: value for flag, value in changed if self.name not in flag.commands}

    def check(self) -> None:
        self.worker.check()
        self.engine.check(self.worker.enable_prefix_caching)


COMMANDS: dict[str, type[Command]] = {
    command.name: command
    for command in (
        ServeCommand,
        RouterCommand,
        PrefillCommand,
        DecodeCommand,
        FlexCommand,
        DoctorCommand,
        StatusCommand,
        BenchCommand,
    )
}
