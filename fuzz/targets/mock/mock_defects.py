"""The mock target's injectable defects. Each maps a step and its correct result to a wrong one."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mock_kernels import (
    KERNELS,
    Array,
    Step,
    compute_dot,
    compute_gelu_tanh,
    compute_inverse_rms,
    compute_rms_norm,
    compute_silu,
    compute_softmax,
    round_to,
)

Corruption = Callable[[Step, Array], Any]


class Defect(NamedTuple):
    op: str
    corrupt: Corruption


class Fusion(NamedTuple):
    """A consumer node, and an input of it that is not an output and so is fused into it."""

    consumer: Step
    producer: Step
    input_index: int  # Of the producer among the consumer's inputs.
    result: Array  # The consumer's correct result.

    @property
    def other_input(self) -> Array:
        return self.consumer.inputs[1 - self.input_index]

    def recompute(self, producer_value: Array) -> Any:
        """Returns the consumer's result if the producer had yielded `producer_value`."""
        values = list(self.consumer.values)
        values[self.producer.index] = np.reshape(producer_value, self.producer.node["shape"])
        step = Step(self.consumer.nodes, self.consumer.index, values)
        return KERNELS[step.node["op"]](step)


def make_fused_defect(producer_op: str, op: str, corrupt: Callable[[Fusion], Any]) -> Defect:
    def corrupt_if_fused(step: Step, result: Array) -> Any:
        for input_index, source in enumerate(step.node["in"]):
            producer = Step(step.nodes, source, step.values)
            if producer.node["op"] == producer_op and not producer.node.get("output"):
                return corrupt(Fusion(step, producer, input_index, result))
        return result

    return Defect(op, corrupt_if_fused)


def get_tail_mask(values: Array, tile_size: int) -> Any:
    """Marks the columns of a partial last tile, if there is at least one complete tile."""
    column_count = values.shape[-1] if values.ndim else 0
    if column_count < tile_size:
        return False
    return np.arange(column_count) >= column_count - column_count % tile_size


def repeat_first_row(values: Array) -> Array:
    return np.broadcast_to(values[..., :1, :], values.shape) if values.ndim > 1 else values


def truncate_to_tf32(values: Array) -> Array:
    bits = values.astype(np.float32).view(np.uint32)
    return np.asarray(bits & np.uint32(0xFFFFE000)).view(np.float32).astype(np.float64)


def abort_process(step: Step, _: Array) -> None:
    print(f"mock.c:7: MOCK_ASSERT({step.node['op']}_is_supported) failed", file=sys.stderr)
    os.abort()


def raise_error(step: Step, _: Array) -> None:
    raise RuntimeError(f"the {step.node['op']} kernel failed to launch")


# These apply to any op, as OP:KIND.
GENERIC_CORRUPTIONS: dict[str, Corruption] = {
    "zeros": lambda _, result: np.zeros_like(result),
    "negate": lambda _, result: -result,
    "ulp": lambda _, result: np.nextafter(result.astype(np.float32), np.float32(np.inf)),
    "percent": lambda _, result: result * 1.01,
    "nan": lambda _, result: result * np.nan,
    "rank-4": lambda _, result: result + 1 if result.ndim == 4 else result,
    "tail": lambda _, result: np.where(get_tail_mask(result, 16), 0, result),
    "first-row": lambda _, result: repeat_first_row(result),
    "abort": abort_process,
    "exit": lambda _step, _result: os._exit(3),
    "hang": lambda _step, _result: signal.pause(),
    "error": raise_error,
}


def drop_broadcast_operand(step: Step, result: Array) -> Any:
    left, right = step.inputs
    return result if right.shape == result.shape else np.broadcast_to(left, result.shape)


def drop_last_term(step: Step, result: Array) -> Any:
    left, right = step.inputs
    k = left.shape[-1]
    return compute_dot(left * (np.arange(k) < k - 1), right) if k > 8 else result


def skip_max_subtraction(step: Step, _: Array) -> Any:
    terms = np.exp(step.inputs[0].astype(np.float32))
    return terms / terms.sum(-1, keepdims=True)


def mishandle_masked_tile(step: Step, result: Array) -> Any:
    """An online softmax computes -inf - -inf if its first tile is entirely masked."""
    scores = step.inputs[0]
    is_masked = np.isneginf(scores[..., :32]).sum(-1, keepdims=True) == 32
    return np.where(is_masked, np.nan, result)


def truncate_long_ranges(step: Step, _: Array) -> Any:
    """Reads at most 16,384 positions of a range."""
    ranges = step.inputs[4].copy()
    ranges[:, 2] = np.minimum(ranges[:, 2], ranges[:, 1] + 16_384)
    values = list(step.values)
    values[step.node["in"][4]] = ranges
    return KERNELS["attention"](Step(step.nodes, step.index, values))


def ignore_square_transpose(fusion: Fusion) -> Any:
    (source,) = fusion.producer.inputs
    is_square = list(source.shape) == fusion.producer.node["shape"]
    return fusion.recompute(source) if is_square else fusion.result


def ignore_slice_offset(fusion: Fusion) -> Any:
    extents = fusion.producer.node["shape"]
    return fusion.recompute(fusion.producer.inputs[0][tuple(map(slice, extents))])


def drop_tail_bias(fusion: Fusion) -> Any:
    return fusion.result - get_tail_mask(fusion.result, 8) * fusion.other_input


def add_bias_per_split(fusion: Fusion) -> Any:
    is_split = fusion.producer.inputs[0].shape[-1] > 32
    return fusion.result + is_split * fusion.other_input


def round_producer_to(type_name: str) -> Callable[[Fusion], Any]:
    def corrupt(fusion: Fusion) -> Any:
        return fusion.recompute(round_to(fusion.consumer.inputs[fusion.input_index], type_name))

    return corrupt


def normalize_before_residual(fusion: Fusion) -> Any:
    rows, weight = fusion.consumer.inputs
    if fusion.input_index != 0:
        return fusion.result
    first_term = np.broadcast_to(fusion.producer.inputs[0], rows.shape)
    return rows * compute_inverse_rms(first_term, fusion.consumer.node["epsilon"]) * weight


def normalize_by_first_tile(fusion: Fusion) -> Any:
    weights = compute_softmax(fusion.producer.inputs[0])
    if weights.shape[-1] <= 16:
        return fusion.result
    return fusion.recompute(weights / weights[..., :16].sum(-1, keepdims=True))


def broadcast_first_mask_row(fusion: Fusion) -> Any:
    scores, mask = fusion.producer.inputs
    return fusion.recompute(scores + repeat_first_row(mask))


def drop_scale_sign(fusion: Fusion) -> Any:
    scores, scale = fusion.producer.inputs
    return fusion.recompute(scores * np.abs(scale))


def drop_fused_epsilon(fusion: Fusion) -> Any:
    rows, weight = fusion.producer.inputs
    return fusion.recompute(compute_rms_norm(rows, weight, 0))


def swap_gate_operands(fusion: Fusion) -> Any:
    return compute_silu(fusion.other_input) * fusion.producer.inputs[0]


def drop_last_residual_row(fusion: Fusion) -> Any:
    if fusion.result.ndim < 2 or fusion.result.shape[-2] < 2:
        return fusion.result
    is_last = np.arange(fusion.result.shape[-2]) == fusion.result.shape[-2] - 1
    return fusion.result - is_last[:, None] * fusion.other_input


# Name -> (producer op, consumer op, corruption).
FUSED_CORRUPTIONS: dict[str, tuple[str, str, Callable[[Fusion], Any]]] = {
    "transpose-dot-square": ("permute", "dot", ignore_square_transpose),
    "slice-dot-offset": ("slice", "dot", ignore_slice_offset),
    "dot-add-tail": ("dot", "add", drop_tail_bias),
    "dot-add-split-k": ("dot", "add", add_bias_per_split),
    "dot-add-f16": ("dot", "add", round_producer_to("f16")),
    "dot-gelu-tanh": ("dot", "gelu_erf", lambda f: compute_gelu_tanh(f.consumer.inputs[0])),
    "dot-dot-bf16": ("dot", "dot", round_producer_to("bf16")),
    "linear-add-last-row": ("linear", "add", drop_last_residual_row),
    "norm-mul-epsilon": ("rms_norm", "mul", drop_fused_epsilon),
    "add-norm-statistics": ("add", "rms_norm", normalize_before_residual),
    "silu-mul-swapped": ("silu", "mul", swap_gate_operands),
    "mul-add-bf16": ("mul", "add", round_producer_to("bf16")),
    "scale-softmax-sign": ("mul", "softmax", drop_scale_sign),
    "mask-softmax-row": ("add", "softmax", broadcast_first_mask_row),
    "softmax-dot-tile": ("softmax", "dot", normalize_by_first_tile),
    "nan": ("mul", "mul", lambda fusion: fusion.result * np.nan),
}

SPECIFIC_CORRUPTIONS: dict[str, Corruption] = {
    "add:broadcast": drop_broadcast_operand,
    "dot:last-term": drop_last_term,
    "dot:tf32": lambda step, _: compute_dot(*map(truncate_to_tf32, step.inputs)),
    "dot:batch": lambda _, result: result[::-1] if result.ndim > 2 else result,
    "rms_norm:epsilon": lambda step, _: compute_rms_norm(step.inputs[0], step.inputs[1], 0),
    "rms_norm:weight": lambda step, result: result * np.sign(step.inputs[1]),
    "softmax:no-max": skip_max_subtraction,
    "softmax:masked-tile": mishandle_masked_tile,
    "attention:long-range": truncate_long_ranges,
}

DEFECTS = {
    **{
        f"{op}:{kind}": Defect(op, corrupt)
        for op in KERNELS
        for kind, corrupt in GENERIC_CORRUPTIONS.items()
    },
    **{name: Defect(name.split(":")[0], corrupt) for name, corrupt in SPECIFIC_CORRUPTIONS.items()},
    **{f"fused:{name}": make_fused_defect(*entry) for name, entry in FUSED_CORRUPTIONS.items()},
}
