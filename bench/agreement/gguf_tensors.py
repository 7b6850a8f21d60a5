"""The parameters of a transformers model under llama.cpp's names, and in its layouts."""

import re
from collections.abc import Iterator
from typing import Any

import gguf
import torch

NamedTensors = Iterator[tuple[str, torch.Tensor]]

# The names that the gguf package does not map, or maps for another architecture.
LAYER_NAMES = {
    "nomic-bert": {
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "attn_output_norm",
        "post_mlp_layernorm": "layer_output_norm",
    },
    "gpt-oss": {"post_attention_layernorm": "post_attention_norm", "mlp.router": "ffn_gate_inp"},
}
OLLAMA_GPT_OSS_NAMES = {
    "attn_output": "attn_out",
    "attn_sinks.weight": "attn_sinks",
    "post_attention_norm": "ffn_norm",
}


def split_experts(name: str, weights: torch.Tensor, is_gpt_oss: bool) -> NamedTensors:
    """Yields the GGUF tensors for the parameter `name` of a layer's experts."""
    suffix = "bias" if name.endswith("_bias") else "weight"
    if is_gpt_oss and suffix == "weight":
        weights = weights.transpose(1, 2)
    if name.startswith("down_proj"):
        yield f"ffn_down_exps.{suffix}", weights
        return
    gate, up = (weights[:, 0::2], weights[:, 1::2]) if is_gpt_oss else weights.chunk(2, dim=1)
    yield f"ffn_gate_exps.{suffix}", gate
    yield f"ffn_up_exps.{suffix}", up


def convert_parameter(
    name: str, weights: torch.Tensor, architecture: str, config: Any
) -> NamedTensors:
    if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        halves = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
        weights = halves.transpose(1, 2).reshape(weights.shape)
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        weights = weights + 1
    if match := re.fullmatch(r"(?:model\.)?layers\.(\d+)\.(.*)\.(\w+)", name):
        layer, module, leaf = match.groups()
        if module == "mlp.experts":
            for part, values in split_experts(leaf, weights, architecture == "gpt-oss"):
                yield f"blk.{layer}.{part}", values
            return
        if leaf == "sinks":
            yield f"blk.{layer}.attn_sinks.weight", weights
            return
        if role := LAYER_NAMES.get(architecture, {}).get(module):
            yield f"blk.{layer}.{role}.{leaf}", weights
            return
        name = "model." + name.removeprefix("model.")
    identifier = next(key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == architecture)
    names = gguf.get_tensor_name_map(identifier, config.num_hidden_layers)
    yield names.get_name(name, (".weight", ".bias")), weights


def convert_parameters(model: Any, architecture: str) -> dict[str, torch.Tensor]:
    """Returns the tensors of `model` for the GGUF architecture `architecture`."""
    is_from_ollama = architecture == "gptoss"
    tensors = {}
    for source, parameter in model.named_parameters():
        if source.startswith("pooler."):
            continue
        for name, weights in convert_parameter(
            source, parameter.detach(), "gpt-oss" if is_from_ollama else architecture, model.config
        ):
            for old, new in OLLAMA_GPT_OSS_NAMES.items() if is_from_ollama else []:
                name = name.replace(old, new)
            tensors[name] = weights.contiguous()
    for layer in range(model.config.num_hidden_layers if architecture == "nomic-bert" else 0):
        parts = [tensors.pop(f"blk.{layer}.attn_{part}.weight") for part in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.weight"] = torch.cat(parts)
    return tensors
