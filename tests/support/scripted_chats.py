"""Chats with a scripted model through the official client, each made both whole and as a stream."""

import openai

from tests.support.chat_models import HELLO
from tests.support.scripted import Scripted


class Chats(Scripted):
    def client(self, template="qwen3"):
        return openai.OpenAI(base_url=f"{self.router(template).api.url}/v1", api_key="none", max_retries=0)

    def chat(self, script=None, template="qwen3", **request):
        """The one choice of a reply, once it has been shown that its stream adds up to the same."""
        if script is not None:
            self.say(script)
        request = {"model": "tiny", "messages": HELLO, "seed": 1, "max_tokens": 200} | request
        create = self.client(template).chat.completions.create
        (whole,) = create(**request).choices
        chunks = [chunk.choices[0] for chunk in create(**request, stream=True)]
        pieces = [piece for chunk in chunks for piece in chunk.delta.tool_calls or ()]
        heads = [piece for piece in pieces if piece.function.name]
        assert [piece for piece in pieces if piece.id or piece.type] == heads
        arguments = [
            "".join(piece.function.arguments for piece in pieces if piece.index == i) for i in range(len(heads))
        ]
        assert [(head.function.name, text) for head, text in zip(heads, arguments, strict=True)] == calls_of(whole)
        for field in ("content", "reasoning_content"):
            assert "".join(getattr(c.delta, field, "") or "" for c in chunks) == (
                getattr(whole.message, field, "") or ""
            )
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]
        return whole


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
