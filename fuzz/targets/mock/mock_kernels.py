"""The mock target's correct kernels. Float values are float64 arrays, whatever their type."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Json = dict[str, Any]
Array = np.ndarray[Any, Any]
STORAGE_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": np.uint16, "i32": np.int32}


@dataclass
class Step:
    """The node at `index` of `nodes`, with the `values` of all earlier nodes."""

    nodes: list[Json]
    index: int
    values: list[Array]

    @property
    def node(self) -> Json:
        return self.nodes[self.index]

    @property
    def inputs(self) -> list[Array]:
        return [self.values[source] for source in self.node["in"]]


def encode(values: Array, type_name: str) -> Array:
    """Rounds `values` to f32 and then to `type_name`, and returns the stored representation."""
    if type_name == "i32":
        return values.astype(np.int32)
    single = values.astype(np.float32)
    if type_name != "bf16":
        return single.astype(STORAGE_TYPES[type_name])
    bits = single.view(np.uint32).astype(np.int64)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(single), 0x7FC0, rounded).astype(np.uint16)


def decode(stored: Array, type_name: str) -> Array:
    if type_name == "bf16":
        stored = np.asarray(stored.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return stored.astype(np.int64 if type_name == "i32" else np.float64)


def round_to(values: Array, type_name: str) -> Array:
    return decode(encode(values, type_name), type_name)


def check_indices(indices: Array, count: int) -> Array:
    """The mock does not declare `wild_indices`, so an index outside [0, `count`) is an error."""
    if ((indices < 0) | (indices >= count)).any():
        raise IndexError("an index is out of range")
    return indices


def compute_silu(x: Array) -> Any:
    return x / (1 + np.exp(-x))


def compute_gelu_tanh(x: Array) -> Any:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def compute_gelu_erf(x: Array) -> Any:
    return x / 2 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2)))


def compute_softmax(scores: Array) -> Any:
    terms = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return terms / terms.sum(-1, keepdims=True)


def compute_dot(left: Array, right: Array) -> Any:
    """Accumulates in f32, so that the results have real rounding errors."""
    return (left.astype(np.float32) @ right.astype(np.float32)).astype(np.float64)


def compute_inverse_rms(x: Array, epsilon: float) -> Any:
    mean_square = (x * x).sum(-1, keepdims=True) / max(x.shape[-1], 1)
    return 1 / np.sqrt(mean_square + float(np.float32(epsilon)))


def compute_rms_norm(x: Array, weight: Array, epsilon: float) -> Any:
    return x * compute_inverse_rms(x, epsilon) * weight


def compute_layer_norm(x: Array, weight: Array, bias: Array, epsilon: float) -> Any:
    mean = x.sum(-1, keepdims=True) / max(x.shape[-1], 1)
    return compute_rms_norm(x - mean, weight, epsilon) + bias


def compute_rope(x: Array, cos_sin: Array, pairing: str) -> Array:
    pairs = np.arange(cos_sin.shape[1])
    is_adjacent = pairing == "adjacent"
    first, second = (2 * pairs, 2 * pairs + 1) if is_adjacent else (pairs, pairs + len(pairs))
    cos, sin = cos_sin[:, None, :, 0], cos_sin[:, None, :, 1]
    result = x.copy()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def compute_cache_write(cache: Array, rows: Array, slots: Array) -> Array:
    result = cache.copy()
    page_count, _, page_size, _ = cache.shape
    for row, slot in zip(rows, check_indices(slots, page_count * page_size), strict=True):
        result[slot // page_size, :, slot % page_size] = row
    return result


def compute_attention(step: Step) -> Array:
    queries, keys, values, tables, ranges = step.inputs
    page_count, kv_head_count, page_size, head_dim = keys.shape
    check_indices(tables, page_count)
    check_indices(ranges[:, 0], tables.shape[0])
    check_indices(ranges[:, 1:], tables.shape[1] * page_size + 1)
    result = np.zeros(queries.shape)
    for token, (sequence, first, end) in enumerate(ranges):
        if end <= first or result.size == 0:
            continue
        positions = np.arange(first, end)
        rows = tables[sequence, positions // page_size], slice(None), positions % page_size
        grouped_queries = queries[token].reshape(kv_head_count, -1, head_dim)
        scores = np.einsum("kgd,pkd->kgp", grouped_queries, keys[rows])
        weights = compute_softmax(scores * float(np.float32(step.node["scale"])))
        result[token] = np.einsum("kgp,pkd->kgd", weights, values[rows]).reshape(-1, head_dim)
    return result


def read_stored_leaf(node: Json) -> Array:
    stored = np.frombuffer(bytes.fromhex(node["data"]), STORAGE_TYPES[node["type"]])
    return stored.reshape(node["shape"])


def read_leaf(step: Step) -> Array:
    return decode(read_stored_leaf(step.node), step.node["type"])


def encode_output(step: Step, result: Array) -> bytes:
    """Returns the bytes of `result`. A cache keeps its NaN payloads, which float64 would change."""
    node = step.node
    stored = encode(result, node["type"])
    if node["op"] == "cache_write":
        while node["in"]:
            node = step.nodes[node["in"][0]]
        initial = read_stored_leaf(node)
        stored = np.where(
            np.isnan(result) & np.isnan(decode(initial, node["type"])), initial, stored
        )
    return stored.tobytes()


def compute_slice(step: Step) -> Any:
    bounds = zip(step.node["start"], step.node["shape"], strict=True)
    return step.inputs[0][tuple(slice(start, start + extent) for start, extent in bounds)]


def compute_gather(table: Array, ids: Array) -> Any:
    return table[check_indices(ids, len(table))]


def bind_inputs(kernel: Callable[..., Any], *attribute_names: str) -> Callable[[Step], Any]:
    """Returns a function that calls `kernel` with a step's inputs and then its named attributes."""
    return lambda step: kernel(*step.inputs, *(step.node[name] for name in attribute_names))


KERNELS: dict[str, Callable[[Step], Any]] = {
    "input": read_leaf,
    "weights": read_leaf,
    "state": read_leaf,
    "permute": bind_inputs(np.transpose, "axes"),
    "slice": compute_slice,
    "reshape": bind_inputs(np.reshape, "shape"),
    "cast": bind_inputs(np.copy),
    "add": bind_inputs(np.add),
    "mul": bind_inputs(np.multiply),
    "silu": bind_inputs(compute_silu),
    "gelu_tanh": bind_inputs(compute_gelu_tanh),
    "gelu_erf": bind_inputs(compute_gelu_erf),
    "softmax": bind_inputs(compute_softmax),
    "dot": bind_inputs(compute_dot),
    "rms_norm": bind_inputs(compute_rms_norm, "epsilon"),
    "layer_norm": bind_inputs(compute_layer_norm, "epsilon"),
    "rope": bind_inputs(compute_rope, "pairing"),
    "gather": bind_inputs(compute_gather),
    "linear": bind_inputs(lambda rows, weights: compute_dot(rows, weights.T)),
    "cache_write": bind_inputs(compute_cache_write),
    "attention": compute_attention,
}
