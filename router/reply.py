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
from baton.router.errors import ApiError, unexpected
from baton.router.fleet.dispatch import Dispatcher
from baton.router.fleet.generation import OnOutput, Submission
from baton.router.formats.reader import MessageReader
from baton.router.grammar.checks import Check
from baton.router.grammar.door import GrammarDoor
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
    checks: Sequence[Check] = ()
    """This delta completes some output, and is sent only if that passes these."""
    tokens: int = 1
    """A reply that is not streamed joins runs of deltas. This one stands for so many."""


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
        self._expected = expected = job.expected
        markers = set(vocabulary.added_tokens_in(expected.phrases).values()) if expected else set()
        context = request.prompt.tokens if job.continues_prompt else ()
        self._index = index
        self._keeps_stop = body.include_stop_str_in_output
        self._min_tokens = body.min_tokens
        self._eos_token_ids = job.model.card.eos_token_ids
        self._reader = MessageReader(expected) if expected else None
        self._checks = job.checks.for_a_choice()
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
        fresh = self._text_of(shown.id) if shown else ""
        if finish_reason:
            fresh += self._detokenizer.finish()
        self._characters += len(fresh)
        text = self._stops.add(fresh, may_stop=self._tokens > self._min_tokens)
        if self._stops.stopped_at:
            finish_reason = "stop"
        elif finish_reason:
            text += self._stops.finish()
        reader = self._reader
        if reader:
            was_thinking = reader.thinking
            parsed = reader.add(text, self._ending(finish_reason))
            thinking = was_thinking or reader.thinking
            if reader.done or (reader.has_called and finish_reason == "stop"):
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
            self._due_checks(parsed, finish_reason, token),
        )

    def _ending(self, finish_reason: str | None) -> str | None:
        """A stop string cuts a reply as max_tokens does, unless it only marks the end of a call."""
        stop = self._stops.stopped_at
        is_cut = stop and self._expected and not self._expected.is_end_of_calls(stop)
        return "length" if is_cut else finish_reason

    def _text_of(self, token_id: int) -> str:
        # To leave a special token out of a call would silently change its arguments.
        if self._reader and self._reader.in_call and self._detokenizer.skips(token_id):
            return self._detokenizer.spell(token_id)
        return self._detokenizer.add(token_id)

    def _due_checks(
        self, parsed: ParsedText, finish_reason: str | None, token: Token | None
    ) -> Sequence[Check]:
        if self._checks is None:
            return ()
        # What the request's own stop string or stop token has cut is not expected to conform.
        ends_grammar = token is not None and token.id in self._eos_token_ids
        return self._checks.add(parsed, finish_reason == "stop" and ends_grammar)


class Reply:
    """Owns one job's generations, and buffers their deltas until the HTTP response takes them.

    The dispatcher calls `_on_output` for every token, so that path must stay cheap.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        door: GrammarDoor,
        submission: Submission,
        job: Job,
        requests: list[Request],
        record: Record,
        hints: list[int] | None,
    ) -> None:
        """Start the generations, or raise `ApiError`. Whoever makes a reply must `close` it."""
        self.choices = len(requests)
        self.record = record
        self._door = door
        self._has_checks = job.checks.for_a_choice() is not None
        self._choices = [_Choice(index, request, job) for index, request in enumerate(requests)]
        self._unfinished = len(requests)
        self._unread: list[Delta] = []
        self._failure: Failure | None = None
        self._is_invalid = False
        self._loop = asyncio.get_running_loop()
        self._wakeup: asyncio.Future[None] | None = None
        on_outputs: list[OnOutput] = [partial(self._on_output, i) for i in range(len(requests))]
        started = dispatcher.submit(submission, requests, on_outputs, hints)
        if isinstance(started, Failure):
            raise ApiError(started)
        self._generations = started
        record.on_submit(job.prompt_tokens)

    @property
    def over(self) -> bool:
        return not self._unfinished and not self._unread and not self._is_invalid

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
        return await self._validated(batch) if self._has_checks else batch

    def close(self, failure: Failure | None = None) -> None:
        self._failure = self._failure or failure
        self.wake()
        for generation in self._generations:
            generation.cancel()

    async def _validated(self, batch: list[Delta]) -> list[Delta]:
        """Return the deltas before the first that fails a check. That failure ends the reply."""
        for at, delta in enumerate(batch):
            try:
                for check in delta.checks:
                    await check.run(self._door, self.record.tenant)
            except ApiError as error:
                self._is_invalid = True
                self.close(error.failure)
                self._unread = []
                if not at:
                    raise
                return batch[:at]
        return batch

    def wake(self) -> None:
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    def _on_output(self, index: int, output: Output, decode_id: str) -> None:
        if output.failure is not None:
            self.close(output.failure)
            return
        try:
            self.record.on_output(index, output, decode_id, self._generations[index].move)
            delta = self._choices[index].add(output)
        except Exception as error:
            # The caller has other streams' tokens still to deliver.
            self.close(unexpected(error))
            return
        if delta.first and self._choices[index].is_first_of_prompt:
            self.record.on_prompt(
                len(self._generations[index].request.prompt.tokens), delta.cached_tokens
            )
        self._unread.append(delta)
        self.wake()
        if delta.finish_reason:
            self._unfinished -= 1
            self.record.journey.finish_reasons.append(delta.finish_reason)
            self._generations[index].complete()
        if len(self._unread) > UNREAD_TOKENS + 64 * self.choices:
            self.close(_UNREAD)
