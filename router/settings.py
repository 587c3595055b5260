"""What the user may choose about a router, beyond its links."""

from dataclasses import dataclass

from baton.protocol.address import parse_address
from baton.protocol.messages import Targets
from baton.router.chat.settings import MODEL_NAME, ChatSettings
from baton.router.tenants.key_file import checked_path
from baton.settings import Group, commands, flag, repeated, values

_ORIGIN = values.matching(
    r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", "* or an origin with no path, such as https://example.com"
)
_MILLISECONDS = values.checked(
    float, lambda ms: 1 <= ms <= 3_600_000, "a number of milliseconds, from 1 to 3600000"
)


@dataclass(frozen=True)
class RouterSettings(ChatSettings):
    """A router's workers, what its API offers, and how long it waits for a failover or a drain."""

    workers: tuple[str, ...] = repeated(
        default=("127.0.0.1:8100", "127.0.0.1:8200"),
        parse=parse_address,
        metavar="HOST:PORT",
        help="a worker of any role, or a DNS name for many",
        group=Group.CLUSTER,
        commands=commands.ROUTER,
    )
    api_key: tuple[str, ...] = repeated(
        parse=values.api_key,
        metavar="KEY",
        help="require this key; give each tenant its own",
        group=Group.API,
        commands=commands.WITH_ROUTER,
        spaced=True,
        secret=True,
        other_variable="VLLM_API_KEY",
    )
    api_key_file: str | None = flag(
        default=None,
        parse=checked_path,
        metavar="FILE",
        help="require a key from this TOML file of tenants, which is read again when it changes",
        group=Group.API,
        commands=commands.WITH_ROUTER,
        secret=True,  # A key may be given here by mistake, and an empty variable must be refused.
    )
    default_model: str | None = flag(
        default=None,
        parse=MODEL_NAME,
        metavar="NAME",
        help="the model of a request that names none (default: the first by name that is ready)",
        group=Group.API,
        commands=commands.ROUTER,
    )
    allowed_origins: tuple[str, ...] = repeated(
        parse=_ORIGIN,
        metavar="ORIGIN",
        help="let web pages from here, or from *, call the API (CORS)",
        group=Group.API,
        commands=commands.WITH_ROUTER,
        json_list=True,
    )
    default_chat_template_kwargs: str | None = flag(
        default=None,
        parse=values.json_object,
        metavar="JSON",
        help="variables for the chat template, such as enable_thinking; a request's own win",
        group=Group.API,
        commands=commands.WITH_ROUTER,
    )
    ssl_certfile: str | None = flag(
        default=None,
        parse=values.name,
        metavar="FILE",
        help="serve HTTPS with this PEM certificate chain",
        group=Group.ADDRESS,
        commands=commands.WITH_ROUTER,
    )
    ssl_keyfile: str | None = flag(
        default=None,
        parse=values.name,
        metavar="FILE",
        help="its private key, if that is not in the same file",
        group=Group.ADDRESS,
        commands=commands.WITH_ROUTER,
    )
    root_path: str | None = flag(
        default=None,
        parse=values.matching(r"/|(/[\w~-][\w.~-]*)+/?", "a path such as /llm"),
        metavar="PATH",
        help="the path under which a proxy offers this server, whether it strips that or not",
        group=Group.ADDRESS,
        commands=commands.WITH_ROUTER,
    )
    otlp_traces_endpoint: str | None = flag(
        default=None,
        parse=values.matching(
            r"(https?|grpcs?)://[^/\s]\S*|[^/\s]+", "HOST:PORT, or a URL for http(s) or grpc(s)"
        ),
        metavar="URL",
        help="send a trace of each request to this OpenTelemetry collector",
        group=Group.LOGS,
        commands=commands.WITH_ROUTER,
    )
    worker_names: tuple[str, ...] = repeated(
        parse=str,
        metavar="NAME",
        help=None,
        group=Group.LAUNCHER,
        commands=commands.ROUTER,
    )
    """The launcher's name for each of `workers`, by which one that is starting is shown."""
    request_memory: int = flag(
        default=512,
        parse=values.whole(16),
        metavar="MIB",
        help="the router's memory for bodies, tokenizing, schemas and unstreamed replies",
        group=Group.API,
        commands=commands.WITH_ROUTER,
    )
    max_connections: int = flag(
        default=10_000,
        parse=values.whole(8),
        metavar="N",
        help="clients' connections; fewer if the limit on open files is low",
        group=Group.API,
        commands=commands.WITH_ROUTER,
    )
    http_timeout_head: float = flag(
        default=10.0,
        parse=values.seconds(0.1),
        metavar="SECONDS",
        help="how long a client may take to send a request's line and headers",
        group=Group.API,
        commands=commands.WITH_ROUTER,
    )
    sse_keep_alive_interval: float = flag(
        default=15.0,
        parse=values.seconds(0),
        metavar="SECONDS",
        help="a stream that is silent for this long gets a keep-alive; 0 sends none",
        group=Group.API,
        commands=commands.WITH_ROUTER,
    )
    http_timeout_keep_alive: int = flag(
        default=620,
        parse=values.whole(1),
        metavar="SECONDS",
        help="how long an idle connection stays open; keep it above your proxy's own time",
        group=Group.API,
        commands=commands.WITH_ROUTER,
        other_variable="VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
    )
    """A proxy that reuses a connection just as it closes gives a 502, so the proxy must go first.

    Go's client waits 90 s, and Google's load balancer 600 s.
    """
    discovery_interval: float = flag(
        default=2.0,
        parse=values.seconds(0.1),
        metavar="SECONDS",
        help="how often names are looked up again",
        group=Group.CLUSTER,
        commands=commands.ROUTER,
    )
    target_ttft: float | None = flag(
        default=None,
        parse=_MILLISECONDS,
        metavar="MS",
        help="the time to the first token that placement aims for "
        "(default: three times what an idle worker would take, and two gaps)",
        group=Group.CLUSTER,
        commands=commands.WITH_ROUTER,
    )
    target_itl: float | None = flag(
        default=None,
        parse=_MILLISECONDS,
        metavar="MS",
        help="the longest gap between two tokens; flex workers fit prompts into it "
        "(default: four steps of a lone stream)",
        group=Group.CLUSTER,
        commands=commands.WITH_ROUTER,
    )
    failover_timeout: float = flag(
        default=30.0,
        parse=values.seconds(0),
        metavar="SECONDS",
        help="how long a request waits for a decode worker",
        group=Group.FAILURES,
        commands=commands.WITH_ROUTER,
    )
    max_failovers: int = flag(
        default=2,
        parse=values.whole(0, 10),
        metavar="N",
        help="times a stream may move without gaining a token",
        group=Group.FAILURES,
        commands=commands.WITH_ROUTER,
    )
    router_drain_timeout: float = flag(
        default=120.0,
        parse=values.seconds(0),
        metavar="SECONDS",
        help="after SIGTERM, how long the router lets open requests finish",
        group=Group.FAILURES,
        commands=commands.WITH_ROUTER,
    )

    @property
    def targets(self) -> Targets:
        return Targets(*(ms and ms / 1000 for ms in (self.target_ttft, self.target_itl)))

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.api_key_file)
