"""The docs say of every parameter whether it is supported, ignored or refused. This holds them to that."""

import re
from pathlib import Path

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as MessageParameters
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParameters
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParameters
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as ResponseParameters

from baton.router.dialects.anthropic.body import MessagesBody
from baton.router.dialects.chat import ChatBody
from baton.router.dialects.completions import CompletionBody
from baton.router.dialects.fields import GenerationBody
from baton.router.dialects.responses import ResponsesBody

ROUTES = [(ChatBody, ChatParameters), (CompletionBody, CompletionParameters), (ResponsesBody, ResponseParameters)]


def table(page, column):
    section = (Path(__file__).parents[3] / "docs" / page).read_text().split("\n## Parameters")[1].split("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in section.splitlines() if line.startswith("| `")]
    return {name: row[1 + column] for row in rows for name in re.findall(r"`(\w+)`", row[0])}


def actual(body, names):
    return {n: "yes" if n in body.model_fields else "refused" if n in body.refused else "ignored" for n in names}


@pytest.mark.parametrize("column", range(3), ids=["chat", "completions", "responses"])
def test_the_table_of_parameters_is_true_and_has_all_that_the_official_client_can_send(column):
    body, official = ROUTES[column]
    documented = table("api.md", column)
    names = {*documented, *official.__annotations__, *body.model_fields, *body.refused}
    assert documented == actual(body, names)


def test_the_table_for_messages_is_true_and_has_all_that_anthropics_client_can_send():
    documented = table("messages.md", 0)
    own = {*MessagesBody.model_fields, *MessagesBody.refused} - {*GenerationBody.model_fields, *GenerationBody.refused}
    assert documented == actual(MessagesBody, {*documented, *MessageParameters.__annotations__, *own})
