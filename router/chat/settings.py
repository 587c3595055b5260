"""What the user may choose about how a model is named and how it chats.

A worker takes these for itself. Given to a router, they apply to all of its workers.
"""

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from baton.router.formats.families import REASONING_PARSERS, TOOL_CALL_PARSERS
from baton.settings import Group, commands, flag, repeated, values

MODEL_NAME = values.matching(r"[^,]+", "a name with no commas")


def _chat_template(given: str) -> str:
    """Return a template's source. `given` is either the source or a file that holds it."""
    # Every command imports this module, and few of them need Jinja.
    from jinja2 import TemplateSyntaxError

    from baton.router.chat.template import compile_template

    try:
        content = Path(given).read_bytes() if os.path.isfile(given) else given.encode()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        source = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        compile_template(source)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"must be a readable file in UTF-8 ({error})") from None
    except TemplateSyntaxError as error:
        raise ValueError(f"must be valid Jinja (line {error.lineno}: {error.message})") from None
    if "{{" not in source or "\0" in source or given.endswith(".json"):
        raise ValueError("must be a Jinja template, or a file that holds one")
    return source


def _parser_name(*names: str) -> Callable[[str], str]:
    """Take one of `names`. vLLM and SGLang differ in where they put hyphens and underscores."""
    by_letters = {re.sub("[-_]", "", name): name for name in names}
    one_of = values.one_of(*names)
    return lambda given: one_of(by_letters.get(re.sub("[-_]", "", given), given))


@dataclass(frozen=True)
class ChatSettings:
    """A model's names in the API, its chat template, and the formats of its calls and thoughts."""

    served_model_name: tuple[str, ...] = repeated(
        parse=MODEL_NAME,
        metavar="NAME",
        help="the model's name in the API, in place of MODEL",
        group=Group.API,
        commands=commands.WITH_ANY_ROLE,
        spaced=True,
    )
    chat_template: str | None = flag(
        default=None,
        parse=_chat_template,
        metavar="FILE",
        help="a Jinja template, or its file, in place of the model's",
        group=Group.API,
        commands=commands.WITH_ANY_ROLE,
    )
    tool_call_parser: str = flag(
        default="auto",
        parse=_parser_name("auto", *TOOL_CALL_PARSERS),
        metavar="NAME",
        help="how the model writes tool calls, by vLLM's or SGLang's name; auto tries its template",
        group=Group.API,
        commands=commands.WITH_ANY_ROLE,
    )
    reasoning_parser: str = flag(
        default="auto",
        parse=_parser_name("auto", "none", *REASONING_PARSERS),
        metavar="NAME",
        help=(
            "how the model marks reasoning, by vLLM's or SGLang's name; auto tries its template, "
            "and none leaves reasoning in the content"
        ),
        group=Group.API,
        commands=commands.WITH_ANY_ROLE,
    )
