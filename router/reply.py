"""One API request's generations, as a stream of text deltas."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial

from protocol.errors import Failure
from protocol.messages import LOCAL, Output
from protocol.requests import Request, Token
from router.dispatch import Dispatcher
from router.errors import ApiError
from router.limits import UNREAD_TOKENS
from router.text import Detokenizer, StopStrings
from router.vocabulary import Vocabulary

_UNREAD = Failure(408, "The stream was ended because its client stopped reading it.", "client_too_slow")


@dataclass(frozen=True)
class TextOptions:
    stops: Sequence[str]
    keep_stop: bool
    skip_special_tokens: bool
    continues_prompt: bool


@dataclass(frozen=True, slots=True)
class Delta:
    """One token of one choice, with the text that it made safe to send."""

    index: int
    first: bool
    token: Token
    offset: int
    """Where the token starts in the choice's text."""
    text: str
    finish_reason: str | None


class _Choice:
    def __init__(self, index: int, request: Request, vocabulary: Vocabulary, options: TextOptions) -> None:
        context = request.prompt if options.continues_prompt else ()
        self._index = index
        self._min_tokens = request.sampling.min_tokens if request.sampling else 0
        self._detokenizer = Detokenizer(vocabulary, context, options.skip_special_tokens)
        self._stops = StopStrings(options.stops, options.keep_stop)
        self._keep_stop = options.keep_stop
        self._tokens = self._characters = 0

    def add(self, token: Token, finish_reason: str | None) -> Delta:
        self._tokens += 1
        fresh = "" if finish_reason == "stop" and not self._keep_stop else self._detokenizer.add(token.id)
        if finish_reason:
            fresh += self._detokenizer.finish()
        offset, self._characters = self._characters, self._characters + len(fresh)
        text = self._stops.add(fresh, may_stop=self._tokens > self._min_tokens)
        if self._stops.stopped:
            finish_reason = "stop"
        elif finish_reason:
            text += self._stops.finish()
        return Delta(self._index, self._tokens == 1, token, offset, text, finish_reason)


class Reply:
    def __init__(
        self, dispatcher: Dispatcher, requests: list[Request], vocabulary: Vocabulary, options: TextOptions
    ) -> None:
        """Start the generations, or raise `ApiError`. Whoever makes a reply must `close` it."""
        self.choices = len(requests)
        self.workers: dict[str, str] = {}
        """The headers that say who made the first token."""
        self._unfinished = len(requests)
        self._unread: list[Delta] = []
        self._failure: Failure | None = None
        self._news = asyncio.Event()
        started = dispatcher.submit(requests, [partial(self._on_output, index) for index in range(len(requests))])
        if isinstance(started, Failure):
            raise ApiError(started)
        self._generations = started
        self._choices = [_Choice(index, request, vocabulary, options) for index, request in enumerate(requests)]

    async def batches(self) -> AsyncIterator[list[Delta]]:
        """Whatever has arrived since the last batch. A failure is raised after all that came before it."""
        while self._unfinished or self._unread:
            if self._unread:
                batch, self._unread = self._unread, []
                yield batch
            elif self._failure:
                raise ApiError(self._failure)
            else:
                self._news.clear()
                await self._news.wait()

    def close(self, failure: Failure | None = None) -> None:
        self._failure = self._failure or failure
        self._news.set()
        for generation in self._generations:
            generation.cancel()

    def _on_output(self, index: int, output: Output, decode_id: str) -> None:
        if output.token is None:
            self.close(output.failure)
            return
        self.workers = self.workers or {"x-baton-decode": decode_id, "x-baton-prefill": output.prefill or LOCAL}
        delta = self._choices[index].add(output.token, output.finish_reason)
        self._unread.append(delta)
        self._news.set()
        if delta.finish_reason:
            self._unfinished -= 1
            self._generations[index].cancel()
        if len(self._unread) > UNREAD_TOKENS + 64 * self.choices:
            self.close(_UNREAD)
