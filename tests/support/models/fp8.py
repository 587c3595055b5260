"""Block-scaled FP8, stored as DeepSeek publishes it."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def quantization_config(block):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}


def quantized(weight, block):
    """The FP8 values, their scales, and the float32 weight that they stand for."""
    (rows, columns), (height, width) = weight.shape, block
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % width, 0, -rows % height))
    tiles = padded.view(-1, height, padded.shape[1] // width, width)
    scales = tiles.abs().amax((1, 3), keepdim=True) / _LARGEST
    values = (tiles / scales).to(torch.float8_e4m3fn)
    values, meant = (t.view(padded.shape)[:rows, :columns].contiguous() for t in (values, values.float() * scales))
    return values, scales[:, 0, :, 0].contiguous(), meant


def quantize_checkpoint(source, target, block, left_alone=()):
    """Make `target` an FP8 checkpoint, and give `source` the float32 weights that it stands for."""
    shutil.copytree(source, target)
    plain, stored = ({k: v.clone() for k, v in load_file(source / "model.safetensors").items()} for _ in range(2))
    for name, weight in plain.items():
        if "_proj" in name and weight.dim() == 2 and not any(word in name for word in left_alone):
            stored[name], stored[f"{name}_scale_inv"], plain[name] = quantized(weight, block)
    for folder, tensors in ((source, plain), (target, stored)):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization_config(block)}
    (target / "config.json").write_text(json.dumps(config))
    return target


def give_kv_scales(folder, key, value, spelling="{0}_proj.{0}_scale"):
    """Store these scales for every layer, by default as ModelOpt names them."""
    layers = range(json.loads((folder / "config.json").read_text())["num_hidden_layers"])
    scales = {
        f"model.layers.{layer}.self_attn.{spelling.format(kind)}": torch.tensor(scale)
        for layer in layers
        for kind, scale in (("k", key), ("v", value))
    }
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(stored | scales, folder / "model.safetensors", {"format": "pt"})
    return folder
