"""docs/api.md says of every parameter whether it is supported, ignored or refused. This holds it to that."""

import re
from pathlib import Path

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParameters
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParameters
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as ResponseParameters

from baton.router.dialects.chat import ChatBody
from baton.router.dialects.completions import CompletionBody
from baton.router.dialects.responses import ResponsesBody

ROUTES = [(ChatBody, ChatParameters), (CompletionBody, CompletionParameters), (ResponsesBody, ResponseParameters)]


@pytest.mark.parametrize("column", range(3), ids=["chat", "completions", "responses"])
def test_the_table_of_parameters_is_true_and_has_all_that_the_official_client_can_send(column):
    body, official = ROUTES[column]
    section = (Path(__file__).parents[3] / "docs/api.md").read_text().split("\n## Parameters")[1].split("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in section.splitlines() if line.startswith("| `")]
    documented = {name: row[1 + column] for row in rows for name in re.findall(r"`(\w+)`", row[0])}
    names = {*documented, *official.__annotations__, *body.model_fields, *body.refused}
    actual = {n: "yes" if n in body.model_fields else "refused" if n in body.refused else "ignored" for n in names}
    assert documented == actual
