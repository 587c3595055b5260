"""Check a folder of published config.json files, each named after its model.

    python -m tests.slow.families.configs FOLDER [--serve] [--seed N] [WORD ...]

Each gets `baton doctor`'s verdict as it is, and its pages' waste. With `--serve`, it is also shrunk in its sizes,
given random weights by transformers, and served against it. Those weights are wide, whatever the config says.
"""

import argparse
import io
import json
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch

from baton.cli.doctor import Doctor
from baton.cli.options import parse
from baton.engine.kv.layout import layout_for
from baton.engine.models import read_config
from tests.slow.families.scenes import Served
from tests.support.checkpoints import TOP_K, VOCAB_SIZE, WINDOW, save_checkpoint
from tests.support.models.pages import wasted_share
from tests.support.roles import Roles

_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 48,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "rotary_dim": 16,
    "sliding_window": WINDOW,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 32),
    **dict.fromkeys(["linear_num_key_heads", "n_groups"], 4),
    **dict.fromkeys(["linear_num_value_heads", "mamba_num_heads"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "ssm_state_size", "mamba_head_dim"], 16),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_head_dim", "index_head_dim"], 32),
    **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 16),
    "index_topk": TOP_K,
    "mrope_section": [2, 1, 1],
    "initializer_range": 0.1,
}
_VISION_SIZES = {
    **dict.fromkeys(["depth", "num_hidden_layers", "vt_num_hidden_layers"], 1),
    **dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads", "vt_num_attention_heads"], 2),
    **dict.fromkeys(
        ["hidden_size", "intermediate_size", "vt_hidden_size", "vt_intermediate_size", "mm_hidden_size"], 16
    ),
    **dict.fromkeys(["out_hidden_size", "text_hidden_size"], 64),
    "deepstack_visual_indexes": [],
}
_LAYERS = 7
"""This many reach every kind of layer in each config."""


def shrunk(raw):
    small = {key: _SIZES[key] if key in _SIZES and value else value for key, value in raw.items()}
    for key, value in raw.items():
        if key in ("text_config", "rope_parameters", "rope_scaling") and value:
            small[key] = shrunk(value)
        elif (
            key.endswith("_token_id")
            and value is not None
            and not key.startswith(("image", "video", "vision", "audio"))
        ):
            small[key] = 0 if key == "pad_token_id" else 2
        elif isinstance(value, list | str) and len(value) == raw.get("num_hidden_layers"):
            small[key] = value[:_LAYERS]
    if "num_hidden_layers" in raw:
        small["num_hidden_layers"] = _LAYERS
        small["initializer_range"] = _SIZES["initializer_range"]
    if "kv_lora_rank" in raw:
        small |= {"num_key_value_heads": small["num_attention_heads"]} | ({"head_dim": 16} if "head_dim" in raw else {})
    if "text_config" in raw:
        small["vision_config"] = (raw.get("vision_config") or {}) | _VISION_SIZES
    return small


def _without_quantization(raw):
    plain = {key: value for key, value in raw.items() if key not in ("quantization_config", "auto_map")}
    if plain.get("model_type") == "kimi_k2":
        plain["model_type"] = "deepseek_v3"  # transformers knows it only by its architecture's name.
    return plain | ({"text_config": _without_quantization(raw["text_config"])} if "text_config" in raw else {})


def _serve(published, root, seed):
    """Return the worst error. transformers names the tensors, and reads them back for the reference."""
    import transformers

    raw, reference, folder = (
        shrunk(json.loads((published / "config.json").read_text())),
        root / "reference",
        root / "model",
    )
    reference.mkdir()
    (reference / "config.json").write_text(json.dumps(_without_quantization(raw)))
    kind = transformers.AutoModelForImageTextToText if "text_config" in raw else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    save_checkpoint(
        kind.from_config(transformers.AutoConfig.from_pretrained(reference), dtype=torch.float32), reference
    )
    shutil.copytree(published, shutil.copytree(reference, folder), dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(raw))
    with Roles(folder, root, print_logs=False) as roles:
        served = Served(roles, folder, reference)
        served.check_everything()
    return served.worst


def _verdict(folder):
    with redirect_stdout(io.StringIO()) as printed:
        Doctor(parse(["doctor", str(folder), "--load-format=dummy", "--port=0", "--device=cpu"])).run()
    return next(line for line in printed.getvalue().splitlines() if line[6:].startswith("model"))


def _check(path, options):
    """Print what came of one config, and return whether it was accepted."""
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, path.stem)).mkdir()
        shutil.copy(path, folder / "config.json")
        if (beside := path.with_suffix(".hf_quant_config.json")).exists():
            shutil.copy(beside, folder / "hf_quant_config.json")
        verdict = _verdict(folder)
        if not verdict.startswith("ok"):
            print(f"{path.stem}: {verdict[:100]}", flush=True)
            return False
        config = read_config(folder / "config.json")
        layout = layout_for(config, config.context, 16, torch.bfloat16, False)
        found = f"{config.family}, {config.parameters / 1e9:.1f}B, {config.weight_bytes(1, 2) / 1e9:.1f} GB"
        found += f", pages waste {wasted_share(config, layout):.1%}"
        found += f", within {_serve(folder, Path(root), options.seed):.0e} of transformers" if options.serve else ""
        print(f"{path.stem}: ok, {found}", flush=True)
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--serve", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="try another if two experts or index keys tie")
    options = parser.parse_intermixed_args()
    paths = [path for path in sorted(options.folder.glob("*.json")) if not path.stem.endswith(".hf_quant_config")]
    accepted = [_check(path, options) for path in paths if any(word in path.stem for word in options.words)]
    print(f"{sum(accepted)} of {len(accepted)} accepted")
    return 0 if any(accepted) else 1


if __name__ == "__main__":
    sys.exit(main())
