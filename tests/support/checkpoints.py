"""Small seeded checkpoints, made by transformers, and transformers' answers on them."""

import copy
import functools
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content == 'refuse' %}{{ raise_exception('no such turn') }}{% endif %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# No size here is a multiple of a tile or a vector, so that every edge is crossed.
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
WINDOW = 27
GEMMA3 = {
    # Two layers a page: one full table, and two window tables of which the last has a spare slot.
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")],
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 17,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 256}
QWEN3_MOE = {
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "norm_topk_prob": True,
}
DEEPSEEK_V3 = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "head_dim": 10,  # transformers' name for the rotary part
    "qk_rope_head_dim": 10,
    "qk_nope_head_dim": 14,
    "v_head_dim": 20,
    "kv_lora_rank": 42,
    "q_lora_rank": 30,
    "first_k_dense_replace": 1,
    "n_routed_experts": 15,
    "n_group": 5,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "n_shared_experts": 2,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
}
TOP_K = 23
# Many index heads, since with few a score is often exactly 0, and transformers breaks ties in no fixed way.
DEEPSEEK_V32 = DEEPSEEK_V3 | {"index_n_heads": 20, "index_head_dim": 18, "index_topk": TOP_K}
GLM_MOE_DSA = DEEPSEEK_V32 | {
    "indexer_types": ["full", "shared", "full"],
    "mlp_layer_types": ["sparse", "dense", "sparse"],
}
DELTA_RULE = {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("linear", "full", "linear", "full", "linear")],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
WITH_SHARED_EXPERT = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "shared_expert_intermediate_size": 52,
}
NEMOTRON_H = {
    "hybrid_override_pattern": "ME*M-*ME",
    "n_groups": 4,
    "mamba_num_heads": 12,
    "ssm_state_size": 20,
    "mamba_head_dim": 12,
    "chunk_size": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "moe_shared_expert_intermediate_size": 52,
    "routed_scaling_factor": 2.5,
}
GEMMA4 = {
    # A page has four window slots, so the second window layer's three go on in the next table.
    "num_hidden_layers": 5,
    "layer_types": GEMMA3["layer_types"],
    "sliding_window": WINDOW,
    "num_attention_heads": 12,
    "num_key_value_heads": 6,
    "num_global_key_value_heads": 2,
    "head_dim": 12,
    "global_head_dim": 24,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
FIVE_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
LAYERED = {
    "qwen3_5": ("Qwen3_5ForCausalLM", DELTA_RULE),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", DELTA_RULE | WITH_SHARED_EXPERT),
    "qwen3_next": ("Qwen3NextForCausalLM", DELTA_RULE | WITH_SHARED_EXPERT),
    "nemotron_h": ("NemotronHForCausalLM", NEMOTRON_H),
    "gemma4": ("Gemma4ForCausalLM", GEMMA4),
    "gemma4_moe": (
        "Gemma4ForCausalLM",
        GEMMA4 | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 44},
    ),
    "gpt_oss": ("GptOssForCausalLM", FIVE_EXPERTS | {"num_hidden_layers": 3, "sliding_window": WINDOW}),
    "minimax_m2": ("MiniMaxM2ForCausalLM", FIVE_EXPERTS | {"rotary_dim": 12}),
    "mixtral": ("MixtralForCausalLM", FIVE_EXPERTS),
}
"""`tests/slow/families` compares each of these with transformers."""
FAMILIES = LAYERED | {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"sliding_window": WINDOW}),
    "gemma3": ("Gemma3ForCausalLM", GEMMA3),
    "llama3": ("LlamaForCausalLM", {"rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", QWEN3_MOE),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DEEPSEEK_V3),
    "deepseek_v32": ("DeepseekV32ForCausalLM", DEEPSEEK_V32),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", GLM_MOE_DSA),
}


def byte_tokenizer():
    """One token a byte, so any character beyond ASCII spans several."""
    alphabet = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


LETTERS = byte_tokenizer().encode("abc").ids
FEW_LETTERS = {str(token): 12 for token in LETTERS}
"""A `logit_bias` with which a random model repeats itself, though not always."""


def make_checkpoint(folder, seed=0, shard_size="1GB", family="llama", **config):
    import transformers

    name, own = FAMILIES[family]
    architecture = getattr(transformers, name)
    torch.manual_seed(seed)
    model = architecture(architecture.config_class(**copy.deepcopy(TINY | own | config)))
    return save_checkpoint(model, folder, shard_size)


def save_checkpoint(model, folder, shard_size="1GB"):
    from transformers import PreTrainedTokenizerFast

    with torch.no_grad():
        # transformers starts biases at 0 and norms as plain ones, which would hide a kernel that ignored them.
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1:
                tensor += 0.2 * torch.randn_like(tensor)
            if name.endswith("_proj_bias"):  # These must be large, to reach gpt-oss's clamps.
                tensor += (4 if "gate_up" in name else 0.2) * torch.randn_like(tensor)
            if name.endswith("A_log"):  # As it starts, a recurrence would forget within a token or two.
                tensor.uniform_(-5, 0)
            if name.endswith("dt_bias"):
                tensor.normal_()
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="<|im_end|>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@functools.lru_cache(maxsize=2)
def reference_model(folder):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    takes_images = "text_config" in json.loads((folder / "config.json").read_text())
    kind = AutoModelForImageTextToText if takes_images else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32)


def reference_logprobs(folder, tokens):
    """[len(tokens), vocabulary]: row i is the distribution of the token after tokens[i]."""
    with torch.no_grad():
        return reference_model(folder)(torch.tensor([list(tokens)])).logits[0].log_softmax(-1)


def assert_matches_transformers(folder, prompt, result):
    """Of a greedy completion."""
    best = reference_logprobs(folder, prompt + result.ids)[len(prompt) - 1 : -1].max(-1)
    assert result.ids == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(result.logprobs), best.values, atol=1e-3, rtol=0)


def random_prompt(length, seed=0):
    generator = torch.Generator().manual_seed(seed * 100_003 + length)
    return torch.randint(len(SPECIAL_TOKENS), VOCAB_SIZE, (length,), generator=generator).tolist()
