"""POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from protocol.door import MAX_LOGPROBS
from protocol.errors import invalid
from router.dialects.common import Dialect, Fields, GenerationBody, Json
from router.errors import ApiError
from router.limits import MAX_MESSAGES
from router.reply import Delta


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


class Message(Fields):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_as_text)] = None


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})


class Chat(Dialect[ChatBody]):
    schema = ChatBody
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    continues_prompt = False

    def _read_prompts(self, context: int) -> list[list[int]]:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise ApiError(invalid("top_logprobs needs logprobs to be true.", "top_logprobs"))
        messages = []
        for index, message in enumerate(body.messages):
            if message.content is None and message.role != "assistant":
                param = f"messages[{index}].content"
                raise ApiError(invalid(f"{param} is required.", param, "missing_required_parameter"))
            role = "system" if message.role == "developer" else message.role
            messages.append({"role": role, "content": message.content or "", **(message.model_extra or {})})

        def render(variables: Json) -> str:
            return self.model.check_could_fit(self.model.template.render(variables), context, "messages")

        variables = body.chat_template_kwargs | {
            "messages": messages,
            "add_generation_prompt": body.add_generation_prompt,
        }
        return [self.model.vocabulary.encode_rendered(render, variables)]

    def _max_tokens(self) -> int | None:
        return self.body.max_completion_tokens or self.body.max_tokens

    def _logprobs(self) -> int | None:
        return self.body.top_logprobs if self.body.logprobs else None

    def _content(self, deltas: Sequence[Delta], streamed: bool) -> Json:
        role = {"role": "assistant"} if deltas[0].first else {}
        return {"delta" if streamed else "message": role | {"content": "".join(delta.text for delta in deltas)}}

    def _format_logprobs(self, deltas: Sequence[Delta]) -> Json:
        def entry(token_id: int, logprob: float | None) -> Json:
            raw = self.model.vocabulary.token_bytes(token_id)
            return {"token": self._token_name(token_id), "logprob": logprob, "bytes": list(raw)}

        return {
            "content": [
                entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
                for token in (delta.token for delta in deltas)
            ]
        }
