"""What the user may choose about tensor parallelism."""

from dataclasses import dataclass

from baton.protocol.errors import StartupError
from baton.settings import Group, commands, flag, values


@dataclass(frozen=True)
class RankSettings:
    """How many ranks a worker has, how they are spread over hosts, and where they meet."""

    tensor_parallel_size: int = flag(
        default=1,
        parse=values.whole(1, 256),
        metavar="N",
        help="ranks of a worker, each a process with a GPU",
        group=Group.TENSOR_PARALLELISM,
        commands=commands.WITH_WORKERS,
    )
    prefill_tp: int | None = flag(
        default=None,
        parse=values.whole(1, 256),
        metavar="N",
        help="the same, for prefill workers alone",
        group=Group.TENSOR_PARALLELISM,
        commands=commands.WITH_WORKERS,
    )
    decode_tp: int | None = flag(
        default=None,
        parse=values.whole(1, 256),
        metavar="N",
        help="the same, for decode workers alone",
        group=Group.TENSOR_PARALLELISM,
        commands=commands.WITH_WORKERS,
    )
    nnodes: int = flag(
        default=1,
        parse=values.whole(1, 256),
        metavar="N",
        help="hosts that this worker's ranks are spread over",
        group=Group.TENSOR_PARALLELISM,
        commands=commands.ONE_WORKER,
    )
    node_rank: int = flag(
        default=0,
        parse=values.whole(0),
        metavar="N",
        help="which of them this is; the router talks to 0",
        group=Group.TENSOR_PARALLELISM,
        commands=commands.ONE_WORKER,
    )
    master_addr: str | None = flag(
        default=None,
        parse=values.host,
        metavar="HOST",
        help="the host of --node-rank 0",
        group=Group.TENSOR_PARALLELISM,
        commands=commands.ONE_WORKER,
    )
    master_port: int = flag(
        default=29501,
        parse=values.whole(1, 65535),
        metavar="PORT",
        help="where the nodes meet on it",
        group=Group.TENSOR_PARALLELISM,
        commands=commands.ONE_WORKER,
    )
    rank_port: int = flag(
        default=0,
        parse=values.whole(0, 65000),
        metavar="PORT",
        help="a node's ranks listen on this port and the next ones; 0 takes free ones",
        group=Group.TENSOR_PARALLELISM,
        commands=commands.ONE_WORKER,
    )

    def __post_init__(self) -> None:
        if self.node_rank >= self.nnodes:
            raise StartupError(
                f"--node-rank {self.node_rank} must be less than --nnodes {self.nnodes}"
            )
        if self.nnodes > 1 and self.master_addr is None:
            raise StartupError(
                f"--nnodes {self.nnodes} needs --master-addr: the address of the host with --node-rank 0"
            )

    def tp_size(self, role: str) -> int:
        own = {"prefill": self.prefill_tp, "decode": self.decode_tp}.get(role)
        return own or self.tensor_parallel_size

    def on_each_node(self, role: str) -> int:
        if self.tp_size(role) % self.nnodes:
            raise StartupError(
                f"--nnodes {self.nnodes} must divide the tensor-parallel size, {self.tp_size(role)}"
            )
        return self.tp_size(role) // self.nnodes
