import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import temper


def get_failure(kernel, op, **options):
    with pytest.raises(temper.KernelFailure) as caught:
        temper.fuzz_kernel(kernel, op, **options)
    return caught.value


def softmax(x, subtracts_maximum=True):
    wide = x.astype(np.float32)
    with np.errstate(all="ignore"):
        terms = np.exp(wide - wide.max(-1, keepdims=True) * subtracts_maximum)
        return (terms / terms.sum(-1, keepdims=True)).astype(x.dtype)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f8_e4m3"])
@pytest.mark.parametrize("shapes", [None, [(64, 512)]])
def test_a_failure_is_reduced_to_code_that_reproduces_it(dtype, shapes):
    def broken(x):
        return softmax(x, subtracts_maximum=False)

    failure = get_failure(broken, "softmax", dtypes=[dtype], shapes=shapes)
    assert np.count_nonzero(failure.inputs[0]) == 1
    assert failure.inputs[0].shape == (shapes[0] if shapes else (1,))
    assert failure.code in str(failure)
    exec(failure.code, {"kernel": softmax})
    with pytest.raises(AssertionError, match="element"):
        exec(failure.code, {"kernel": broken})


def test_the_readme_example(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    for shift, status in [("x.max(-1, keepdims=True)", 0), ("0", 1)]:
        kernel = f"def my_softmax(x): e = np.exp(x - {shift}); return e / e.sum(-1, keepdims=True)"
        path = tmp_path / f"readme_{status}_test.py"
        path.write_text(f"import numpy as np\n{kernel}\n{example}")
        result = subprocess.run(
            [sys.executable, "-m", "pytest", path], capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout
        assert ("To reproduce" in result.stdout) == bool(status)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_crash_is_survived_and_reduced(start_method):
    failure = get_failure(
        lambda x: os.abort() if x.shape[-1] > 4 else np.maximum(x, 0),
        "relu",
        shapes=[("rows", "columns")] if start_method == "fork" else [(5,)],
        start_method=start_method,
    )
    assert "died of SIGABRT" in str(failure)
    assert failure.inputs[0].size == 5


def test_exceptions_exits_and_timeouts_are_failures():
    assert "ZeroDivisionError" in str(get_failure(lambda x: 1 // 0, "relu"))
    assert "exited with 3" in str(get_failure(lambda x: os._exit(3), "relu"))
    assert "is a NoneType" in str(get_failure(lambda x: None, "relu"))
    slow = get_failure(lambda x: time.sleep(60), "relu", shapes=[(1,)], timeout=0.1)
    assert "did not return" in str(slow)


def test_unusual_inputs_are_sent_only_on_request():
    def relu(x):
        assert x.size > 0, "empty"
        assert np.isfinite(x).all(), "not finite"
        return np.maximum(x, 0, out=x)

    assert (
        temper.fuzz_kernel(relu, "relu", ["f32", "f16"], case_count=400).checked_case_count == 400
    )
    assert "empty" in str(get_failure(relu, "relu", allow_empty=True))
    assert "not finite" in str(get_failure(relu, "relu", allow_non_finite=True))


def test_attributes_are_fixed_or_drawn():
    temper.fuzz_kernel(lambda x: x.sum(-1, keepdims=True), "sum", axes=[-1], case_count=50)
    temper.fuzz_kernel(lambda x, axes: x.sum(tuple(axes), keepdims=True), "sum", case_count=50)
    failure = get_failure(lambda x, axes: x.sum(-1, keepdims=True), "sum")
    assert f"axes={failure.attributes['axes']}" in failure.code
    with pytest.raises(ValueError, match="needs 'axes'"):
        temper.fuzz_kernel(lambda x: x, "sum")


def test_indices_stay_in_range_during_reduction():
    for shapes in (None, [[("rows", 8), (5,)]]):
        temper.fuzz_kernel(lambda table, ids: table[ids], "gather", shapes=shapes, case_count=30)
        table, ids = get_failure(lambda x, ids: x[ids * 0], "gather", shapes=shapes).inputs
        assert 0 < ids.max() < len(table)


def test_a_dropped_term_of_a_long_product_is_found():
    failure = get_failure(lambda a, b: a[:, 1:] @ b[1:], "dot", shapes=[[(2, "k"), ("k", 3)]])
    assert [x.shape for x in failure.inputs] == [(2, 1), (1, 3)]


@pytest.mark.parametrize(
    "op",
    """cast add sub mul div maximum less where exp log rsqrt gelu_tanh softmax sum mean max cumsum
    concat top_k take_along_axis dense_attention dot rms_norm layer_norm rope gather linear
    indexed_linear cache_write attention permute slice reshape""".split(),
)
def test_every_op_has_inputs(op):
    def crash(*inputs, type=0, axes=0, axis=0, k=0, start=0, stop=0, shape=0):
        raise LookupError

    for dtype in ("f32", "bf16"):
        assert "LookupError" in str(get_failure(crash, op, dtypes=[dtype]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtypes": "f32"}, "dtypes"),
        ({"dtypes": ["i32"]}, "does not take"),
        ({"shapes": []}, "shapes is empty"),
        ({"shapes": (3, 4)}, "shapes has 3"),
        ({"case_count": 0}, "case_count"),
        ({"device": "cuda"}, "torch"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        temper.fuzz_kernel(softmax, "softmax", **options)


def test_torch_kernels_after_the_parent_has_used_threads():
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.ones(1 << 20, device=device).exp()
    options = {"framework": "torch", "device": device, "shapes": [("rows", 4096)], "case_count": 20}
    temper.fuzz_kernel(lambda x: x.softmax(-1), "softmax", ["f32", "bf16"], **options)
    failure = get_failure(lambda x: x.softmax(0), "softmax", dtypes=["bf16"], **options)
    exec(failure.code, {"kernel": lambda x: x.softmax(-1)})


@pytest.mark.parametrize(("multiply", "status"), [("np.multiply", 0), ("np.subtract", 1)])
def test_a_function_is_a_target(tmp_path, multiply, status):
    path = tmp_path / "target.py"
    path.write_text(
        f"#!{sys.executable}\nimport numpy as np, temper\n"
        f"KERNELS = dict(add=np.add, mul={multiply})\n"
        "temper.serve_target(lambda node, *x: KERNELS[node['op']](*x), KERNELS, ['f32', 'bf16'])\n"
    )
    path.chmod(0o755)
    command = ["temper", "fuzz", "--target", path, "--cases=30", "--findings=1", "--jobs=1"]
    result = subprocess.run([*command, "--seed=1", "--json"], cwd=tmp_path, capture_output=True)
    assert result.returncode == status, result.stderr
    assert json.loads(result.stdout.splitlines()[0]).get("op") == ("mul" if status else None)
