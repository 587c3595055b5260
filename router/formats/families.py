"""Every family's formats. To teach Baton a new one, describe it here and add it to `FAMILIES`."""

from dataclasses import replace

from baton.router.formats.description import (
    GEMMA,
    JSON,
    PYTHON,
    CallFormat,
    Family,
    Tags,
    ThoughtFormat,
)

THINK = ThoughtFormat("<think>", "</think>", anywhere=False)
_MISTRAL_THOUGHT = ThoughtFormat("[THINK]", "[/THINK]", anywhere=False)
_GEMMA_THOUGHT = ThoughtFormat("<|channel>thoughtNEWLINE", "<channel|>", frames=("<channel|>",))
_KIMI_K3_THOUGHT = ThoughtFormat(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    frames=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
# A gpt-oss message's header may end by naming the type of its body.
_HEADER_ENDS = (" <|constrain|>WORD<|message|>", " <|message|>", " json<|message|>")
_CHANNELS = ThoughtFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    # These are messages to a tool that the request did not offer.
    asides=tuple(
        start + end
        for start in ("<|channel|>WORD to=NAME", "to=NAME<|channel|>WORD")
        for end in _HEADER_ENDS
    ),
    frames=(
        "<|start|>assistant",
        "<|end|>",
        "<|call|>",
        *(f"<|channel|>{name}{end}" for name in ("final", "commentary") for end in _HEADER_ENDS),
    ),
    sloppy_frames=tuple(f"<|channel|>WORD{end}" for end in _HEADER_ENDS),
)

PLAIN = CallFormat(
    opening="",
    heads=('{"name": "NAME", "arguments": ',),
    arguments=JSON,
    tail="}",
    between="; ",
    enveloped=True,
    bare=True,
)
"""This format is used to force a call from a model that has none of its own."""
ONLY_ARGUMENTS = CallFormat(opening="", heads=("",), arguments=JSON, bare=True)
"""This takes the place of `PLAIN` when there is only one function to call."""

_HERMES = replace(
    PLAIN,
    opening="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
    bare=False,
)
_HERMES_LIST = replace(_HERMES, opening="<tool_call>\n[", between=", ", closing="]\n</tool_call>")
_LLAMA3 = replace(PLAIN, heads=('{"name": "NAME", "parameters": ',), sloppy_heads=PLAIN.heads)
_MISTRAL_LIST = replace(PLAIN, opening="[TOOL_CALLS] [", between=", ", closing="]", bare=False)
_MISTRAL_OBJECT = replace(PLAIN, opening="[TOOL_CALLS]", between="[TOOL_CALLS]", bare=False)
_MISTRAL = CallFormat(
    opening="[TOOL_CALLS]",
    heads=("NAME[ARGS]", "NAME[CALL_ID]WORD[ARGS]"),
    sloppy_heads=("NAME",),
    arguments=JSON,
    between="[TOOL_CALLS]",
)
_QWEN_XML = CallFormat(
    opening="<tool_call>\n<function=",
    heads=("NAME>",),
    arguments=Tags("\n<parameter=KEY>NEWLINE", "NEWLINE</parameter>"),
    tail="\n</function>",
    between="\n</tool_call>\n<tool_call>\n<function=",
    closing="\n</tool_call>",
)
_GLM = CallFormat(
    opening="<tool_call>",
    heads=("NAME",),
    arguments=Tags("\n<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>"),
    tail="\n</tool_call>",
    between="\n<tool_call>",
)
_MINIMAX = CallFormat(
    opening="<minimax:tool_call>",
    heads=('\n<invoke name="NAME">',),
    arguments=Tags('\n<parameter name="KEY">', "</parameter>"),
    tail="\n</invoke>",
    between="",
    closing="\n</minimax:tool_call>",
)
_DEEPSEEK_V31 = CallFormat(
    opening="<｜tool▁calls▁begin｜>",
    heads=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",),
    arguments=JSON,
    tail="<｜tool▁call▁end｜>",
    between="\n",
    closing="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",),
    tail="\n```<｜tool▁call▁end｜>",
)
_KIMI_K2 = CallFormat(
    opening="<|tool_calls_section_begin|>NOISE",
    heads=("<|tool_call_begin|>functions.NAME:WORD<|tool_call_argument_begin|>",),
    sloppy_heads=(
        "<|tool_call_begin|> functions.NAME:WORD <|tool_call_argument_begin|>",
        "<|tool_call_begin|> NAME:WORD <|tool_call_argument_begin|>",
    ),
    arguments=JSON,
    tail="<|tool_call_end|>",
    between="",
    closing="<|tool_calls_section_end|>",
)
_KIMI_K3 = CallFormat(
    opening="<|open|>tools<|sep|>",
    heads=('<|open|>call tool="NAME" index="WORD"<|sep|>',),
    arguments=Tags(
        '<|open|>argument key="KEY" type="TYPE"<|sep|>',
        "<|close|>argument<|sep|>",
        string_type="string",
        other_types=("number", "boolean", "null", "array", "object"),
        escapes_keys=True,
    ),
    tail="<|close|>call<|sep|>",
    between="",
    closing="<|close|>tools<|sep|>",
)
_GEMMA = CallFormat(
    opening="<|tool_call>",
    heads=("call:NAME",),
    arguments=GEMMA,
    tail="<tool_call|>",
    between="<|tool_call>",
)
# A gpt-oss call names its function either after its channel or before it.
_AFTER_CHANNEL = CallFormat(
    opening="<|channel|>commentary",
    heads=tuple(f" to=functions.NAME{end}" for end in _HEADER_ENDS),
    arguments=JSON,
)
_BEFORE_CHANNEL = CallFormat(
    opening=" to=functions.",
    heads=tuple(f"NAME<|channel|>WORD{end}" for end in _HEADER_ENDS),
    arguments=JSON,
)
_PYTHON_LIST = CallFormat("[", ("NAME",), PYTHON, between=", ", closing="]", bare=True)
_OLMO = CallFormat("<function_calls>", ("NAME",), PYTHON, between="\n", closing="</function_calls>")


def _python_list_in(start: str, end: str) -> CallFormat:
    return replace(_PYTHON_LIST, opening=f"{start} [", closing=f"] {end}", bare=False)


def _dsml(section: str, space: str = "") -> tuple[CallFormat, ...]:
    """DeepSeek's markup since V3.2. Its versions differ only in how they spell the tags."""
    tag = f"｜DSML｜{space}"
    usual = CallFormat(
        opening=f"<{tag}{section}>",
        heads=(f'\n<{tag}invoke name="NAME">',),
        arguments=Tags(
            f'\n<{tag}parameter name="KEY" string="TYPE">',
            f"</{tag}parameter>",
            string_type="true",
            other_types=("false",),
        ),
        tail=f"\n</{tag}invoke>",
        between="",
        closing=f"\n</{tag}{section}>",
    )
    self_closing = f'\n<{tag}invoke name="NAME" />'
    return (usual, replace(usual, heads=(self_closing,), arguments=None, tail=""))


HERMES = Family("hermes", (_HERMES, _HERMES_LIST), THINK, ("qwen", "qwen25"))
FAMILIES = (
    HERMES,
    Family(
        "qwen3_coder",
        (_QWEN_XML, replace(_QWEN_XML, opening="<function=")),
        THINK,
        ("qwen3_xml",),
    ),
    Family("glm45", (_GLM,), THINK, ("glm", "glm47")),
    Family("deepseek_v3", (_DEEPSEEK_V3,), THINK),
    Family("deepseek_v31", (_DEEPSEEK_V31,), THINK),
    Family("deepseek_v32", _dsml("function_calls"), THINK),
    Family("deepseek_v4", _dsml("tool_calls"), THINK),
    Family("deepseek_v41", _dsml("calls", space=" "), THINK),
    Family("kimi_k2", (_KIMI_K2,), THINK),
    Family("kimi_k3", (_KIMI_K3,), _KIMI_K3_THOUGHT),
    Family("minimax_m2", (_MINIMAX,), THINK),
    Family(
        "openai",
        (_AFTER_CHANNEL, _BEFORE_CHANNEL, replace(_AFTER_CHANNEL, opening="<|channel|>analysis")),
        _CHANNELS,
        ("gpt-oss",),
    ),
    Family("gemma4", (_GEMMA,), _GEMMA_THOUGHT),
    Family("mistral", (_MISTRAL_LIST, _MISTRAL, _MISTRAL_OBJECT), _MISTRAL_THOUGHT, short_ids=True),
    Family(
        "llama3_json",
        (_LLAMA3, replace(_LLAMA3, opening="<|python_tag|>", bare=False)),
        THINK,
        ("llama3", "llama4_json"),
    ),
    Family(
        "pythonic",
        (_PYTHON_LIST, _python_list_in("<|python_start|>", "<|python_end|>")),
        THINK,
        ("llama4_pythonic",),
    ),
    Family("lfm2", (_python_list_in("<|tool_call_start|>", "<|tool_call_end|>"),), THINK),
    Family("olmo3", (_OLMO,), THINK),
)

TOOL_CALL_PARSERS = {name: family for family in FAMILIES for name in (family.name, *family.aliases)}
REASONING_PARSERS = {
    **dict.fromkeys(("qwen3", "qwen3-thinking", "glm45", "glm47", "kimi_k2", "olmo3"), THINK),
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41"), THINK),
    **dict.fromkeys(("minimax", "minimax_m2", "minimax_m2_append_think"), THINK),
    **dict.fromkeys(("minimax-append-think", "nemotron_v3", "nemotron_3", "nano_v3"), THINK),
    "mistral": _MISTRAL_THOUGHT,
    "gemma4": _GEMMA_THOUGHT,
    "kimi_k3": _KIMI_K3_THOUGHT,
    "openai_gptoss": _CHANNELS,
    "gpt-oss": _CHANNELS,
}
THOUGHT_FORMATS = tuple(dict.fromkeys(REASONING_PARSERS.values()))
