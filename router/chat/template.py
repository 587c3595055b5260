"""A model's chat template, run in Jinja's sandbox with what transformers gives templates."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.protocol.errors import invalid
from baton.router.errors import ApiError


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(source)


class ChatTemplate:
    """A compiled template. A missing or broken one fails only chats, so completions still work."""

    def __init__(self, source: str | None, special_tokens: dict[str, str]) -> None:
        self._special_tokens = special_tokens
        self._template: Template | None = None
        self._problem = "This model has no chat template"
        try:
            self._template = compile_template(source) if source else None
        except TemplateError as error:
            self._problem = f"This model's chat template is not valid ({error})"

    def render(self, variables: dict[str, Any], param: str = "messages") -> str:
        if self._template is None:
            cure = "use /v1/completions, or start the router with --chat-template"
            raise ApiError(invalid(f"{self._problem}; {cure}.", param, "no_chat_template"))
        try:
            return self._template.render(self._special_tokens | variables)
        except Exception as error:  # Odd messages can make a template raise anything.
            message = f"The model's chat template refused the messages: {error!s:.500}"
            raise ApiError(invalid(message, param)) from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Write JSON as `tojson`. Jinja's own filter escapes HTML, which would change the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
