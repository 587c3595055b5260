"""The HTTP routes."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from protocol.errors import Failure, unavailable
from router.body import parse_body, read_body
from router.dialects.chat import Chat
from router.dialects.common import Dialect
from router.dialects.completions import Completions
from router.discovery import Discovery
from router.dispatch import NO_DECODE_WORKER, Dispatcher
from router.errors import ApiError, error_response
from router.gate import Gate
from router.model import ServedModel
from router.reply import Reply
from router.response import ReplyResponse
from router.settings import RouterSettings

_INLINE_BODY_BYTES = 8 << 10
"""A larger body is parsed and tokenized on a thread, so that it pauses no stream."""


class Api:
    def __init__(self, settings: RouterSettings, dispatcher: Dispatcher, discovery: Discovery) -> None:
        self.draining = False
        self._settings = settings
        self._dispatcher = dispatcher
        self._discovery = discovery
        self._model: ServedModel | None = None
        self._started = int(time.time())

    def app(self) -> ASGIApp:
        app = FastAPI(title="Baton", openapi_url=None)
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.completions)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model_named)
        app.get("/health")(self.health)
        app.get("/live")(self.live)
        app.get("/cluster")(self.cluster)
        for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _on_error)
        return Gate(app, self._settings.api_key, lambda: self.draining)

    def current_model(self) -> ServedModel | None:
        card = self._dispatcher.fleet.card
        if card is not None and (self._model is None or self._model.card is not card):
            self._model = ServedModel(card, self._settings.served_model_name)
        return self._model

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, Chat)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, Completions)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._entry(name) for name in self._served().names]})

    async def model_named(self, name: str) -> Response:
        return JSONResponse(self._entry(self._served().check_name(name)))

    async def health(self) -> Response:
        if self.draining:
            raise ApiError(unavailable("This router is shutting down."))
        if not self._dispatcher.ready:
            raise ApiError(NO_DECODE_WORKER)
        return JSONResponse({"status": "ready"})

    async def live(self) -> Response:
        return JSONResponse({"status": "live"})

    async def cluster(self) -> Response:
        view = self._dispatcher.view()
        view["unreachable"] += [{"address": name, "error": error} for name, error in self._discovery.errors.items()]
        return JSONResponse(view)

    async def _generate(self, request: Request, kind: type[Dialect[Any]]) -> Response:
        body = await read_body(request)
        model, context = self._served(), self._context()

        def translate() -> Dialect[Any]:
            return kind(parse_body(body, kind.schema), model, context)

        dialect = translate() if len(body) <= _INLINE_BODY_BYTES else await asyncio.to_thread(translate)

        def start() -> Reply:
            if self._served().card.fingerprint != model.card.fingerprint:
                raise ApiError(unavailable("The workers' model changed while this request was being read."))
            requests = dialect.requests(request.scope["tenant"], self._dispatcher.room_after)
            return Reply(self._dispatcher, requests, model.vocabulary, dialect.text_options)

        return ReplyResponse(dialect, start)

    def _served(self) -> ServedModel:
        model = self.current_model()
        if model is None or not self._dispatcher.door_limits(0):
            raise ApiError(NO_DECODE_WORKER)
        return model

    def _context(self) -> int:
        return self._dispatcher.door_limits(0)[0].max_model_len

    def _entry(self, name: str) -> dict[str, Any]:
        described = {"id": name, "object": "model", "created": self._started, "owned_by": "baton"}
        return described | {"max_model_len": self._context()}


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error.failure)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path[:200]}"
        return error_response(Failure(error.status_code, message), dict(error.headers or {}))
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    return error_response(Failure(500, "An unexpected error; the router's log has the details.", "internal_error"))
