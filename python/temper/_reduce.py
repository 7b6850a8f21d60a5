"""Shrinks a failing call. It slices the actual arrays, so the values that matter are kept."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from temper._arrays import Array, is_float
from temper._generate import Axes, Call

MAX_ZEROED_CHUNK_COUNT = 64


def list_axis_groups(call: Call) -> list[Axes]:
    """Returns groups of axes of one extent, which a shape rule may require to stay equal."""
    if call.named_axes is not None:
        return call.named_axes
    by_extent: dict[int, Axes] = {}
    for position, array in enumerate(call.inputs):
        for axis, extent in enumerate(array.shape):
            by_extent.setdefault(extent, []).append((position, axis))
    return [
        list(group)
        for extent, axes in sorted(by_extent.items(), reverse=True)
        for size in sorted({1, 2, 3, len(axes)}, reverse=True)
        for group in itertools.combinations(axes, size)
        if extent > 1
    ]


def propose_smaller_shapes(call: Call) -> Iterator[list[Array]]:
    for group in list_axis_groups(call):
        extent = call.inputs[group[0][0]].shape[group[0][1]]
        lengths = [extent - (extent >> shift) for shift in range(1, extent.bit_length())]
        for length, is_suffix in itertools.product(lengths, (False, True)):
            kept = np.arange(length) + (extent - length) * is_suffix
            inputs = list(call.inputs)
            for position, axis in group:
                inputs[position] = inputs[position].take(kept, axis)
            yield inputs
    if call.named_axes is None:
        for position, array in enumerate(call.inputs):
            if array.ndim > 1 and array.shape[0] == 1:
                yield [*call.inputs[:position], array[0], *call.inputs[position + 1 :]]


def propose_simpler_values(call: Call) -> Iterator[list[Array]]:
    for position, array in enumerate(call.inputs):
        before, after = call.inputs[:position], call.inputs[position + 1 :]
        nonzero = np.flatnonzero(array)
        chunk_count = 1
        while chunk_count < 2 * min(len(nonzero), MAX_ZEROED_CHUNK_COUNT):
            for chunk in np.array_split(nonzero, min(chunk_count, len(nonzero))):
                zeroed = array.copy()
                zeroed.flat[chunk] = 0
                yield [*before, zeroed, *after]
            chunk_count *= 2
        if is_float(array):
            with np.errstate(invalid="ignore"):
                rounded = np.asarray(np.rint(array))
            if rounded.tobytes() != array.tobytes() and np.isfinite(array).all():
                yield [*before, rounded, *after]


def reduce_call(call: Call, still_fails: Callable[[Call], bool], time_limit: float) -> Call:
    deadline = time.monotonic() + time_limit
    while True:
        for inputs in itertools.chain(propose_smaller_shapes(call), propose_simpler_values(call)):
            if time.monotonic() > deadline:
                return call
            if still_fails(candidate := replace(call, inputs=inputs)):
                call = candidate
                break
        else:
            return call
