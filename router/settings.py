"""What the user may choose about a router, beyond its links."""

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from baton.protocol.address import parse_address
from baton.router.formats.families import REASONING_PARSERS, TOOL_CALL_PARSERS
from baton.settings import Group, commands, flag, repeated, values

_ORIGIN = values.matching(
    r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", "* or an origin with no path, such as https://example.com"
)


def _chat_template(given: str) -> str:
    """Return a template's source. `given` is either the source or a file that holds it."""
    # Every command imports this module, and few of them need Jinja.
    from jinja2 import TemplateSyntaxError

    from baton.router.chat.template import compile_template

    try:
        content = Path(given).read_bytes() if os.path.isfile(given) else given.encode()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        source = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        compile_template(source)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"must be a readable file in UTF-8 ({error})") from None
    except TemplateSyntaxError as error:
        raise ValueError(f"must be valid Jinja (line {error.lineno}: {error.message})") from None
    if "{{" not in source or "\0" in source or given.endswith(".json"):
        raise ValueError("must be a Jinja template, or a file that holds one")
    return source


def _parser_name(*names: str) -> Callable[[str], str]:
    """Take one of `names`. vLLM and SGLang differ in where they put hyphens and underscores."""
    by_letters = {re.sub("[-_]", "", name): name for name in names}
    one_of = values.one_of(*names)
    return lambda given: one_of(by_letters.get(re.sub("[-_]", "", given), given))


@dataclass(frozen=True)
class RouterSettings:
    """A router's workers, what its API offers, and how long it waits for a failover or a drain."""

    workers: tuple[str, ...] = repeated(
        default=("127.0.0.1:8100", "127.0.0.1:8200"),
        parse=parse_address,
        metavar="HOST:PORT",
        help="a worker of either role, or a DNS name for many",
        group=Group.CLUSTER,
        commands=commands.ROUTER,
    )
    api_key: tuple[str, ...] = repeated(
        parse=values.api_key,
        metavar="KEY",
        help="require this key; give each tenant its own",
        group=Group.API,
        commands=commands.WITH_ROUTER,
        secret=True,
    )
    served_model_name: tuple[str, ...] = repeated(
        parse=values.matching(r"[^,]+", "a name with no commas"),
        metavar="NAME",
        help="the model's name in the API, in place of MODEL",
        group=Group.API,
        commands=commands.WITH_ROUTER,
    )
    chat_template: str | None = flag(
        default=None,
        parse=_chat_template,
        metavar="FILE",
        help="a Jinja template, or its file, in place of the model's",
        group=Group.API,
        commands=commands.WITH_ROUTER,
    )
    tool_call_parser: str = flag(
        default="auto",
        parse=_parser_name("auto", *TOOL_CALL_PARSERS),
        metavar="NAME",
        help="how the model writes tool calls, by vLLM's or SGLang's name; auto tries its template",
        group=Group.API,
        commands=commands.WITH_ROUTER,
    )
    reasoning_parser: str = flag(
        default="auto",
        parse=_parser_name("auto", "none", *REASONING_PARSERS),
        metavar="NAME",
        help=(
            "how the model marks reasoning, by vLLM's or SGLang's name; auto tries its template, "
            "and none leaves reasoning in the content"
        ),
        group=Group.API,
        commands=commands.WITH_ROUTER,
    )
    allowed_origins: tuple[str, ...] = repeated(
        parse=_ORIGIN,
        metavar="ORIGIN",
        help="let web pages from here, or from *, call the API (CORS)",
        group=Group.API,
        commands=commands.WITH_ROUTER,
        json_list=True,
    )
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
    def needs_key(self) -> bool:
        return bool(self.api_key)
