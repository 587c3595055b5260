"""A custom tool takes one text. To the model it is a function with one string argument."""

import json

from pydantic_core import from_json

from baton.router.dialects.responses.tools import CustomTool, Grammar
from baton.router.grammar.constraint import Json

_ARGUMENT = "input"


def as_function(tool: CustomTool) -> Json:
    # A custom tool's own description often says to use no JSON, so this says where the text goes.
    paragraphs = [tool.description, f"Give the tool's raw text as the `{_ARGUMENT}` argument."]
    argument: Json = {"type": "string"}
    strictness: Json = {}
    form = tool.format
    if isinstance(form, Grammar) and form.syntax == "regex":
        argument["pattern"] = f"^(?:{form.definition})$"
        strictness["strict"] = True
    elif isinstance(form, Grammar):
        # A JSON schema cannot hold a Lark grammar, so the model is only shown it.
        paragraphs.append(f"That text must follow this Lark grammar:\n{form.definition}")
    return {
        "name": tool.name,
        "description": "\n\n".join(filter(None, paragraphs)),
        "parameters": {
            "type": "object",
            "properties": {_ARGUMENT: argument},
            "required": [_ARGUMENT],
        },
        **strictness,
    }


def as_arguments(text: str) -> str:
    return json.dumps({_ARGUMENT: text}, ensure_ascii=False)


def as_input(arguments: str, cut_short: bool) -> str:
    """Return the text in a call's arguments.

    Arguments that hold no one text are returned whole, so that the tool can tell the model what
    was wrong with them.
    """
    try:
        if cut_short:
            parsed = from_json(arguments, allow_partial="trailing-strings")
        else:
            # Models often leave the line breaks of a long text unescaped.
            parsed = json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        return arguments
    if not isinstance(parsed, dict):
        return arguments
    text = parsed.get(_ARGUMENT)
    if len(parsed) == 1:
        (text,) = parsed.values()  # The model may have given the argument another name.
    if not isinstance(text, str):
        return arguments
    # JSON can spell a lone surrogate, which UTF-8 cannot carry to the client.
    return text.encode(errors="replace").decode()
