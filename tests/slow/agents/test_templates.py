"""Every published template that is to be had, against transformers."""

import json
import re

import pytest
from transformers import PreTrainedTokenizerFast

from baton.router.errors import ApiError
from tests.support.chat_models import HELLO, SPECIAL_TOKENS, job, read, served
from tests.support.families import calling, parsed, results_of
from tests.support.published import TEMPLATE_FILES, template
from tests.support.scripted import marked_tokenizer

PROPERTIES = {
    "path": {"type": "string", "description": "Where."},
    "serial": {"type": "string", "description": "Which."},
    "lines": {"type": "array", "items": {"type": "integer"}, "description": "These."},
    "force": {"type": "boolean", "description": "Whether."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "edit", "description": "Edit a file.", "parameters": PARAMETERS}}]
ARGUMENTS = {"path": 'Zürich "1".txt', "serial": "007", "lines": [1, 20], "force": False}
UNREADABLE = ("inkling", "muse_")
NULL_CONTENT = ("deepseekv3_v3", "deepseek_r1")
THEIRS = PreTrainedTokenizerFast(tokenizer_object=marked_tokenizer(), **SPECIAL_TOKENS)


def as_transformers_wants(name, messages):
    """Spell a history as each template's documentation tells users of transformers to."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        thought = message.get("reasoning_content")
        if thought:
            message |= {"reasoning": thought}
        if thought and "Ministral" in name:
            text = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = [{"type": "thinking", "thinking": thought}, *text]
        if name.startswith(("idefics", "llava", "smolvlm")):
            message["content"] = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", ()):
            if name.startswith(NULL_CONTENT) or (name.startswith("deepseekv3") and "training" not in name):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return messages


def rendered(name, messages, **options):
    messages = as_transformers_wants(name, messages)
    source = template(name)
    if name.startswith(NULL_CONTENT):
        # These write calls only beside null content, which transformers would take out of the message.
        source = re.sub(r"(content'[])]) is (not )?none", r"\1 is \2eq ''", source)
    return THEIRS.apply_chat_template(messages, TOOLS, chat_template=source, tokenize=False, **options)


@pytest.mark.parametrize("name", TEMPLATE_FILES)
def test_a_call_that_a_template_writes_is_read_back_or_the_model_is_reported(name):
    if name.startswith(UNREADABLE):
        assert "--tool-call-parser" in served(name).chat_format(True).summary()
        with pytest.raises(ApiError, match="--tool-call-parser"):
            job(name, tools=TOOLS)
        return
    prompt = rendered(name, HELLO, add_generation_prompt=True)
    # This one template does not escape the quotes in a string, so nothing could read them back.
    arguments = ARGUMENTS | {"path": "Zürich"} if name == "lfm2_2_5_vl_v2" else ARGUMENTS
    whole = rendered(
        name, [*HELLO, calling(("edit", arguments), content="" if name.startswith(NULL_CONTENT) else "So.")]
    )
    reply = whole.removeprefix(prompt) if whole.startswith(prompt) else whole.rpartition("Hello")[2]
    calls = parsed(read(job(name, tools=TOOLS).expected, list(reply))[2])
    assert calls == ([("edit", arguments)] if "rich" in reply else [])


@pytest.mark.parametrize("name", TEMPLATE_FILES)
def test_a_history_with_calls_results_and_reasoning_gives_the_ids_of_transformers(name):
    call = calling(("edit", ARGUMENTS), reasoning_content="It needs an edit.")
    history = [*HELLO, call, *results_of(call)]
    done = {"role": "assistant", "content": "Done.", "reasoning_content": "It worked."}
    longer = [{"role": "system", "content": "Be brief."}, *history, done, {"role": "user", "content": "Again"}]
    compared = 0
    for messages, options in [
        (HELLO, {}),
        (history, {}),
        (longer + history[1:], {}),
        ([*history, done], {"add_generation_prompt": False}),
        ([*HELLO, {"role": "assistant", "content": "So"}], {"continue_final_message": True}),
    ]:
        sent = json.loads(json.dumps(messages))
        for each in (each for message in sent for each in message.get("tool_calls", ())):
            each["function"]["arguments"] = json.dumps(ARGUMENTS, ensure_ascii=False)
        ours = job(name, messages=sent, tools=TOOLS, tool_choice="none", **options).prompts[0]
        try:
            theirs = rendered(name, messages, **({"add_generation_prompt": not options} | options))
        except Exception:
            # transformers cannot render what such a template refuses. Baton has fitted it, just above.
            assert not served(name).chat_format(True).family
            continue
        assert marked_tokenizer().decode(ours, skip_special_tokens=False) == theirs
        assert ours == THEIRS(theirs, add_special_tokens=False)["input_ids"]
        compared += 1
    assert compared >= 2
