"""Lowers rope, cache_write and both attentions.

ggml takes these ops' indices and angles in other forms, so the host converts them.
"""

import cmath
import collections
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ggml_binding import FLOAT_TYPES
from ggml_builder import Builder, Tensor, get_strides, pad_extents, replace_axis
from protocol import AdapterLimitError, Json

MAX_ROPE_TOKEN_COUNT = 4096
# The contract's `rotation_error` is derived for angles of up to this many times pi.
MAX_TOKENS_PER_ROTATION = 256
# In radians: how far a table may be from multiples of its second row, and still take one call.
MAX_ANGLE_DEVIATION = 2**-14
F16_MINUS_INFINITY = b"\x00\xfc"
# The limit for the tensors that replace a page table, which may be far larger than the case's own.
MAX_EXPANDED_VALUES = 2**26


class PageSpan(NamedTuple):
    """Consecutive positions in one page of a cache."""

    page: int
    occurrence: int  # The number of earlier spans of this page in the same range.
    first: int
    length: int


def emit_rotation(
    builder: Builder, node: Json, x: Tensor, positions: Sequence[int], angles: list[float]
) -> Tensor:
    """Rotates pair i of each token by its position times angles[i]."""
    # With a base of 1, a pair's frequency is the reciprocal of its factor.
    factors = [1 / angle if abs(angle) > 1e-30 else 1e30 for angle in angles]
    operands = builder.emit_constant("i32", positions), builder.emit_constant("f32", factors)
    mode = "GGML_ROPE_TYPE_NEOX" if node["pairing"] == "halves" else 0
    no_scaling = (0, 1.0, 1.0, 0.0, 1.0, 0.0, 0.0)
    return builder.emit_same_shape("rope_ext", x, *operands, 2 * len(angles), mode, *no_scaling)


def emit_token_rotations(
    builder: Builder, node: Json, x: Tensor, angles: list[list[float]]
) -> Tensor:
    """Rotates pair i of each token by angles[token][i]."""
    token_count = len(angles)
    if token_count == 1:
        return emit_rotation(builder, node, x, [1], angles[0])
    if token_count <= MAX_TOKENS_PER_ROTATION and all(
        abs(math.remainder(angle - token * frequency, math.tau)) < MAX_ANGLE_DEVIATION
        for token, row in enumerate(angles)
        for angle, frequency in zip(row, angles[1], strict=True)
    ):
        return emit_rotation(builder, node, x, range(token_count), angles[1])
    halves = []
    for first, end in itertools.pairwise((0, token_count // 2, token_count)):
        half = builder.emit_slice(x, (0, 0, first), replace_axis(x.extents, 2, end - first))
        halves.append(emit_token_rotations(builder, node, half, angles[first:end]))
    return builder.emit_concat(halves, 2)


def emit_rope(builder: Builder, node: Json, x: Tensor, cos_sin: Sequence[float]) -> Tensor:
    """Multiplies by the magnitudes of `cos_sin`, and has ggml_rope_ext rotate by its angles."""
    head_dim, _, token_count, _ = x.extents
    if token_count > MAX_ROPE_TOKEN_COUNT:
        raise AdapterLimitError(f"rope is lowered for at most {MAX_ROPE_TOKEN_COUNT} tokens")
    entries = list(map(complex, cos_sin[::2], cos_sin[1::2]))
    pair_count = len(entries) // token_count
    rows = [entries[start : start + pair_count] for start in range(0, len(entries), pair_count)]
    angles = [list(map(cmath.phase, row)) for row in rows]
    magnitudes: list[float] = []
    for row in rows:
        paired = row * 2 if node["pairing"] == "halves" else [entry for entry in row for _ in "ab"]
        magnitudes += [*map(abs, paired), *[1.0] * (head_dim - len(paired))]

    def emit_product(operand: Tensor, factors: Iterable[float]) -> Tensor:
        constant = builder.emit_constant("f32", factors, head_dim, 1, token_count)
        return builder.emit_binary("mul", operand, constant)

    def emit_scaled_rotation(operand: Tensor, max_output_factor: float) -> Tensor:
        """Splits each magnitude into a factor before the rotation and one after it."""
        input_factors = [
            max(min(magnitude, 1), magnitude / max_output_factor, 2**-100)
            for magnitude in magnitudes
        ]
        rotated = emit_token_rotations(builder, node, emit_product(operand, input_factors), angles)
        return emit_product(rotated, map(operator.truediv, magnitudes, input_factors))

    if all(magnitude <= 2 for magnitude in magnitudes):
        return emit_scaled_rotation(x, 2)
    # A large factor before the rotation overflows with large values, and after it amplifies the
    # rounding of subnormal ones. So the two parts of x are rotated separately.
    small = builder.emit_same_shape("clamp", builder.emit_same_shape("cont", x), -1.0, 1.0)
    large = builder.emit_binary("sub", x, small)
    return builder.emit_binary(
        "add", emit_scaled_rotation(small, 2), emit_scaled_rotation(large, 2**120)
    )


def emit_cache_write(builder: Builder, cache: Tensor, rows: Tensor, slots: Sequence[int]) -> Tensor:
    head_dim, page_size, head_count, _ = cache.extents
    # ggml_set_rows requires distinct destinations, so only a slot's last source is kept.
    sources = {
        (slot // page_size * head_count + head) * page_size + slot % page_size: source
        for source, (slot, head) in enumerate(itertools.product(slots, range(head_count)))
    }
    rows = builder.emit_reshape(rows, head_dim, len(slots) * head_count)
    if len(sources) < rows.extents[1]:
        rows = builder.emit_get_rows(rows, builder.emit_constant("i32", sources.values()))
    matrix = builder.emit_reshape(cache, head_dim, math.prod(cache.extents[1:]))
    written = builder.emit_same_shape(
        "set_rows", matrix, rows, builder.emit_constant("i32", sources)
    )
    return builder.emit_reshape(written, *cache.extents)


def emit_flash_attention(
    builder: Builder, node: Json, operands: list[Tensor], mask: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """The operands are [head_dim, position, head, batch]; the result has heads before positions."""
    queries, keys, values = map(builder.ensure_contiguous_rows, operands)
    queries = builder.ensure_type(queries, "f32")
    # ggml requires the queries' rows to be a multiple of 16 bytes apart.
    if any(stride % 4 for stride in get_strides(queries)[1:]):
        padding = -queries.extents[0] % 4
        extents = replace_axis(queries.extents, 0, queries.extents[0] + padding)
        padded = builder.emit_tensor(
            "pad", "f32", extents, builder.materialize(queries), padding, 0, 0, 0
        )
        queries = builder.emit_slice(padded, (), queries.extents)
    _, query_count, head_count, batch = queries.extents
    keys, values = (builder.emit_broadcast(x, (*x.extents[:3], batch)) for x in (keys, values))
    extents = (values.extents[0], head_count, query_count, batch)
    arguments = (mask or "NULL", float(node["scale"]), 0.0, float(node.get("softcap", 0)))
    result = builder.emit_tensor(
        "flash_attn_ext", "f32", extents, queries, keys, values, *arguments
    )
    builder.emit_call("require_f32_sums", result)
    if sinks:
        builder.emit_call("set_attention_sinks", result, builder.ensure_contiguous(sinks))
    return result


def emit_unfused_attention(
    builder: Builder, node: Json, operands: list[Tensor], mask: Tensor, sinks: Tensor | None
) -> Tensor:
    """llama.cpp's attention without flash attention, which takes only a mask of f16."""
    queries, keys, values = (builder.ensure_type(operand, "f32") for operand in operands)
    scores = builder.emit_matmul(keys, queries)
    scale, softcap = float(node["scale"]), float(node.get("softcap", 0))
    if softcap > 0:
        scores = builder.emit_same_shape(
            "tanh", builder.emit_same_shape("scale", scores, scale / softcap)
        )
        scale = softcap
    weights = builder.emit_same_shape(
        "soft_max_ext", scores, builder.ensure_type(mask, "f32"), scale, 0.0
    )
    if sinks:
        builder.emit_call("ggml_soft_max_add_sinks", weights, builder.ensure_contiguous(sinks))
    return builder.emit_matmul(builder.swap_axes(values, 0, 1), weights)


def emit_dense_attention(builder: Builder, node: Json, inputs: list[Tensor]) -> Tensor:
    operands = inputs[:3]
    mask = inputs[3] if len(inputs) > 3 else None
    sinks = inputs[4] if len(inputs) > 4 else None
    if mask:
        extents = (operands[1].extents[1], operands[0].extents[1], *mask.extents[2:])
        mask = builder.ensure_contiguous(builder.emit_broadcast(mask, extents))
    if mask and mask.type != "f16":
        result = emit_unfused_attention(builder, node, operands, mask, sinks)
    else:
        result = builder.swap_axes(emit_flash_attention(builder, node, operands, mask, sinks), 1, 2)
    return builder.ensure_type(result, node["type"])


def emit_page_sequence(builder: Builder, cache: Tensor, pages: Tensor | None) -> Tensor:
    """Returns `pages` of `cache`, by default all, as [head_dim, position, head]."""
    head_dim, page_size, head_count, page_count = cache.extents
    if pages:
        table = builder.emit_reshape(cache, head_dim * page_size * head_count, page_count)
        rows = builder.emit_get_rows(table, pages)
        # Quantizing again would change the values.
        rows = builder.ensure_type(rows, cache.type if cache.type in FLOAT_TYPES else "f32")
        page_count = pages.extents[0]
        cache = builder.emit_reshape(rows, head_dim, page_size, head_count, page_count)
    if page_count == 1:
        return cache
    return builder.emit_reshape(
        builder.swap_axes(cache, 2, 3), head_dim, page_size * page_count, head_count
    )


def split_range(
    pages: Sequence[int], page_size: int, position: int, end: int
) -> Iterator[PageSpan]:
    """Yields the parts of the positions [`position`, `end`) of a sequence that has `pages`."""
    occurrence_counts: collections.Counter[int] = collections.Counter()
    while position < end:
        entry, first = divmod(position, page_size)
        page, length = pages[entry], min(page_size - first, end - position)
        yield PageSpan(page, occurrence_counts[page], first, length)
        occurrence_counts[page] += 1
        position += length


def emit_paged_attention(
    builder: Builder, node: Json, inputs: list[Tensor], tables: Sequence[int], ranges: Sequence[int]
) -> Tensor:
    """One flash attention over the whole cache, with a mask that selects each token's range."""
    head_dim, page_size, head_count, page_count = inputs[1].extents
    entry_count, token_count = inputs[3].extents[0], len(ranges) // 3
    sequences = [
        tables[start : start + entry_count] for start in range(0, len(tables), entry_count)
    ]
    spans_by_token = [
        list(split_range(sequences[sequence], page_size, first, end))
        for sequence, first, end in zip(ranges[::3], ranges[1::3], ranges[2::3], strict=True)
    ]
    # A mask cannot select a page twice, so each further occurrence in a range reads a copy.
    index_by_copy = {(page, 0): page for page in range(page_count)}
    for span in itertools.chain.from_iterable(spans_by_token):
        index_by_copy.setdefault((span.page, span.occurrence), len(index_by_copy))
    position_count = page_size * len(index_by_copy)
    has_copies = len(index_by_copy) > page_count
    if position_count * max(token_count, has_copies * head_count * head_dim) > MAX_EXPANDED_VALUES:
        raise AdapterLimitError(
            f"attention needs a mask or copies of pages of over {MAX_EXPANDED_VALUES} values"
        )

    mask = bytearray(F16_MINUS_INFINITY * (token_count * position_count))
    for token, spans in enumerate(spans_by_token):
        for page, occurrence, first, length in spans:
            start = token * position_count + index_by_copy[page, occurrence] * page_size + first
            mask[2 * start : 2 * (start + length)] = bytes(2 * length)

    page_ids = (page for page, _ in index_by_copy)
    pages = builder.emit_constant("i32", page_ids) if has_copies else None
    caches = [emit_page_sequence(builder, cache, pages) for cache in inputs[1:3]]
    return emit_flash_attention(
        builder,
        node,
        [builder.swap_axes(inputs[0], 1, 2), *caches],
        builder.emit_leaf("f16", pad_extents(position_count, token_count), memoryview(mask)),
        inputs[5] if len(inputs) > 5 else None,
    )
