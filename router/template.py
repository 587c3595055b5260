"""A model's chat template, run in Jinja's sandbox with what transformers gives templates."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from protocol.errors import invalid
from router.errors import ApiError


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
        self._special_tokens = special_tokens
        self._template: Template | None = None
        self._problem = "This model has no chat template; use /v1/completions."
        try:
            self._template = environment.from_string(source) if source else None
        except TemplateError as error:
            self._problem = f"This model's chat template is not valid ({error}); use /v1/completions."

    def render(self, variables: dict[str, Any]) -> str:
        if self._template is None:
            raise ApiError(invalid(self._problem, "messages", "no_chat_template"))
        try:
            return self._template.render(self._special_tokens | variables)
        except Exception as error:  # a template is a program, and odd messages can make it raise anything
            raise ApiError(invalid(f"The model's chat template refused the messages: {error}", "messages")) from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which would change the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
