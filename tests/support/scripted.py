"""Real workers and routers on a tiny model that says what a test tells it to, under any published template."""

import json
from functools import cache, partial

from tokenizers import AddedToken

from tests.support.checkpoints import EOS, byte_tokenizer, make_checkpoint
from tests.support.published import template_file

_ORDINARY = "<tool_call> </tool_call> <think> </think> <arg_key> </arg_key> <arg_value> </arg_value> ｜DSML｜"
_SPECIAL = """
    <|python_tag|> <|python_start|> <|python_end|> <|start_header_id|> <|end_header_id|> <|eot_id|>
    [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] [INST] [/INST]
    <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>
    <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|>
    <|tool_call_argument_begin|> <|open|> <|close|> <|sep|> <|tool_call_start|>
    <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>
    <|tool_call> <tool_call|> <|"|> <|channel> <channel|>
"""


def add_markers(tokenizer):
    """Give a tokenizer the markers of every family. Most are special tokens, which a reply's text leaves out."""
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in _ORDINARY.split()])
    tokenizer.add_special_tokens(_SPECIAL.split())
    return tokenizer


@cache
def marked_tokenizer():
    return add_markers(byte_tokenizer())


def _prompts_file(script):
    return script.with_name(f"{script.name}.prompts")


def follow_script(script):
    """In a decode worker: favour the tokens of the script's reply, and then its end. A grammar can still overrule."""
    from baton.engine.sampling.sampler import Sampler

    start, sample, slots = Sampler.start, Sampler.sample, {}

    def noted(sampler, new):
        replies = json.loads(script.read_text()) if script.exists() else {}
        prompt = marked_tokenizer().decode(list(new.tokens[: new.prompt_length]), skip_special_tokens=False)
        with _prompts_file(script).open("a") as heard:
            print(json.dumps(prompt), file=heard)
        cues = sorted((cue for cue in replies if cue and cue in prompt), key=prompt.rfind)
        reply = replies.get(cues[-1] if cues else "")
        slots[new.slot] = (new.prompt_length, None if reply is None else marked_tokenizer().encode(reply).ids)
        start(sampler, new)

    def scripted(sampler, logits, rows):
        for row, slot in enumerate(rows.slots):
            prompt_length, wanted = slots.get(slot, (0, None))
            if wanted is not None:
                logits[row, [*wanted[rows.positions[row] - prompt_length :], EOS][0]] += 100
        return sample(sampler, logits, rows)

    Sampler.start, Sampler.sample = noted, scripted


def make_scripted_model(folder, positions=8192):
    model = make_checkpoint(
        folder, vocab_size=marked_tokenizer().get_vocab_size() + 5, max_position_embeddings=positions
    )
    marked_tokenizer().save(str(model / "tokenizer.json"))
    return model


class Scripted:
    """A prefill worker, decode workers that follow a script, and a router for each template that is asked for."""

    def __init__(self, roles, script, decoders=1, **decode_flags):
        """`roles` runs a model from `make_scripted_model`, and `script` is the path of a file to keep the script in."""
        self._roles, self._script, self._routers = roles, script, {}
        follows = partial(follow_script, script)
        self.decoders = [roles.worker(f"decode-{i}", fault=follows, **decode_flags) for i in range(decoders)]
        self.workers = [roles.worker("prefill-0"), *self.decoders]

    def say(self, reply, after=None):
        """Set the reply. `after` maps texts to other replies, and the text that comes last in a prompt wins."""
        self._script.write_text(json.dumps({"": reply, **(after or {})}))
        _prompts_file(self._script).write_text("")

    def prompts(self):
        """Return the text of each prompt that the model has answered since `say`."""
        return [json.loads(line) for line in _prompts_file(self._script).read_text().splitlines()]

    def say_anything(self):
        self._script.unlink(missing_ok=True)

    def router(self, template="qwen3"):
        if template not in self._routers:
            flags = {"chat_template": template_file(template), "served_model_name": "tiny"}
            self._routers[template] = self._roles.router(*self.workers, **flags)
        return self._routers[template]
