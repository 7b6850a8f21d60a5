"""A GGUF file's weights in transformers, as the gguf package decodes them."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray


def decode_tensor(tensor: Any) -> NDArray[np.float32]:
    return np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)


def load_weights(model: Any, path: Path) -> None:
    """Replaces the weights of a model of Llama's architecture."""
    config = model.config
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = torch.from_numpy(
            decode_tensor(tensors[names.get_name(name, (".weight", ".bias"))])
        )
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            pairs = weights.reshape(-1, config.head_dim // 2, 2, config.hidden_size)
            weights = pairs.transpose(1, 2).reshape(weights.shape)
        parameter.data.copy_(weights)
