"""Small models with random weights, as Hugging Face directories and as GGUF files."""

import json
import math
import string
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import safetensors.torch
import tokenizers
import torch
import transformers
from gguf_tensors import convert_parameters
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

VOCABULARY_SIZE = 320
WINDOW = 16
# Every row length is a multiple of the largest block size.
SHAPE = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
DECODER = {"num_key_value_heads": 2, "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2}
GGUF_ARCHITECTURES = {
    "mistral": "llama",
    "gemma3_text": "gemma3",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "nomic_bert": "nomic-bert",
}


@dataclass(frozen=True)
class Variant:
    name: str
    model_type: str
    config: dict[str, Any] = field(default_factory=dict)
    every_format: bool = False
    has_gguf: bool = True

    @property
    def is_encoder(self) -> bool:
        return self.model_type.endswith("bert")

    @property
    def has_experts(self) -> bool:
        return "num_experts_per_tok" in self.config


def make_rope(kind: str, base: float, **scaling: Any) -> dict[str, Any]:
    return {"rope_type": kind, "rope_theta": base, **scaling}


LLAMA3_ROPE = make_rope(
    "llama3",
    5e5,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
YARN_ROPE = make_rope("yarn", 1e4, factor=4.0, original_max_position_embeddings=64)
GEMMA3 = {
    "num_hidden_layers": 6,
    "head_dim": 128,
    "query_pre_attn_scalar": 128,
    "rms_norm_eps": 1e-6,
    "sliding_window": WINDOW,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "full_attention": make_rope("linear", 1e6, factor=8.0),
        "sliding_attention": make_rope("default", 2e4),
    },
}
VISION_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 64}
QWEN3_MOE = EXPERTS | {"moe_intermediate_size": 256, "num_experts_per_tok": 3}
GPT_OSS = EXPERTS | {"sliding_window": WINDOW}
# The caps are far below the published ones, which random weights would not reach.
GEMMA2 = {
    "head_dim": 128,
    "query_pre_attn_scalar": 128,
    "sliding_window": WINDOW,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
}


def make_longrope(original_length: int) -> dict[str, Any]:
    """Returns Phi-3's settings for LongRoPE over 48 of a head's 64 values."""
    factors = {
        "short_factor": [1 + pair / 16 for pair in range(24)],
        "long_factor": [1.0 + pair for pair in range(24)],
    }
    return {
        "pad_token_id": 0,
        "max_position_embeddings": 1024,
        "original_max_position_embeddings": original_length,
        "rope_parameters": make_rope("longrope", 1e4, partial_rotary_factor=0.75, **factors),
    }


VARIANTS = [
    Variant("llama2", "llama", {"num_key_value_heads": 4}),
    Variant("llama-linear", "llama", {"rope_parameters": make_rope("linear", 1e4, factor=4.0)}),
    Variant("llama-yarn", "llama", {"rope_parameters": YARN_ROPE}),
    Variant("llama3", "llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}, True),
    # GGUF has no window for these two.
    Variant("mistral", "mistral", {"sliding_window": WINDOW}, has_gguf=False),
    Variant(
        "qwen2-window",
        "qwen2",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
        has_gguf=False,
    ),
    Variant("qwen2", "qwen2", {"rope_parameters": make_rope("default", 1e6)}, True),
    Variant(
        "qwen3", "qwen3", {"rope_parameters": make_rope("default", 1e6), "head_dim": 128}, True
    ),
    Variant("qwen3-yarn", "qwen3", {"rope_parameters": YARN_ROPE, "head_dim": 64}),
    Variant("gemma3", "gemma3_text", GEMMA3, True),
    Variant("gemma3-vision", "gemma3", GEMMA3, has_gguf=False),
    Variant("bert", "bert", {}, True),
    Variant("mixtral", "mixtral", EXPERTS, True),
    Variant("mixtral-window", "mixtral", EXPERTS | {"sliding_window": WINDOW}, has_gguf=False),
    Variant("qwen3-moe", "qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}, True),
    Variant("qwen3-moe-unnormalized", "qwen3_moe", QWEN3_MOE, has_gguf=False),
    Variant("gpt-oss", "gpt_oss", GPT_OSS | {"rope_parameters": YARN_ROPE}, True),
    # llama.cpp always truncates YaRN's range, which gpt-oss's default does not.
    Variant("gpt-oss-untruncated", "gpt_oss", GPT_OSS | {"swiglu_limit": 2.0}, has_gguf=False),
    Variant("gemma2", "gemma2", GEMMA2, True),
    Variant("phi3", "phi3", {"pad_token_id": 0}, True),
    Variant("phi3-window", "phi3", {"pad_token_id": 0, "sliding_window": WINDOW}, has_gguf=False),
    Variant("phi3-short-factors", "phi3", make_longrope(256)),
    Variant("phi3-long-factors", "phi3", make_longrope(64)),
    Variant("nomic-bert", "nomic_bert", {}, True),
]


def make_model(variant: Variant) -> Any:
    """Returns a model whose matrices preserve magnitudes, so attention is far from uniform."""
    settings = SHAPE | ({} if variant.is_encoder else DECODER) | variant.config
    if variant.model_type == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION_TOWER}
    config = transformers.AutoConfig.for_model(variant.model_type, **settings)
    model_class = (
        transformers.AutoModel if variant.is_encoder else transformers.AutoModelForCausalLM
    )
    model = model_class.from_config(config, attn_implementation="eager").eval()
    torch.manual_seed(1)
    with torch.no_grad():
        for name, weights in model.named_parameters():
            if name.endswith("experts.gate_up_proj") and variant.model_type == "gpt_oss":
                # Transposed, and large enough for 2% of the results to be clamped.
                weights.normal_(std=3 * weights.shape[1] ** -0.5)
            elif name.endswith("experts.down_proj") and variant.model_type == "gpt_oss":
                weights.normal_(std=weights.shape[1] ** -0.5 / 9)
            elif weights.ndim == 3:
                weights.normal_(std=weights.shape[2] ** -0.5)
            elif weights.ndim == 2:
                weights.normal_(std=weights.shape[1] ** -0.5)
            else:
                is_norm_weight = name.endswith("weight") and "gemma" not in variant.model_type
                weights.normal_(mean=float(is_norm_weight), std=0.2)
    return model


def make_word_pieces(start: str, continuation: str) -> list[str]:
    letters = [mark + letter for mark in (start, continuation) for letter in string.ascii_lowercase]
    return pad_vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters])


def pad_vocabulary(pieces: list[str]) -> list[str]:
    return pieces + [f"[unused{index}]" for index in range(len(pieces), VOCABULARY_SIZE)]


def write_directory(model: Any, variant: Variant, directory: Path) -> None:
    model.save_pretrained(directory)
    if variant.is_encoder:
        ids = {piece: index for index, piece in enumerate(make_word_pieces("", "##"))}
        tokenizer = tokenizers.BertWordPieceTokenizer(ids)
    else:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        ids = {piece: index for index, piece in enumerate(alphabet)}
        tokenizer = tokenizers.ByteLevelBPETokenizer(ids, [])
    tokenizer.save(str(directory / "tokenizer.json"))


def convert_to_mxfp4(model: Any, directory: Path) -> None:
    """Gives gpt-oss random MXFP4 experts: packed in `directory`, and decoded in `model`."""
    tensors = safetensors.torch.load_file(directory / "model.safetensors")
    for name, weights in model.named_parameters():
        if weights.ndim != 3:
            continue
        shape = (weights.shape[0], weights.shape[2], weights.shape[1] // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        # The RMS of a code is about 3.
        exponent = 127 + round(math.log2(weights.detach().std() / 3))
        scales = torch.randint(exponent - 1, exponent + 1, shape, dtype=torch.uint8)
        weights.data.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        del tensors[name]
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    safetensors.torch.save_file(tensors, directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (directory / "config.json").write_text(json.dumps(config))


def convert_to_v4_config(directory: Path) -> None:
    """Rewrites config.json as transformers 4 wrote it, which is how most models are published."""
    path = directory / "config.json"
    root = json.loads(path.read_text())
    config = root.get("text_config", root)
    config.pop("layer_types", None)
    if parameters := config.pop("rope_parameters", None):
        if "sliding_attention" in parameters:
            config["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
            parameters = parameters["full_attention"]
        config["rope_theta"] = parameters.pop("rope_theta")
        config["rope_scaling"] = None if parameters["rope_type"] == "default" else parameters
    path.write_text(json.dumps(root))


def add_vocabulary(writer: Any, variant: Variant) -> None:
    kinds = gguf.TokenType
    if variant.is_encoder:
        writer.add_tokenizer_model("bert")
        writer.add_token_list(make_word_pieces("\u2581", ""))
        writer.add_token_types([kinds.CONTROL] * 5 + [kinds.NORMAL] * (VOCABULARY_SIZE - 5))
        writer.add_token_type_count(2)
        writer.add_pad_token_id(0)
        writer.add_unk_token_id(1)
        writer.add_bos_token_id(2)
        writer.add_sep_token_id(3)
        writer.add_mask_token_id(4)
        return
    raw_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        pad_vocabulary(["<unk>", "<s>", "</s>", *raw_bytes, "\u2581", *string.ascii_lowercase])
    )
    writer.add_add_space_prefix(not variant.model_type.startswith("gemma"))
    writer.add_token_scores([0.0] * VOCABULARY_SIZE)
    special = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256
    writer.add_token_types(special + [kinds.NORMAL] * (VOCABULARY_SIZE - len(special)))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def add_rope(writer: Any, model: Any, base_error: float) -> None:
    parameters = model.config.rope_parameters
    parameters = parameters.get("full_attention", parameters)
    writer.add_rope_freq_base(parameters["rope_theta"] * base_error)
    kind = parameters["rope_type"]
    if kind in ("linear", "yarn"):
        if writer.arch != "gptoss":
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(parameters["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(parameters["original_max_position_embeddings"])
    if kind == "longrope":
        writer.add_rope_dimension_count(2 * len(parameters["short_factor"]))
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for length in ("short", "long"):
            factors = torch.tensor(parameters[f"{length}_factor"])
            writer.add_tensor(f"rope_factors_{length}.weight", factors.numpy())
    if kind == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        unscaled = parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (unscaled / scaled).numpy())


def add_gemma3_rope(writer: Any, model: Any, base_error: float, for_ollama: bool) -> None:
    parameters = model.config.rope_parameters
    local_base = parameters["sliding_attention"]["rope_theta"] * base_error
    writer.add_sliding_window(WINDOW)
    if for_ollama:
        writer.add_float32("gemma3.rope.local.freq_base", local_base)
        writer.add_float32(
            "gemma3.rope.global.freq_base", parameters["full_attention"]["rope_theta"]
        )
        writer.add_tensor("v.post_layernorm.weight", torch.ones(8).numpy())
    else:
        writer.add_float32("gemma3.rope.freq_base_swa", local_base)
        add_rope(writer, model, base_error)


def add_optional_keys(writer: Any, variant: Variant, config: Any) -> None:
    if variant.has_experts:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        if writer.arch in ("qwen3moe", "gpt-oss"):
            size = getattr(config, "moe_intermediate_size", config.intermediate_size)
            writer.add_expert_feed_forward_length(size)
    if variant.model_type in ("gemma2", "gpt_oss"):
        writer.add_sliding_window(WINDOW)
    if variant.model_type == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def write_gguf(
    model: Any, variant: Variant, path: Path, base_error: float = 1, for_ollama: bool = False
) -> None:
    """Writes f32 weights. `base_error` multiplies every RoPE base."""
    config = model.config
    architecture = GGUF_ARCHITECTURES.get(variant.model_type, variant.model_type)
    if for_ollama and architecture == "gpt-oss":
        architecture = "gptoss"
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    if variant.is_encoder:
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_causal_attention(False)
        writer.add_pooling_type(gguf.PoolingType.MEAN)
        if architecture == "nomic-bert":
            add_rope(writer, model, base_error)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        if not (for_ollama and architecture == "gemma3"):
            writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        if "head_dim" in variant.config:
            writer.add_key_length(config.head_dim)
            writer.add_value_length(config.head_dim)
        if architecture == "gemma3":
            add_gemma3_rope(writer, model, base_error, for_ollama)
        else:
            add_rope(writer, model, base_error)
    add_vocabulary(writer, variant)
    add_optional_keys(writer, variant, config)
    for name, weights in convert_parameters(model, architecture).items():
        writer.add_tensor(name, weights.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
