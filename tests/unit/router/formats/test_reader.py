"""Reading reasoning, content and tool calls out of text, however it is cut into tokens."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.router.formats.families import FAMILIES, PLAIN, THINK, TOOL_CALL_PARSERS
from baton.router.formats.phrases import words
from baton.router.formats.reader import Expected, MessageReader
from tests.support.chat_models import cuts, read

ARGUMENTS = '{"a": "}\\"</tool_call>\\\\", "b": {"c": [1]}}'
F, G = ("f", ARGUMENTS), ("g", "{}")
CALL_F, CALL_G = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in (F, G))
TYPED = {
    "properties": {
        "text": {"type": "string"},
        "number": {"$ref": "#/$defs/Count"},
        "either": {"anyOf": [{"type": "string"}, {"type": "integer"}, {"type": "null"}]},
        "list": {"type": "array"},
        "option": {"enum": ["1", 2]},
        "text or list": {"type": ["string", "array"]},
        "any": {},
    },
    "$defs": {"Count": {"allOf": [{"type": "integer"}]}},
}


def expecting(parser, **options):
    family = TOOL_CALL_PARSERS[parser]
    return Expected((family.thought,), None, family.calls, {"f": TYPED, "g": {}, "to_json": {}}, **options)


def xml(**arguments):
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"


CASES = [
    ("hermes", "plain <tool text \n", "plain <tool text \n", []),
    ("hermes", f"Let me.\n<tool_call>{CALL_F}</tool_call>\n<tool_call>{CALL_G}</tool_call>\n", "Let me.", [F, G]),
    ("hermes", f"<tool_call>[{CALL_F}, {CALL_G}]</tool_call> Done.", "Done.", [F, G]),
    ("hermes", f"<tool_call>{CALL_G}", "", [G]),
    ("hermes", "<tool_call>[]</tool_call>No need.", "No need.", []),
    ("hermes", '<tool_call>{"arguments": {"é": 1}, "name": "f"}</tool_call>', "", [("f", '{"é": 1}')]),
    ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", [G]),
    ("hermes", '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', "", [G]),
    ("hermes", "a <tool_call> is a tag", "a <tool_call> is a tag", []),
    ("hermes", '<tool_call>{"no": "call"}</tool_call>', '<tool_call>{"no": "call"}</tool_call>', []),
    ("hermes", '<tool_call>{"name": "f', '<tool_call>{"name": "f', []),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a', "", [("f", '{"a')]),
    ("hermes", CALL_F, CALL_F, []),
    ("hermes", f"<tool_call>{CALL_F[:-1]}</tool_call><tool_call>{CALL_G}</tool_call>Bye", "Bye", [F, G]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>\nBye', "Bye", [("f", '{"a": 1')]),
    ("hermes", f'<tool_call>{CALL_G}</tool_call>\n{{"name": "Bob"}}', '{"name": "Bob"}', [G]),
    ("hermes", f"<tool_call>{CALL_G}</tool_call>\n[1] see", "[1] see", [G]),
    ("llama3", '{"name": "f", "age": 3}', '{"name": "f", "age": 3}', []),
    ("llama3", CALL_F.replace("arguments", "parameters"), "", [F]),
    ("llama3", f"<|python_tag|>{CALL_F}; {CALL_G}", "", [F, G]),
    ("llama3", ' {"type": "function", "name": "g", "parameters": {}}', "", [G]),
    ("llama3", '{"name": "Ann", "parameters": {}} and more', '{"name": "Ann", "parameters": {}} and more', []),
    ("llama3", f"Like this: {CALL_G}", f"Like this: {CALL_G}", []),
    ("mistral", f"[TOOL_CALLS][{CALL_G}]\n\nok", "ok", [G]),
    ("mistral", f'Sure.[TOOL_CALLS] [{CALL_F[:-1]}, "id": "}}abc"}}, {CALL_G}]', "Sure.", [F, G]),
    ("mistral", f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{{}}", "", [F, G]),
    ("mistral", "[TOOL_CALLS]g{}", "", [G]),
    ("mistral", "[1, 2] [TOOL", "[1, 2] [TOOL", []),
    ("openai", "<|channel|>commentary to=functions.to_json<|message|>{}", "", [("to_json", "{}")]),
    ("hermes", f"<tool_call>\n{CALL_F},\n{CALL_G}\n</tool_call>", "", [F, G]),
    ("hermes", '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>', "", [("f", '{"a": 1}')]),
    ("hermes", '<tool_call>{"name": "f", "a": "b\nc"}</tool_call>', "", [("f", r'{"a": "b\nc"}')]),
    ("hermes", '<tool_call>{"a": ?, "name": "f"}</tool_call>', "", [("f", '{"a": ?, "name": "f"}')]),
    ("llama3", f"{CALL_F}\n{CALL_G}, {CALL_G}", "", [F, G, G]),
    ("mistral", f"[TOOL_CALLS]{CALL_G}", "", [G]),
    ("mistral", "[TOOL_CALLS]f[ARGS]a=1[TOOL_CALLS]g[ARGS]", "", [("f", "a=1"), G]),
    ("mistral", "It writes [THINK] first.", "It writes [THINK] first.", []),
    ("openai", "<|channel|>commentary to=functions.f<|message|>*** Begin", "", [("f", "*** Begin")]),
    ("qwen3_coder", '<tool_call>\n<function=f>\n{"a": 1}\n</function>\n</tool_call>', "", [("f", '{"a": 1}')]),
    ("qwen3_coder", "Write <function=name> there.", "Write <function=name> there.", []),
    ("qwen3_coder", xml(**{"a->b": "v"}), "", [("f", '{"a->b": "v"}')]),
    (
        "gemma4",
        "<|tool_call>call:f{p[s]:1,dc:t:{http://x:[1,2]}}<tool_call|>",
        "",
        [("f", '{"p[s]": 1,"dc:t": {"http://x": [1,2]}}')],
    ),
    ("pythonic", "[f(p[s]=1, a b=[1, 2])]", "", [("f", '{"p[s]": 1,"a b": [1, 2]}')]),
    ("pythonic", "[1, 2] and [f]", "[1, 2] and [f]", []),
    ("pythonic", "[f] is a list", "[f] is a list", []),
    (
        "pythonic",
        r"""[f(from='''it's ) "\d"''', b=(1e-05, None,), c="\x41\ud83d\ude00",)]""",
        "",
        [("f", r"""{"from": "it's ) \"\\d\"","b": [1e-05, null],"c": "A😀"}""")],
    ),
    ("pythonic", "[f(1 +)]", "", [("f", "(1 +)")]),
    ("gemma4", '<|tool_call>call:f{a:<|"|>b:{None\\<|"|>}<tool_call|>', "", [("f", r'{"a": "b:{None\\"}')]),
    ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=text>\nrm -rf /", "", [("f", '{"text": "rm -rf /')]),
    (
        "qwen3_coder",
        xml(text="a\n<parameter=other>\n</function>\n</tool_call>\nb"),
        "",
        [("f", r'{"text": "a\n<parameter=other>\n</function>\n</tool_call>\nb"}')],
    ),
    (
        "minimax_m2",
        '<minimax:tool_call>\n<invoke name="f">\n<parameter name="text">\n7\n</parameter>\n</invoke>\n'
        '<invoke name="g">\n</invoke>\n</minimax:tool_call>',
        "",
        [("f", r'{"text": "\n7\n"}'), G],
    ),
]


@pytest.mark.parametrize(("parser", "text", "content", "calls"), CASES)
def test_calls_are_found_and_other_text_is_kept(parser, text, content, calls):
    for pieces in cuts(text):
        assert read(expecting(parser), pieces) == ("", content, calls), pieces
    assert read(expecting(parser, eager=True), list(text)) == ("", content, calls)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "true", "true"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("number", " 7 ", 7),
        ("number", "seven", "seven"),
        ("either", "7", 7),
        ("either", "007", "007"),
        ("either", "7.5", "7.5"),
        ("either", "None", None),
        ("list", "['a', True]", ["a", True]),
        ("list", "[NaN]", "[NaN]"),
        ("option", "1", "1"),
        ("text or list", "(1)", "(1)"),
        ("option", "2", 2),
        ("any", "[1]", [1]),
        ("any", "None", "None"),
        ("unlisted", '"quoted"', '"quoted"'),
    ],
)
def test_the_schema_gives_a_value_its_type(key, written, value):
    ((_, arguments),) = read(expecting("qwen3_coder"), [xml(**{key: written})])[2]
    assert json.dumps(json.loads(arguments)) == json.dumps({key: value})


@pytest.mark.parametrize(
    ("parser", "start", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a', '{"a'),
        ("qwen3_coder", '<tool_call>\n<function=f>\n<parameter=text>\nsay "a', '{"text": "say \\"a'),
    ],
)
def test_a_call_that_is_cut_short_reaches_only_a_client_that_asked_for_it_early(parser, start, arguments):
    assert read(expecting(parser), ["Wait.", start], "length") == ("", "Wait.", [])
    pieces = MessageReader(expecting(parser, eager=True)).add(start).calls
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("f", arguments)


def test_an_answer_in_json_that_is_cut_short_is_still_content():
    answer = '{"name": "Bob", "bio": "A long sto'
    assert read(expecting("llama3"), list(answer), "length") == ("", answer, [])
    assert read(expecting("llama3"), ['{"type": "function", "name": "f", "param'], "length") == ("", "", [])


def test_markup_inside_constrained_content_is_content():
    answer = '{"bio": "<function=g></function>"}'
    assert read(expecting("qwen3_coder", constrained=True), list(answer)) == ("", answer, [])
    assert read(expecting("qwen3_coder", constrained=True), list(xml()))[2] == [("f", "{}")]


def test_a_schema_that_multiplies_is_given_up_on():
    schema = {"properties": {"a": {"type": "string"}}, "required": ["a"] * 10, "allOf": [{"$ref": "#"}] * 400}
    assert read(replace(expecting("qwen3_coder"), functions={"f": schema}), [xml(a=1)])[2] == [("f", '{"a": 1}')]


def test_a_single_call_ends_the_reading():
    reader = MessageReader(expecting("hermes", single=True))
    said = reader.add(f"<tool_call>{CALL_F}</tool_call><tool_call>{CALL_G}")
    assert said.finished_calls == (F,) and reader.done


def test_text_after_a_call_in_a_format_with_no_opening_is_content():
    expected = Expected(calls=(PLAIN,), functions={"g": {}})
    assert read(expected, [CALL_G, "<|im_end|>"]) == ("", "<|im_end|>", [G])


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
@pytest.mark.parametrize("ending", ["stop", "length"])
@settings(max_examples=25)
@given(st.data())
def test_any_text_reads_the_same_however_it_is_cut(family, ending, data):
    expected = expecting(family.name)
    starts = [f"{form.opening}{form.heads[0]}".replace("NOISE", "") for form in family.calls]
    phrases = [*starts * 4, *expected.phrases, *(word for phrase in expected.phrases for word in words(phrase))]
    slots = {"NAME": "f", "KEY": "text", "TYPE": "true", "WORD": "0", "NEWLINE": "\n"}
    for slot, text in slots.items():
        phrases = [phrase.replace(slot, text) for phrase in phrases]
    fragments = data.draw(st.lists(st.sampled_from([*phrases, *"{}[]()\"',; \nf<\\"]), max_size=14))
    text = "".join(fragments)
    assert read(expected, list(text), ending) == read(expected, fragments, ending) == read(expected, [text], ending)


@pytest.mark.parametrize("parser", ["hermes", "llama3", "mistral", "qwen3_coder", "glm45", "pythonic"])
@settings(max_examples=60)
@given(st.lists(st.sampled_from(["<tool_call>", "[TOOL_CALLS]", "<function=", '"name"', *'{}[":( \nf>']), max_size=12))
def test_text_with_no_call_in_it_is_kept_whole(parser, fragments):
    text = "".join(fragments)
    _, content, calls = read(expecting(parser), fragments)
    assert calls or "[]" in "".join(text.split()) or content == text


@pytest.mark.parametrize(
    ("options", "text", "reasoning", "content"),
    [
        ({}, "\n<think>a < b</thin></think>\n\nSo a.", "a < b</thin>", "So a."),
        ({}, "<think>cut short</th", "cut short</th", ""),
        ({}, " <thin", "", " <thin"),
        ({}, "No <think>here</think>", "", "No <think>here</think>"),
        ({"open_thought": THINK}, "already</think>Yes", "already", "Yes"),
        ({"thoughts": ()}, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_thinking_is_kept_out_of_the_content(options, text, reasoning, content):
    for pieces in cuts(text):
        assert read(replace(Expected((THINK,)), **options), pieces) == (reasoning, content, []), pieces


def test_a_call_inside_a_thought_is_only_a_thought_unless_the_turn_ends_there():
    draft = f"<think>Hm<tool_call>{CALL_F}"
    assert read(expecting("hermes"), list(f"{draft}</think><tool_call>{CALL_G}")) == (draft[7:], "", [G])
    assert read(expecting("hermes"), list(draft), "length") == (draft[7:], "", [])
    assert read(expecting("hermes"), list(draft)) == ("Hm", "", [F])
