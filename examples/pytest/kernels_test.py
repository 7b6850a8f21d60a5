"""Tests of a project's own kernels. Run them with `pytest`, after `pip install` of Temper."""

import numpy as np
import pytest
import temper


def softmax(x):
    terms = np.exp(x.astype(np.float32) - x.max(-1, keepdims=True))
    return (terms / terms.sum(-1, keepdims=True)).astype(x.dtype)


def softmax_without_maximum(x):
    with np.errstate(all="ignore"):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_softmax():
    temper.fuzz_kernel(softmax, "softmax", dtypes=["f32", "f16", "bf16"])


def test_softmax_without_maximum_overflows():
    with pytest.raises(AssertionError, match="To reproduce"):
        temper.fuzz_kernel(softmax_without_maximum, "softmax")


def test_matmul_on_own_shapes():
    shapes = [[("m", "k"), ("k", "n")], [(8, 4096), (4096, 16)]]
    temper.fuzz_kernel(lambda a, b: a @ b, "dot", shapes=shapes, case_count=50)


def test_one_output():
    x, weight = np.linspace(-3, 3, 64, dtype=np.float32), np.ones(64, np.float32)
    output = x / np.sqrt(np.mean(x * x) + np.float32(1e-6)) * weight
    temper.assert_within_bound("rms_norm", [x, weight], output, epsilon=1e-6)
