"""POST /v1/messages. A whole reply is what its stream of events adds up to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from baton.protocol.errors import Failure, invalid, too_long
from baton.router.chat.model import ServedModel
from baton.router.dialects import Dialect
from baton.router.dialects.anthropic.blocks import Block, Text, Thought, ToolUse
from baton.router.dialects.anthropic.body import MessagesBody
from baton.router.dialects.anthropic.errors import PROMPT_TOO_LONG, anthropic_error
from baton.router.dialects.conversation_job import conversation_job
from baton.router.errors import ApiError
from baton.router.grammar.constraint import Json
from baton.router.job import Job
from baton.router.reply import Delta

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Messages(Dialect[MessagesBody]):
    """A message, which is a list of blocks. Only the last is open, and the next one closes it."""

    schema = MessagesBody
    id_prefix = "msg_"
    end_of_stream = b""

    def __init__(self, body: MessagesBody, model: ServedModel, context: int) -> None:
        super().__init__(body, model, context)
        self._started = False
        self._blocks: list[Block] = []
        self._shows_thinking = body.thinking is None or body.thinking.type != "disabled"
        self._eager_tools = {tool.name for tool in body.own_tools if tool.eager_input_streaming}

    def whole(self, choices: Sequence[Sequence[Delta]]) -> Json:
        (deltas,) = choices
        for delta in deltas:
            list(self.events(delta))  # Making the events fills the blocks.
        content = [block.content for block in self._blocks]
        return self._message() | {"content": content} | _why_it_ended(deltas[-1])

    def events(self, delta: Delta) -> Iterator[Json]:
        self._count([delta])
        if delta.first:
            yield from self._start()
        parsed = delta.parsed
        if parsed.reasoning and self._shows_thinking:
            yield from self._write(Thought, parsed.reasoning)
        # Text may be reported with the end of a call, and must not split that call's block.
        calls = parsed.calls
        while calls and calls[0].name is None:
            yield from self._send(self._blocks[-1].add(calls[0].arguments))
            calls = calls[1:]
        if parsed.text:
            yield from self._write(Text, parsed.text)
        for piece in calls:
            if piece.name is not None:
                eager = self.body.stream and piece.name in self._eager_tools
                yield from self._open(ToolUse(piece.id, piece.name, eager))
            yield from self._send(self._blocks[-1].add(piece.arguments))
        if delta.finish_reason:
            yield from self._close()
            yield {"type": "message_delta", "delta": _why_it_ended(delta), "usage": self._usage()}
            yield {"type": "message_stop"}

    def failure_events(self, failure: Failure) -> Iterable[Json]:
        return [anthropic_error(failure)]

    def keep_alive(self) -> bytes:
        return b"".join(map(self.frame, [*self._start(), {"type": "ping"}]))

    def frame(self, event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().frame(event))

    def _job(self, context: int) -> Job:
        body = self.body
        conversation = body.conversation()
        constraint = body.format_constraint()
        if constraint and conversation.continue_final_message:
            message = f"{constraint.param} cannot be enforced after a final assistant message."
            raise ApiError(invalid(message, constraint.param))
        job = conversation_job(
            self.model, body, conversation, context, body.choice(), constraint, 0, logprobs=None
        )
        if job.prompt_tokens >= context:
            # The door would refuse it too, but Claude Code reads the numbers from this wording.
            sizes = f"{job.prompt_tokens} tokens > {context - 1} maximum"
            raise ApiError(too_long(f"{PROMPT_TOO_LONG}: {sizes}", "messages"))
        if body.max_tokens == 0:
            return job  # It only warms the cache.
        # Clients must give a max_tokens, and it is large. As a default, it is cut to what fits.
        return replace(job, max_tokens=None, default_max_tokens=body.max_tokens)

    def _start(self) -> Iterator[Json]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message()}

    def _write(self, kind: type[Text | Thought], text: str) -> Iterator[Json]:
        if not self._blocks or not isinstance(self._blocks[-1], kind):
            yield from self._open(kind())
        yield from self._send(self._blocks[-1].add(text))

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(block)
        yield self._block_event("start", content_block=block.content)

    def _send(self, deltas: list[Json]) -> list[Json]:
        return [self._block_event("delta", delta=delta) for delta in deltas]

    def _close(self) -> Iterator[Json]:
        if self._blocks:
            yield from self._send(self._blocks[-1].finish())
            yield self._block_event("stop")

    def _block_event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        """Count as Anthropic does, where the three kinds of input add up to the prompt."""
        return {
            "input_tokens": self.job.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens},
        }


def _why_it_ended(last: Delta) -> Json:
    reason = "stop_sequence" if last.stop_string else _STOP_REASONS[last.finish_reason or "stop"]
    return {"stop_reason": reason, "stop_sequence": last.stop_string}
