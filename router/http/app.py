"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from baton.protocol.errors import Failure, invalid, unavailable
from baton.router.catalog import Catalog, Chosen
from baton.router.dialects import Dialect
from baton.router.dialects.anthropic.body import CountTokensBody, MessagesBody
from baton.router.dialects.anthropic.count_tokens import count_tokens
from baton.router.dialects.anthropic.messages import Messages
from baton.router.dialects.chat import Chat, ChatBody
from baton.router.dialects.completions import CompletionBody, Completions
from baton.router.dialects.fields import Body
from baton.router.dialects.responses import STATELESS, Responses, ResponsesBody
from baton.router.dialects.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize
from baton.router.errors import CLIENT_LEFT, INTERNAL_ERROR, ApiError
from baton.router.fleet.discovery import Discovery
from baton.router.fleet.dispatch import Dispatcher
from baton.router.fleet.generation import Submission
from baton.router.fleet.holders import prefix_hints
from baton.router.fleet.models import NO_DECODE_WORKER
from baton.router.grammar.constraint import Json
from baton.router.grammar.door import GrammarDoor
from baton.router.http import reply_shapes as shapes
from baton.router.http.error_response import error_response
from baton.router.http.gate import Gate
from baton.router.http.intake import Intake
from baton.router.http.openapi import Route, describe
from baton.router.http.page import page_response
from baton.router.http.response import ReplyResponse
from baton.router.http.rollout import AcrossVersions
from baton.router.http.root_path import RootPath
from baton.router.metrics import Metrics
from baton.router.record import Trace
from baton.router.reply import Reply
from baton.router.settings import RouterSettings
from baton.router.tenants.threads import Threads
from baton.telemetry.metrics import CONTENT_TYPE

_INLINE_HASHED_TOKENS = 4096
_FLUSH_POLL_SECONDS = 0.005
_OWN_HEADERS = [
    "x-request-id",
    "request-id",
    "x-baton-decode",
    "x-baton-prefill",
    "retry-after",
    "server-timing",
]

Asked = TypeVar("Asked", bound=Body)


class Api:
    """Owns the route handlers and what they share: the models, grammar door and metrics."""

    def __init__(
        self,
        settings: RouterSettings,
        dispatcher: Dispatcher,
        discovery: Discovery,
        trace: Trace | None = None,
    ) -> None:
        self._trace = trace
        self.draining = False
        self.catalog = Catalog(dispatcher.fleet, settings)
        self._settings = settings
        self._dispatcher = dispatcher
        self._discovery = discovery
        self._grammar_door = GrammarDoor()
        self._threads = Threads()
        self._metrics = Metrics(dispatcher)
        self._started = int(time.time())

    def app(self) -> ASGIApp:
        routes = self._documented_routes()
        app = FastAPI(
            title="Baton",
            redoc_url=None,
            swagger_ui_oauth2_redirect_url=None,
            redirect_slashes=False,
        )
        openapi = cache(partial(describe, routes, self._settings.needs_key))
        app.openapi = openapi  # type: ignore[method-assign]
        for route in routes:
            # A handler that reads its own body has no use for FastAPI's search for its arguments.
            add = app.add_route if route.body else app.add_api_route
            add(route.path, route.handler, methods=[route.method.upper()])
        app.add_api_route(
            "/v1/responses/{rest:path}", self.stored_response, methods=["GET", "POST", "DELETE"]
        )
        app.add_api_route("/metrics", self.metrics)
        app.add_api_route("/", self.page)
        for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _on_error)
        served: ASGIApp = Gate(
            app, self._settings, self._metrics, lambda: self.draining, self._trace
        )
        if self._settings.root_path not in (None, "/"):
            paths = ["/metrics", "/docs", "/openapi.json", *(route.path for route in routes)]
            served = RootPath(served, str(self._settings.root_path), paths)
        if origins := self._settings.allowed_origins:
            # CORS goes outside the gate, since a browser's preflight request carries no API key.
            return CORSMiddleware(
                served, origins, ["GET", "POST"], ["*"], expose_headers=_OWN_HEADERS
            )
        return served

    def _documented_routes(self) -> list[Route]:
        return [
            Route(
                "/v1/chat/completions",
                "A reply to a conversation",
                self.chat,
                shapes.ChatCompletion,
                ChatBody,
            ),
            Route(
                "/v1/completions",
                "A continuation of a text",
                self.completions,
                shapes.Completion,
                CompletionBody,
            ),
            Route(
                "/v1/responses",
                "A response, which is not stored",
                self.responses,
                shapes.Response,
                ResponsesBody,
            ),
            Route(
                "/v1/messages",
                "A reply to a conversation, in Anthropic's API",
                self.messages,
                shapes.AnthropicMessage,
                MessagesBody,
                error=shapes.AnthropicError,
            ),
            Route(
                "/v1/messages/count_tokens",
                "The length of a conversation's prompt",
                self.count_tokens,
                shapes.TokenCount,
                CountTokensBody,
                error=shapes.AnthropicError,
            ),
            Route(
                "/tokenize",
                "The token ids of a text or a chat",
                self.tokenize,
                shapes.Tokenized,
                TokenizeBody,
            ),
            Route(
                "/detokenize",
                "The text of token ids",
                self.detokenize,
                shapes.Detokenized,
                DetokenizeBody,
            ),
            Route("/v1/models", "The models' names", self.models, shapes.Models),
            Route("/v1/models/{name:path}", "One model", self.model_named, shapes.Model),
            Route("/health", "Whether a request would be served", self.health, shapes.Probe),
            Route("/live", "Whether the router runs", self.live, shapes.Probe),
            Route("/cluster", "Every worker's state", self.cluster, shapes.Cluster),
            Route(
                "/flush_cache",
                "Empty every worker's prefix cache",
                self.flush_cache,
                shapes.Flushed,
                acts=True,
            ),
        ]

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, Chat)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, Completions)

    async def responses(self, request: Request) -> Response:
        return await self._generate(request, Responses)

    async def messages(self, request: Request) -> Response:
        return await self._generate(request, Messages)

    async def count_tokens(self, request: Request) -> Response:
        def answer(body: CountTokensBody, chosen: Chosen) -> Json:
            return count_tokens(body, chosen.model, chosen.limits.max_model_len)

        return await self._answer(request, CountTokensBody, answer)

    async def stored_response(self) -> Response:
        raise ApiError(invalid(STATELESS, code="unsupported_parameter"))

    async def tokenize(self, request: Request) -> Response:
        def answer(body: TokenizeBody, chosen: Chosen) -> Json:
            return tokenize(body, chosen.model, chosen.limits.max_model_len)

        return await self._answer(request, TokenizeBody, answer)

    async def detokenize(self, request: Request) -> Response:
        def answer(body: DetokenizeBody, chosen: Chosen) -> Json:
            return detokenize(body, chosen.model, chosen.limits.vocab_size)

        return await self._answer(request, DetokenizeBody, answer)

    async def models(self) -> Response:
        lengths = self.catalog.context_lengths()
        if not lengths:
            raise ApiError(NO_DECODE_WORKER)
        entries = [self._entry(name, context) for name, context in lengths.items()]
        page = {"has_more": False, "first_id": entries[0]["id"], "last_id": entries[-1]["id"]}
        return JSONResponse({"object": "list", "data": entries, **page})

    async def model_named(self, name: str) -> Response:
        name, _ = self.catalog.find(name)
        return JSONResponse(self._entry(name, self.catalog.context_lengths()[name]))

    async def health(self) -> Response:
        if self.draining:
            raise ApiError(unavailable("This router is shutting down."))
        if not self._dispatcher.ready:
            raise ApiError(NO_DECODE_WORKER)
        if not self.catalog.is_loaded:
            raise ApiError(unavailable("The model's tokenizer is being loaded."))
        return JSONResponse({"status": "ready"})

    async def live(self) -> Response:
        return JSONResponse({"status": "live"})

    async def cluster(self) -> Response:
        view = self._dispatcher.view()
        for name, error in self._discovery.errors.items():
            view["unreachable"].append(
                {"address": name, "error": error, "id": None, "state": "unknown"}
            )
        return JSONResponse(view)

    async def flush_cache(self) -> Response:
        asked = [(member, member.flush_cache()) for member in self._dispatcher.fleet.members]
        # This wait needs no deadline, since a silent worker's link times out.
        while not all(done() or member.link.lost for member, done in asked):  # noqa: ASYNC110
            await asyncio.sleep(_FLUSH_POLL_SECONDS)
        if lost := [member.status.id for member, done in asked if not done()]:
            message = f"Contact with {', '.join(lost)} was lost. The other workers are flushed."
            raise ApiError(unavailable(message))
        for member, _ in asked:
            if member.flush_error:
                message = (
                    f"{member.status.id} could not empty its disk cache: {member.flush_error}."
                )
                raise ApiError(unavailable(message))
        return JSONResponse({"flushed": [member.status.id for member, _ in asked]})

    async def metrics(self) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE)

    async def page(self) -> Response:
        return page_response()

    async def _answer(
        self, request: Request, schema: type[Asked], answer: Callable[[Asked, Chosen], Json]
    ) -> Response:
        """Serve a request that needs a model's tokenizer, and no worker."""
        intake = Intake(request, self._threads)
        body = await intake.body(schema)
        chosen = await self.catalog.choose(body.model)
        return await intake.run(lambda: JSONResponse(answer(body, chosen)))

    async def _generate(self, request: Request, kind: type[Dialect[Any]]) -> Response:
        intake = Intake(request, self._threads)
        body = await intake.body(kind.schema)

        async def attempt() -> Response:
            chosen = await self.catalog.choose(body.model)
            body.model = chosen.name
            dialect = await intake.run(
                lambda: kind(body, chosen.model, chosen.limits.max_model_len)
            )
            return await self._reply(request, chosen, dialect)

        return AcrossVersions(await attempt(), attempt)

    async def _reply(self, request: Request, chosen: Chosen, dialect: Dialect[Any]) -> Response:
        job = dialect.job
        version = chosen.version
        tenant = request.scope["tenant"]
        record = request.scope["record"]
        grammar = None
        if job.grammar:
            grammar = await job.grammar.choose(self._grammar_door, tenant)
        requests = job.requests(tenant, record.id, grammar, version.room_after)
        hints = None
        if len(requests[0].prompt.tokens) > _INLINE_HASHED_TOKENS:
            # Placement would hash the prompt on the event loop, and so pause every stream.
            page_size = version.fingerprint.page_size
            hints = await self._threads.run(tenant, lambda: prefix_hints(requests[0], page_size))

        def start() -> Reply:
            record.model = chosen.name
            submission = Submission(chosen.name, version, job.body.stream)
            door = self._grammar_door
            return Reply(self._dispatcher, door, submission, job, requests, record, hints)

        tells_moves = "x-baton-moves" in request.headers
        return ReplyResponse(dialect, start, self._settings.sse_keep_alive_interval, tells_moves)

    def _entry(self, name: str, context: int) -> dict[str, Any]:
        """Describe the model in OpenAI's fields, then vLLM's, then Anthropic's."""
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "baton",
            "max_model_len": context,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._started, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
            "max_tokens": context,
        }


async def _on_error(request: Request, error: Exception) -> Response:
    failure = INTERNAL_ERROR
    headers = {}
    if isinstance(error, ApiError):
        failure = error.failure
    elif isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path[:200]}"
        failure = Failure(error.status_code, message)
        headers = dict(error.headers or {})
    elif isinstance(error, ClientDisconnect):
        failure = CLIENT_LEFT
    return error_response(request.scope, failure, headers)
