import numpy as np
import pytest
import temper
from ml_dtypes import bfloat16, float8_e4m3fn


def draw(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def round_to_tf32(x):
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


class DlpackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_wrong_element_is_named():
    a, b = draw(5, 40), draw(40, 7)
    output = a @ b
    result = temper.check_op("dot", [a, b], output)
    assert result and 0 < result.worst_ratio < 1
    assert (result.checked_count, result.vacuous_count) == (35, 0)
    output[3, 2] += 0.01
    assert temper.check_op("dot", [a, b], output).worst_ratio > 1
    with pytest.raises(
        AssertionError, match=r"dot\(f32\[5, 40\], f32\[40, 7\]\): element \[3, 2\]"
    ):
        temper.assert_within_bound("dot", [a, b], output)


def test_tf32_needs_permission():
    a, b = draw(8, 32), draw(32, 8)
    output = round_to_tf32(a) @ round_to_tf32(b)
    assert not temper.check_op("dot", [a, b], output)
    assert temper.check_op("dot", [a, b], output, precision="tf32")


def test_a_tolerance_widens_the_bound():
    x = draw(9)
    assert not temper.check_op("exp", [x], np.exp(x) * 1.001)
    assert temper.check_op("exp", [x], np.exp(x) * 1.001, rtol=0.002)


def test_vacuous_bounds_are_not_a_pass():
    a, b = draw(2, 1 << 18), draw(1 << 18, 2)
    result = temper.check_op("dot", [a, b], np.zeros((2, 2), np.float32))
    assert not result.passed and not result.is_wrong
    assert "not checked" in result.message


@pytest.mark.parametrize("is_exact", [False, True])
def test_one_wrong_element_of_a_sampled_product_is_found(is_exact):
    a, b = draw(768, 512), draw(512, 768)
    a, b = (np.rint(a), np.rint(b)) if is_exact else (a, b)
    output = a @ b
    assert 0 < temper.check_op("dot", [a, b], output).checked_count < output.size
    output[301, 411] += 1
    assert "element [301, 411]" in temper.check_op("dot", [a, b], output).message


@pytest.mark.parametrize("wrap", [np.asarray, DlpackOnly])
def test_strided_arrays(wrap):
    a, b = draw(6, 8)[::2, ::-1].T, np.broadcast_to(draw(3), (3, 3)).copy()[:, 1:]
    assert temper.check_op("dot", [wrap(a), wrap(b)], wrap(np.asfortranarray(a @ b)))
    assert not temper.check_op("dot", [wrap(a[::-1]), wrap(b)], wrap(a @ b))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, float8_e4m3fn])
def test_a_narrow_kernel_may_round_only_once(dtype):
    x, weight = draw(16, 64, dtype=dtype), draw(64, dtype=dtype)
    wide = x.astype(np.float32)
    normalized = wide / np.sqrt((wide * wide).mean(-1, keepdims=True))
    once = (normalized * weight.astype(np.float32)).astype(dtype)
    assert temper.check_op("rms_norm", [x, weight], once)
    assert not temper.check_op("rms_norm", [x, weight], normalized.astype(dtype) * weight)
    product = wide @ wide.T
    for output in (product, product.astype(dtype)):
        assert temper.check_op("dot", [x, x.T], output)
    assert not temper.check_op("dot", [x, x.T], (product * 1.2).astype(dtype))


def test_an_output_may_not_be_narrower_than_the_inputs():
    x = draw(4)
    assert "the result is f16[4]" in temper.check_op("relu", [x], x.clip(0).astype("f2")).message
    assert not temper.check_op("relu", [x], x.clip(0)[None])


def test_scalars_empty_arrays_and_64_bit_outputs():
    x = draw(7)
    assert temper.check_op("dot", [x, x], x.astype(np.float64) @ x)
    assert temper.check_op("top_k", [x], np.argsort(-x)[:3], k=3)
    assert temper.check_op("sum", [x[:0]], np.zeros(1, np.float32), axes=[0])


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("matmul", [draw(2)], {}, "the ops are"),
        ("dot", [draw(2)], {}, "takes 2 inputs"),
        ("dot", [draw(2), draw(3)], {}, "the same K"),
        ("sum", [draw(2)], {}, "needs 'axes'"),
        ("sum", [draw(2)], {"axes": "last"}, "axes='last'"),
        ("exp", [draw(2)], {"epsilon": 1}, "takes no 'epsilon'"),
        ("exp", [draw(2)], {"precision": "fast"}, "ieee, tf32"),
        ("exp", [draw(2)], {"rtol": float("nan")}, "rtol"),
        ("exp", [np.zeros(2)], {}, "float64"),
        ("exp", [[1.0, 2.0]], {}, "is a list"),
        ("exp", draw(1, 2), {}, "expected a list"),
    ],
)
def test_invalid_arguments(op, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        temper.check_op(op, inputs, draw(2), **options)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        x = torch.tensor(draw(32, 48), device=device, requires_grad=True).to(dtype)
        output = (x.float().T @ x.float()).bfloat16()
        assert temper.check_op("dot", [x.T, x], output)
        assert not temper.check_op("dot", [x.T, x], output.flip(0))
