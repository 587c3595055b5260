"""Changing a checkpoint into another form in which it may be published, and comparing it with transformers."""

import json

from safetensors.torch import load_file, save_file

from baton.engine.models import read_config
from tests.support.checkpoints import random_prompt, reference_logprobs
from tests.support.models.forward import load, logprobs_after_chunks

TOKENS = random_prompt(70)


def logprobs(folder, **settings):
    return logprobs_after_chunks(load(folder, **settings), TOKENS, [69, 70])


def worst_error(folder, **settings):
    return (logprobs(folder, **settings) - reference_logprobs(folder, TOKENS)[-2:]).abs().max()


def config_of(folder, raw):
    (folder / "config.json").write_text(json.dumps(raw))
    return read_config(folder / "config.json")


def edit_config(folder, dropped=(), **changes):
    raw = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: raw[key] for key in raw if key not in dropped} | changes))
    return folder / "config.json"


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in edit(load_file(path)).items()}, path, {"format": "pt"})
