"""Llama and Mistral. Mistral adds only a sliding window, which the page layout takes care of."""

from baton.engine.models.family import GEMMA_KEYS, WINDOW_KEYS, Family
from baton.engine.models.layers import Attention, Decoder, Mlp, PreNormLayer
from baton.engine.models.loader import Loader

MISTRAL_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def _build(load: Loader) -> Decoder:
    def layer(index: int) -> PreNormLayer:
        mlp = Mlp(load, f"model.layers.{index}.mlp")
        return PreNormLayer(load, index, Attention(load, index), mlp)

    return Decoder(load, layer)


FAMILIES = (
    Family("llama", ("llama",), ("LlamaForCausalLM",), _build, ignored=WINDOW_KEYS + GEMMA_KEYS),
    Family(
        "mistral",
        ("mistral", "ministral"),
        ("MistralForCausalLM", "MinistralForCausalLM", "Mistral3ForConditionalGeneration"),
        _build,
        defaults=MISTRAL_DEFAULTS | {"sliding_window": 4096},
        ignored=("attention_bias", "mlp_bias", *GEMMA_KEYS),
    ),
)
