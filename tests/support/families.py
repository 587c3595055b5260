"""A model of each family, replies as its own template writes them, and walks through its grammars."""

import json
import random
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from tests.support.chat_models import HELLO, job, prompt_text, read, served
from tests.support.checkpoints import EOS, VOCAB_SIZE
from tests.support.scripted import marked_tokenizer

TEMPLATES = (
    "qwen3",
    "qwen3_coder",
    "qwen3_5_think",
    "glm4moe",
    "glm5_2",
    "deepseekv3_v4",
    "deepseekv3_v5",
    "deepseekv4_1_flash",
    "gptoss",
    "gemma4_v10",
    "mistral_medium_3_5",
    "llama3_1",
    "lfm2_2_5",
    "olmo3_instruct",
)
PARSERS = ("deepseek_v32", "kimi_k2", "kimi_k3", "minimax_m2", "mistral", "pythonic")
"""No package has a template that writes these."""
FAMILIES = (*TEMPLATES, *PARSERS)


def model_of(family):
    return served("smollm2", tool_call_parser=family) if family in PARSERS else served(family)


def calling(*calls, **fields):
    """An assistant's message with these calls, each a name and its arguments."""
    listed = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


def results_of(message):
    return [{"role": "tool", "tool_call_id": call["id"], "content": "Sun"} for call in message["tool_calls"]]


@cache
def _matching():
    return LLTokenizer(marked_tokenizer().to_str(), eos_token=EOS)


def matcher_of(made):
    matcher = LLMatcher(_matching(), made.grammar.grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(made, text):
    """Whether a job's grammar lets a model write `text` and then stop."""
    ids = [*marked_tokenizer().encode(text).ids]
    matcher = matcher_of(made)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


_ENDINGS = set(marked_tokenizer().encode('"}])<,').ids)


def wander(made, seed, opening=""):
    """Read what a model says that starts with `opening`, and then picks among the allowed tokens at random.

    It favours markers and closing punctuation, and it sometimes spells a closing tag, so that it comes to an end.
    """
    tokenizer, matcher, pick = marked_tokenizer(), matcher_of(made), random.Random(seed)
    closers = [tokenizer.encode(text).ids for text in ("</parameter>", "</｜DSML｜", "<|close|>")]
    ids = tokenizer.encode(opening).ids
    assert matcher.consume_tokens(ids), matcher.get_error()
    while True:
        closer = pick.choice(closers)
        if pick.random() < 0.3 and matcher.validate_tokens(closer) == len(closer):
            step = closer
        else:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(mask).tolist()
            step = pick.choices(allowed, [30 if t == EOS or t >= VOCAB_SIZE or t in _ENDINGS else 1 for t in allowed])
        if step == [EOS]:
            return read(made.expected, list(tokenizer.decode(ids, skip_special_tokens=False)))
        assert matcher.consume_tokens(step) and len(ids) < 20_000, (matcher.get_error(), tokenizer.decode(ids, False))
        ids += step


def as_written(template, message, **body):
    """What a published template writes for an assistant's message, from its prompt to its turn's end."""
    prompt = prompt_text(job(template, **body))
    whole = prompt_text(job(template, messages=[*HELLO, message], add_generation_prompt=False, **body))
    reply = whole.removeprefix(prompt) if whole.startswith(prompt) else whole.rpartition("Hello")[2]
    for end in ("<|im_end|>", "<｜end▁of▁sentence｜>", "<|eot_id|>", "<|call|>", "<|tool_response>", "<turn|>"):
        reply = reply.rstrip().removesuffix(end)
    return reply


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
