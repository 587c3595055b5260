"""Talking to a server with the OpenAI API: what it takes, and when each chunk arrives."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, product
from typing import Any, Literal

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from baton.bench.workload import Request
from baton.cli.terminal import printable
from baton.protocol.errors import StartupError

Clock = Callable[[], float]
Said = Sequence[str]
"""A conversation so far: a prompt, its reply, the next prompt, and so on."""
Outcome = Literal["complete", "shortened", "refused", "failed", "interrupted"]

# Each of these words is one token in the common vocabularies.
_WORDS = (  # noqa: SIM905
    "the of and to in is for on with as by at from that this it be are was or an not have has one "
    "all can will more time new like people year day way work life world house water city name "
    "part place case point group number night light story book game line side word home room car "
    "door tree road"
).split()
_PROMPT_FORMS = (range(1000, 20000), range(3, 256), None)
"""The prompts to try, in order: ids that any real model has, ids that even a toy has, and text."""
_USAGE = {"stream_options": {"include_usage": True}}
_EXTENSIONS: tuple[dict[str, Any], ...] = (_USAGE | {"ignore_eos": True}, _USAGE, {})
"""The optional fields of a request, from the most to the fewest that a server may take."""
_TEMPLATE_TOKENS = 64
"""This much room is left for what a server adds to a text: special tokens, or a chat's template."""
_PROBE = Request(16, 2, [(0, 16)])
_BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError, ValueError)


@dataclass
class Reply:
    """What became of one request. Times are in seconds from the start of its load."""

    due: float
    """Latencies count from here, however late the request was sent."""
    asked_tokens: int
    prompt_tokens: int
    sent: float | None = None
    arrivals: list[float] = field(default_factory=list)
    """When each chunk that brought a token came. A token may have no text."""
    ended: float = 0.0
    output_tokens: int = 0
    cached_tokens: int | None = None
    prefilled_by: str | None = None
    outcome: Outcome = "interrupted"
    status: int | None = None
    error: str | None = None

    @property
    def succeeded(self) -> bool:
        return self.outcome in ("complete", "shortened")


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        delta = self.delta
        return bool(self.text or (delta and any(msgspec.structs.astuple(delta))))


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass(frozen=True)
class Client:
    """One server's address and the form of request that it takes. It holds no connection itself."""

    url: str
    endpoint: str
    timeout: float
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    context: int | None = None
    extra_body: dict[str, Any] = field(default_factory=dict)
    token_ids: range | None = None
    """The ids that prompts are drawn from, or None if prompts go as text."""
    extensions: dict[str, Any] = field(default_factory=dict)

    @property
    def is_chat(self) -> bool:
        return self.endpoint.endswith("/chat/completions")

    @property
    def room(self) -> int | None:
        """The most tokens that a request's prompt and reply may have."""
        if not self.context:
            return None
        added_by_server = 0 if self.token_ids else _TEMPLATE_TOKENS
        return max(2, self.context - added_by_server)

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # Drop an idle connection before the server does, since that could fail a request.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
            timeout=aiohttp.ClientTimeout(
                sock_connect=min(30, self.timeout), sock_read=self.timeout
            ),
            headers={"authorization": f"Bearer {self.api_key}"} if self.api_key else {},
        )

    async def adapted(self, ignore_eos: bool, as_text: bool = False) -> "Client":
        """Return a client that knows the model, its context, and the most exact form of request."""
        prompt_forms = [None] if self.is_chat or as_text else _PROMPT_FORMS
        wanted = [each for each in _EXTENSIONS if ignore_eos or "ignore_eos" not in each]
        async with self.session() as session:
            known = await self._with_model(session)
            for token_ids, extensions in product(prompt_forms, wanted):
                client = replace(known, token_ids=token_ids, extensions=extensions)
                reply = Reply(0, 0, 0)
                await client.stream(session, client.body(_PROBE, "probe"), reply, lambda: 0)
                if reply.succeeded:
                    return client
                if reply.status not in (200, 400, 422, 500):  # No other form would help.
                    break
        cause = f"{self.url}{self.endpoint} did not serve a short request ({reply.error})"
        if reply.status in (404, 405):
            cause += "; check --base-url, --endpoint and --model"
        raise StartupError(cause)

    def text(self, request: Request, salt: str) -> str:
        return " ".join(_WORDS[index] for index in request.prompt(salt, range(len(_WORDS))))

    def body(self, request: Request, salt: str, said: Said = ()) -> bytes:
        body: dict[str, Any] = {"temperature": 0} | self.extensions | self.extra_body
        if self.token_ids:
            body["prompt"] = request.prompt(salt, self.token_ids)
        elif self.is_chat:
            turns = zip(cycle(("user", "assistant")), [*said, self.text(request, salt)])
            body["messages"] = [{"role": role, "content": text} for role, text in turns]
        else:
            # A reply follows its prompt as it came, so that its tokens stay the same.
            earlier = "".join(
                f"{prompt}{reply}\n" for prompt, reply in zip(said[::2], said[1::2], strict=True)
            )
            body["prompt"] = earlier + self.text(request, salt)
        body |= {"model": self.model, "max_tokens": request.output_length, "stream": True}
        return msgspec.json.encode(body)

    async def stream(
        self, session: aiohttp.ClientSession, body: bytes, reply: Reply, clock: Clock
    ) -> str:
        """Return the text. `reply` is filled in as it comes, so it is true if this is cancelled."""
        reply.sent = clock()
        url = self.url + self.endpoint
        data = aiohttp.BytesPayload(body, content_type="application/json")
        try:
            async with session.post(url, data=data, allow_redirects=False) as response:
                reply.status = response.status
                reply.prefilled_by = response.headers.get("x-baton-prefill")
                if response.status == 200:
                    return await self._read(response, reply, clock)
                cause = f"HTTP {response.status}: {_message(await response.content.read(4096))}"
                refused = 400 <= response.status < 500 or response.status == 503
                reply.outcome = "refused" if refused else "failed"
        except _BROKEN as error:
            reply.outcome = "failed"
            cause = self._cause(error)
        reply.ended = clock()
        reply.error = self._safe(cause)
        return ""

    async def _read(self, response: aiohttp.ClientResponse, reply: Reply, clock: Clock) -> str:
        """Time a stream's chunks. Raise ValueError if it is not a whole stream of tokens."""
        usage = _Usage()
        pieces = []
        finish_reason = None
        is_first = True
        done = False
        async for line in response.content:
            now = clock()
            data = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or not data:
                continue
            done = data == b"[DONE]"
            if done:
                continue  # Read on to the body's end, so that the connection can be used again.
            chunk = msgspec.json.decode(data, type=_Chunk)
            if chunk.error:
                raise ValueError(f"error event: {_message(data)}")
            usage = chunk.usage or usage
            if not chunk.choices or finish_reason:
                continue
            choice = chunk.choices[0]
            finish_reason = choice.finish_reason
            reply.ended = now
            pieces.append(choice.text or (choice.delta and choice.delta.content) or "")
            # Without text, a chat's opening chunk and any stream's closing one may be no token.
            opens = self.is_chat and is_first and not finish_reason
            closes = finish_reason and reply.arrivals
            if choice.has_text or not (opens or closes):
                reply.arrivals.append(now)
            is_first = False
        if not reply.arrivals:
            raise ValueError("the reply held no stream of tokens")
        if finish_reason in ("abort", "error") or not (finish_reason or done):
            raise ValueError("the stream broke off")
        _count_tokens(reply, usage, finish_reason)
        return "".join(pieces)

    async def _with_model(self, session: aiohttp.ClientSession) -> "Client":
        """Return a client with the model's name and context, from the server's list of models."""
        path = self.endpoint.removesuffix("/completions").removesuffix("/chat") + "/models"
        try:
            async with session.get(self.url + path, allow_redirects=False) as response:
                if response.status == 401:
                    cure = "set BATON_API_KEY or pass --api-key"
                    raise StartupError(f"{self.url} wants a valid key; {cure}")
                models = msgspec.json.decode(await response.read(), type=_Models).data
        except msgspec.DecodeError:
            models = []
        except _BROKEN as error:
            cause = self._safe(self._cause(error))
            cure = "pass --base-url, or --compare"
            raise StartupError(f"no server answers at {self.url} ({cause}); {cure}") from None
        if not models and not self.model:
            cure = "check --base-url, or pass --model"
            raise StartupError(f"{self.url}{path} lists no model (HTTP {response.status}); {cure}")
        matching = [each for each in models if self.model in (None, each.id)]
        model = matching[0] if matching else _Model(self.model or "")
        return replace(self, model=model.id, context=self.context or model.max_model_len)

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"timed out; --request-timeout is {self.timeout:g} s"
        if isinstance(error, aiohttp.InvalidURL):
            return "its host or port is not valid"
        if isinstance(error, aiohttp.ClientPayloadError):
            return "the stream broke off"
        if isinstance(error, aiohttp.ClientConnectorError) and isinstance(
            error.os_error, ConnectionError
        ):
            return os.strerror(error.errno or 0)
        if isinstance(error, msgspec.DecodeError):
            return f"a chunk is not in the API's format: {error}"
        return str(error) or type(error).__name__

    def _safe(self, said: str) -> str:
        """Make a server's words fit to print. Some servers quote the key in their errors."""
        said = said.replace(self.api_key, "[key]") if self.api_key else said
        return printable(" ".join(said.split())[:300])


def _count_tokens(reply: Reply, usage: _Usage, finish_reason: str | None) -> None:
    """Finish a reply with the server's token counts, or with estimates where it gave none."""
    reply.prompt_tokens = usage.prompt_tokens or reply.prompt_tokens
    estimate = reply.asked_tokens if finish_reason == "length" else len(reply.arrivals)
    reply.output_tokens = usage.completion_tokens or estimate
    if usage.prompt_tokens_details:
        reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
    reply.outcome = "complete" if reply.output_tokens >= reply.asked_tokens else "shortened"


def _message(body: bytes) -> str:
    try:
        error = msgspec.json.decode(body)
        return str(error.get("error", error)["message"])
    except (ValueError, AttributeError, TypeError, KeyError):
        return body.decode(errors="replace")
