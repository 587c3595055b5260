"""A dialect is one route's JSON. It translates a body into a `Job`, and `Delta`s into replies."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Generic, TypeVar

from msgspec.json import encode

from baton.protocol.errors import Failure
from baton.protocol.requests import Token
from baton.router.chat.model import ServedModel
from baton.router.dialects.fields import GenerationBody
from baton.router.errors import error_body
from baton.router.grammar.constraint import Json
from baton.router.job import Job
from baton.router.reply import Delta

Body = TypeVar("Body", bound=GenerationBody)


class Dialect(ABC, Generic[Body]):
    """Owns one request's id, job and usage counts, and writes its reply whole or as events."""

    schema: type[Body]
    id_prefix: ClassVar[str]
    end_of_stream: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(self, body: Body, model: ServedModel, context: int) -> None:
        self.body = body
        self.model = model
        self.model_name = body.model or model.names[0]
        self.id = f"{self.id_prefix}{secrets.token_hex(12)}"
        self.created = int(time.time())
        self.completion_tokens = self.reasoning_tokens = self.cached_tokens = 0
        self.job = self._job(context)

    @abstractmethod
    def whole(self, choices: Sequence[Sequence[Delta]]) -> Json:
        """Return the reply to a request that is not streamed, from each choice's deltas."""

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[Json]:
        """Return the server-sent events for one token."""

    def last_events(self) -> Iterable[Json]:
        return ()

    def failure_events(self, failure: Failure) -> Iterable[Json]:
        """Report the failure, since a stream that only closes looks complete to openai's client."""
        return [error_body(failure)]

    def keep_alive(self) -> bytes:
        """Return bytes that add nothing to the reply, so that no proxy takes a stream for dead."""
        return b": keep-alive\n\n"

    def frame(self, event: Json) -> bytes:
        return b"data: %b\n\n" % encode(event)

    @abstractmethod
    def _job(self, context: int) -> Job: ...

    def _count(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self.completion_tokens += 0 if delta.token is None else delta.tokens
            self.cached_tokens += delta.cached_tokens
            self.reasoning_tokens += delta.tokens if delta.is_reasoning else 0

    def _token_name(self, token_id: int) -> str:
        raw = self.model.vocabulary.token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _logprob_entry(self, token: Token, in_text: bool) -> Json:
        def entry(token_id: int, logprob: float | None) -> Json:
            raw = self.model.vocabulary.token_bytes(token_id)
            return {"token": self._token_name(token_id), "logprob": logprob, "bytes": list(raw)}

        chosen = entry(token.id, token.logprob)
        if not in_text:
            chosen["bytes"] = []  # Clients rebuild the text by joining the tokens' bytes.
        chosen["top_logprobs"] = [entry(*other) for other in token.alternatives]
        return chosen
