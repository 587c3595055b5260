"""One job's generations, as the stream of deltas that every dialect translates."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from baton.protocol.errors import Failure
from baton.protocol.messages import Output
from baton.protocol.requests import Request, Token
from baton.router.chat.parsed import ParsedText
from baton.router.chat.text import Detokenizer, StopStrings
from baton.router.errors import ApiError
from baton.router.fleet.dispatch import Dispatcher, OnOutput
from baton.router.job import Job
from baton.router.limits import UNREAD_TOKENS
from baton.router.record import Record

_UNREAD = Failure(
    408, "The stream was ended because its client stopped reading it.", "client_too_slow"
)


class Delta(Struct, frozen=True, gc=False):
    """One token of one choice, with the text that it made safe to send."""

    index: int
    first: bool
    token: Token | None
    """This is None only if the request's max_tokens is 0."""
    offset: int
    """The token starts at this character of the choice's text."""
    parsed: ParsedText
    finish_reason: str | None
    stop_string: str | None
    """This is set if one of the request's stop strings ended the choice."""
    in_text: bool
    """This is false for the token that ended the text, and for a special one that is skipped."""
    is_reasoning: bool
    prompt_logprobs: Sequence[Token]
    """Only a choice's first delta has these, and only if the job asked for them."""
    cached_tokens: int
    """Only the first delta of a prompt's first choice has a count, so that usage adds it once."""


def join_parsed(deltas: Sequence[Delta]) -> ParsedText:
    if len(deltas) == 1:
        return deltas[0].parsed
    return ParsedText(
        "".join(delta.parsed.reasoning for delta in deltas),
        "".join(delta.parsed.text for delta in deltas),
        [piece for delta in deltas for piece in delta.parsed.calls],
    )


class _Choice:
    """Turns one choice's tokens into deltas: it detokenizes, finds stop strings, and parses."""

    def __init__(self, index: int, request: Request, job: Job) -> None:
        body = job.body
        vocabulary = job.model.vocabulary
        markers = {}
        for text in job.markers:
            token_id = vocabulary.added_token(text)
            if token_id is not None:
                markers[token_id] = text
        context = request.prompt.tokens if job.continues_prompt else ()
        self._index = index
        self._keeps_stop = body.include_stop_str_in_output
        self._min_tokens = body.min_tokens
        self._reader = job.new_reader() if job.new_reader else None
        self._detokenizer = Detokenizer(vocabulary, context, body.skip_special_tokens, markers)
        self._stops = StopStrings([stop for stop in body.stop if stop], self._keeps_stop)
        self._tokens = self._characters = 0
        self.is_first_of_prompt = index % body.n == 0

    def add(self, output: Output) -> Delta:
        self._tokens += 1
        token = output.token
        finish_reason = output.finish_reason
        offset = self._characters
        # A worker's "stop" means that this token is a stop token, which is normally not shown.
        shown = None if finish_reason == "stop" and not self._keeps_stop else token
        fresh = self._detokenizer.add(shown.id) if shown else ""
        if finish_reason:
            fresh += self._detokenizer.finish()
        self._characters += len(fresh)
        text = self._stops.add(fresh, may_stop=self._tokens > self._min_tokens)
        if self._stops.stopped_at:
            finish_reason = "stop"
        elif finish_reason:
            text += self._stops.finish()
        if reader := self._reader:
            was_thinking = reader.thinking
            parsed = reader.add(text, last=finish_reason is not None)
            thinking = bool(was_thinking or reader.thinking)
            calls = reader.calls
            if calls and (calls.done or (calls.count and finish_reason == "stop")):
                finish_reason = "tool_calls"
        else:
            parsed = ParsedText(text=text)
            thinking = False
        in_text = shown is not None and not self._detokenizer.skips(shown.id)
        first = self._tokens == 1
        cached = output.cached_tokens if first and self.is_first_of_prompt else 0
        return Delta(
            self._index,
            first,
            token,
            offset,
            parsed,
            finish_reason,
            self._stops.stopped_at,
            in_text,
            thinking,
            output.prompt_logprobs,
            cached,
        )


class Reply:
    """Owns one job's generations, and buffers their deltas until the HTTP response takes them.

    The dispatcher calls `_on_output` for every token, so that path must stay cheap.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        job: Job,
        requests: list[Request],
        record: Record,
        hints: list[int] | None,
    ) -> None:
        """Start the generations, or raise `ApiError`. Whoever makes a reply must `close` it."""
        self.choices = len(requests)
        self.record = record
        self._unfinished = len(requests)
        self._unread: list[Delta] = []
        self._failure: Failure | None = None
        self._loop = asyncio.get_running_loop()
        self._wakeup: asyncio.Future[None] | None = None
        on_outputs: list[OnOutput] = [partial(self._on_output, i) for i in range(len(requests))]
        started = dispatcher.submit(requests, on_outputs, hints, job.body.stream)
        if isinstance(started, Failure):
            raise ApiError(started)
        self._generations = started
        self._choices = [_Choice(index, request, job) for index, request in enumerate(requests)]

    @property
    def over(self) -> bool:
        return not self._unfinished and not self._unread

    @property
    def accepted(self) -> bool:
        """Whether workers have said of every choice that they will not refuse it."""
        return all(generation.accepted for generation in self._generations)

    async def next_batch(self) -> list[Delta]:
        """Wait for new deltas, or for `wake`, after which there may be none.

        A failure is raised only after every delta that came before it.
        """
        if not self._unread and not self._failure:
            self._wakeup = self._loop.create_future()
            await self._wakeup
        if self._failure and not self._unread:
            raise ApiError(self._failure)
        batch, self._unread = self._unread, []
        return batch

    def close(self, failure: Failure | None = None) -> None:
        self._failure = self._failure or failure
        self.wake()
        for generation in self._generations:
            generation.cancel()

    def wake(self) -> None:
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    def _on_output(self, index: int, output: Output, decode_id: str) -> None:
        if output.failure is not None:
            self.close(output.failure)
            return
        self.record.on_output(index, output, decode_id)
        delta = self._choices[index].add(output)
        if delta.first and self._choices[index].is_first_of_prompt:
            self.record.on_prompt(
                len(self._generations[index].request.prompt.tokens), delta.cached_tokens
            )
        self._unread.append(delta)
        self.wake()
        if delta.finish_reason:
            self._unfinished -= 1
            self._generations[index].complete()
        if len(self._unread) > UNREAD_TOKENS + 64 * self.choices:
            self.close(_UNREAD)
