"""Converts between the protocol's tensors and PyTorch's."""

import python_reproducer
import torch
from protocol import Json
from torch_lowering import DTYPE_NAMES


def load_leaf(node: Json) -> torch.Tensor:
    dtype = getattr(torch, DTYPE_NAMES[node["type"]])
    if node["size"] == 0:
        return torch.empty(node["shape"], dtype=dtype)
    # The copy has its own storage, aligned as a user's tensor is.
    return torch.frombuffer(node["data"], dtype=dtype).reshape(node["shape"]).clone()


def get_bytes(tensor: torch.Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return bytes(flat.view(torch.uint8).numpy().data) if flat.numel() else b""


def format_leaf(node: Json) -> str:
    dtype = f"dtype=torch.{DTYPE_NAMES[node['type']]}"
    return python_reproducer.format_leaf(
        node,
        lambda: load_leaf(node).flatten().tolist(),
        f"torch.tensor({{}}, {dtype})",
        f"torch.frombuffer({{}}, {dtype})",
    )
