"""Have each format's own library quantize tiny models. The libraries are not in Baton's environment.

PYTHONPATH=.venv/quantizers python -m tests.slow.quantized.write FOLDER

For each format, FOLDER gets the checkpoint and its twin, whose float32 weights are what the library makes of it.
"""

import copy
import importlib.util
import json
import shutil
import sys
import types
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import make_checkpoint, random_prompt

LLAMA = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 32}
LLAMA |= {"initializer_range": 0.08}
"""Each of two ranks gets one and a half groups of 128 of `down_proj`'s inputs."""
MOE = LLAMA | {"family": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MOE |= {"num_hidden_layers": 2}
DELTA_RULE = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_hidden_layers": 2}
DELTA_RULE |= {"layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_MANY_KV_HEADS = LLAMA | {"num_key_value_heads": 4}
GEMMA4 = {"family": "gemma4", "num_key_value_heads": 4, "global_head_dim": 64}
_QUANTIZED = tuple(f"{name}.weight" for name in ("_proj", "_qkv", "_qkvz", "_z", "w1", "w2", "w3"))


def module_by_module(quantize, config, sizes, twin, folder):
    """`quantize` returns a module's tensors, and the weight that they stand for."""
    make_checkpoint(twin, **sizes)
    shutil.copytree(twin, folder)
    wide = {name: tensor.clone() for name, tensor in load_file(twin / "model.safetensors").items()}
    stored = dict(wide)
    for name in [name for name in wide if name.endswith(_QUANTIZED)]:
        tensors, wide[name] = quantize(name, stored.pop(name))
        stored |= {name.removesuffix("weight") + kind: tensor for kind, tensor in tensors.items()}
    for place, tensors in ((twin, wide), (folder, stored)):
        own = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
        save_file(own, place / "model.safetensors", {"format": "pt"})
    raw = json.loads((twin / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(raw | {"quantization_config": config}))


def transformers_fp8(sizes, twin, folder):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(64, 128))
    quantizer = types.SimpleNamespace(quantization_config=config)

    def quantize(name, weight):
        made = Fp8Quantize(quantizer).convert({name: [weight]})
        tensors = {key.rpartition(".")[2]: tensor for key, tensor in made.items()}
        parts = {"weight": [tensors["weight"]], "weight_scale_inv": [tensors["weight_scale_inv"]]}
        return tensors, Fp8Dequantize(quantizer).convert(parts, full_layer_name=name)[name].float()

    module_by_module(quantize, config.to_dict(), sizes, twin, folder)


def compressed_tensors(preset, sizes, twin, folder):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig, fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    args, stored_as = scheme.weights, infer_module_format(torch.nn.Linear, scheme).value

    def quantize(name, weight):
        outputs, inputs = weight.shape
        height, width = args.block_structure or (outputs if args.strategy == "tensor" else 1, args.group_size or inputs)
        padded = torch.nn.functional.pad(weight, (0, 0, 0, -outputs % height))
        tiles = padded.view(-1, height, inputs // width, width)
        low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        whole = generate_gparam(weight.amin()[None], weight.amax()[None]) if args.strategy == "tensor_group" else None
        scale, zero = calculate_qparams(low, high, args, whole)
        tensors = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        tensors |= {} if whole is None else {"weight_global_scale": whole}
        meant = fake_quantize(weight, scale, zero, args, global_scale=whole)
        return BaseCompressor.get_value_from_registry(stored_as).compress(tensors, scheme), meant

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=stored_as, quantization_status="compressed", ignore=["lm_head"]
    )
    module_by_module(quantize, config.model_dump(mode="json"), sizes, twin, folder)


def without_its_init(package):
    """These packages import whole model zoos, which no longer load. Their layers for one matrix do."""
    module = sys.modules[package] = types.ModuleType(package)
    parent, _, name = package.rpartition(".")
    if parent:
        module.__path__ = [str(Path(sys.modules[parent].__path__[0], name))]
    else:
        del sys.modules[package]
        module.__path__ = list(importlib.util.find_spec(package).submodule_search_locations)
        sys.modules[package] = module


def as_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def ranges(weight, groups, bits, symmetric):
    """Return [outputs, groups] scales and zero points, with room enough that no code is clipped."""
    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([end(part, 1) for part in parts], 1) for end in (torch.amin, torch.amax))
    if symmetric:
        low, high = -torch.maximum(-low, high), torch.maximum(-low, high)
    scales = ((high - low) / (2**bits - 3)).half().float()
    return scales, torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (1 - low / scales).round()


def awq(twin, folder):
    for package in ("awq", "awq.modules", "awq.modules.linear"):
        without_its_init(package)
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def quantize(name, weight):
        scales, zeros = ranges(weight, torch.arange(weight.shape[1]) // 128, 4, symmetric=False)
        layer = WQLinear_GEMM.from_linear(as_linear(weight), 4, 128, False, scales.T, zeros.T)
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 128).T

    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    module_by_module(quantize, config | {"modules_to_not_convert": None}, MOE, twin, folder)


def gptq(bits, group_size, sym, desc_act, twin, folder):
    without_its_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    def quantize(name, weight):
        outputs, inputs = weight.shape
        groups = torch.arange(inputs, dtype=torch.int32) // (group_size if group_size > 0 else inputs)
        if desc_act:
            # Projections of one input have one order, since that comes from the input's statistics.
            module, projection, _ = name.rsplit(".", 2)
            seed = sum(module.encode()) + (projection in ("o_proj", "down_proj"))
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
        layer = QuantLinear(bits, group_size, inputs, outputs, bias=False)
        layer.pack(as_linear(weight), *ranges(weight, groups, bits, sym), groups)
        meant = layer(torch.eye(inputs)).T
        return layer.half().state_dict(), meant

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    module_by_module(quantize, config, MOE, twin, folder)


def modelopt(recipe, twin, folder, sizes=_MANY_KV_HEADS):
    """The library calibrates and exports a whole model, and the twin gets the weights that it simulates."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
    from transformers import AutoModelForCausalLM

    make_checkpoint(twin, **sizes)
    shutil.copytree(twin, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    mtq.quantize(model, copy.deepcopy(getattr(mtq, recipe)), lambda model: model(torch.tensor([random_prompt(64)])))
    export_hf_checkpoint(model, dtype=torch.float32, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    wide = {name: stored[name] for name in load_file(twin / "model.safetensors")}
    for name in [name for name in wide if f"{name}_scale" in stored]:
        codes, scale, module = wide[name], stored[f"{name}_scale"], name.removesuffix(".weight")
        shape = torch.Size((len(codes), 2 * codes.shape[1]))
        if "NVFP4" in recipe:
            options = {"scale": scale, "double_scale": stored[f"{name}_scale_2"], "block_sizes": {-1: 16}}
            wide[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(**options)
        elif "MXFP4" in recipe:
            wide[name] = MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scale, block_sizes={-1: 32})
        else:
            layer = model.get_submodule(module)
            wide[name] = simulated(layer, codes, scale)
        wide[name] = wide[name] * stored.get(f"{module}.pre_quant_scale", 1)
    save_file({name: each.clone() for name, each in wide.items()}, twin / "model.safetensors", {"format": "pt"})


def simulated(layer, codes, scale):
    from modelopt.torch.export.quant_utils import pack_int4_in_uint8

    if codes.dtype == torch.uint8:
        # The library has no reader for this one. Its writer must give the same bytes for what is read here.
        signed = torch.stack([codes << 4, codes], 1).flatten(0, 1).view(torch.int8) >> 4
        weight = signed * scale.repeat_interleave(128, 1)
        assert torch.equal(pack_int4_in_uint8(weight, scale, 128), codes)
        return weight
    if scale.dim() == 4:
        return (codes.float().view(len(scale), 128, -1, 128) * scale).view(codes.shape)
    return codes.float() * scale.reshape(-1, 1)


FORMATS = {
    "fp8-block": partial(transformers_fp8, MOE),
    "compressed-fp8-static": partial(compressed_tensors, "FP8", LLAMA),
    "compressed-fp8-dynamic": partial(compressed_tensors, "FP8_DYNAMIC", MOE),
    "compressed-fp8-block": partial(compressed_tensors, "FP8_BLOCK", LLAMA),
    "compressed-w8a8": partial(compressed_tensors, "W8A8", MOE),
    "compressed-w8a16": partial(compressed_tensors, "W8A16", LLAMA),
    "compressed-w4a16": partial(compressed_tensors, "W4A16", MOE),
    "compressed-w4a16-asymmetric": partial(compressed_tensors, "W4A16_ASYM", LLAMA),
    "compressed-nvfp4": partial(compressed_tensors, "NVFP4A16", MOE),
    "compressed-mxfp4": partial(compressed_tensors, "MXFP4A16", MOE),
    "compressed-mxfp8": partial(compressed_tensors, "MXFP8A16", LLAMA),
    "awq": awq,
    "gptq": partial(gptq, 4, 128, True, False),
    "gptq-activation-order": partial(gptq, 4, 64, False, True),
    "gptq-8-bit-channels": partial(gptq, 8, -1, False, False),
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-fp8-channels": partial(modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-block": partial(modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-mxfp4": partial(modelopt, "MXFP4_DEFAULT_CFG"),
    "modelopt-int4-awq": partial(modelopt, "INT4_AWQ_CFG"),
    "modelopt-int8-smoothquant": partial(modelopt, "INT8_SMOOTHQUANT_CFG"),
}
OF_OTHER_FAMILIES = {
    "qwen3_next-fp8": partial(transformers_fp8, LLAMA | DELTA_RULE | EXPERTS | {"family": "qwen3_next"}),
    "minimax_m2-fp8": partial(transformers_fp8, LLAMA | {"family": "minimax_m2"}),
    "qwen3_5_moe-nvfp4": partial(
        compressed_tensors, "NVFP4A16", LLAMA | DELTA_RULE | EXPERTS | {"family": "qwen3_5_moe"}
    ),
    "qwen3_5-modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG", sizes=LLAMA | DELTA_RULE | {"family": "qwen3_5"}),
    "gemma4-modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG", sizes=LLAMA | GEMMA4),
}
"""Each family's published forms."""

if __name__ == "__main__":
    every_kind = FORMATS | OF_OTHER_FAMILIES
    for kind in sys.argv[2:] or every_kind:
        every_kind[kind](Path(sys.argv[1], f"{kind}-twin"), Path(sys.argv[1], kind))
