"""Writes a request's graph as a Python function of PyTorch calls."""

from protocol import Json

DTYPE_NAMES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "i32": "int32",
    "bool": "bool",
}

# Format strings over the operands and the node's keys.
VIEWS = {
    "permute": "{0}.permute({axes})",
    "slice": "{0}[{slices}]",
    "reshape": "{0}.reshape({shape})",
}
EXPRESSIONS = VIEWS | {
    "cast": "{0}.to({dtype}, copy=True)",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "less": "{0} < {1}",
    "maximum": "torch.maximum({0}, {1})",
    "minimum": "torch.minimum({0}, {1})",
    "where": "torch.where({0}, {1}, {2})",
    **{
        op: f"torch.{op}({{0}})"
        for op in ("relu", "exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid")
    },
    "silu": "F.silu({0})",
    "gelu_tanh": "F.gelu({0}, approximate='tanh')",
    "gelu_erf": "F.gelu({0})",
    "softmax": "torch.softmax({0}, -1)",
    "sum": "{0}.sum({axes}, keepdim=True)",
    "mean": "{0}.mean({axes}, keepdim=True)",
    "max": "{0}.amax({axes}, keepdim=True)",
    "cumsum": "{0}.cumsum({axis})",
    "concat": "torch.cat([{operands}], {axis})",
    # torch.topk leaves the order of ties unspecified.
    "top_k": "torch.sort({0}, descending=True, stable=True).indices[..., :{k}]",
    "take_along_axis": ("torch.take_along_dim({0}, {1}.long(), {axis})"),
    "dense_attention": "attend({scale}, {softcap}, {operands})",
    "dot": "{0} @ {1}",
    "linear": "F.linear({0}, {1}.to({0}.dtype))",
    "indexed_linear": "apply_experts({operands})",
    "rms_norm": "F.rms_norm({0}, {1}.shape, {1}, {epsilon})",
    "layer_norm": "F.layer_norm({0}, {1}.shape, {1}, {2}, {epsilon})",
    "rope": "rotate({0}, {1}, {pairing!r})",
    "gather": "F.embedding({1}, {0})",
}

# The functions that EXPRESSIONS calls, by op. They are text, since a reproducer contains them.
HELPERS = {
    "dense_attention": """\
def attend(scale, softcap, queries, keys, values, mask=None, sinks=None):
    queries, keys, values = queries.float(), keys.float(), values.float()
    if queries.ndim > 2:
        group_size = queries.shape[-3] // keys.shape[-3]
        keys, values = (
            x.repeat_interleave(group_size, -3).expand(*queries.shape[:-2], -1, -1)
            for x in (keys, values)
        )
    if mask is not None:
        mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask.float()
        mask = mask.expand(*queries.shape[:-1], keys.shape[-2]).contiguous()
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    scores = queries @ keys.mT * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores if mask is None else scores + mask
    if sinks is not None:
        sinks = sinks[:, None, None] if scores.ndim > 2 else sinks
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    is_masked = (scores == -torch.inf).all(-1, keepdim=True)
    return torch.where(is_masked, 0.0, scores.softmax(-1))[..., : keys.shape[-2]] @ values
""",
    "indexed_linear": """\
def apply_experts(x, weights, ids):
    rows = x[:, None] if x.ndim == 2 else x
    return (weights[ids].float() @ rows.float()[..., None])[..., 0]
""",
    "rope": """\
def rotate(x, cos_sin, pairing):
    count = cos_sin.shape[1]
    cos, sin = cos_sin[:, None, :, 0], cos_sin[:, None, :, 1]
    if pairing == "adjacent":
        a, b = x[..., 0 : 2 * count : 2], x[..., 1 : 2 * count : 2]
    else:
        a, b = x[..., :count], x[..., count : 2 * count]
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if pairing == "adjacent" else -2)
    return torch.cat([pairs.flatten(-2), x[..., 2 * count :]], -1)
""",
}
E4M3_HELPER = """\
def convert_to_e4m3(x):
    # Overflows to NaN, where `to` saturates.
    return torch.where(x.float().abs() > 464, torch.nan, x.float()).to(torch.float8_e4m3fn)
"""
# The dtype of their expressions is not that of the node.
CONVERTED_OPS = {"sum", "cumsum", "top_k", "dense_attention", "dot", "linear", "gather"}
# PyTorch leaves the conversion of NaN and of values out of range undefined.
SATURATING_CAST = "{0}.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1).int()"


def format_operand(node: Json, nodes: list[Json], source: int) -> str:
    """FP8 has storage and conversions in PyTorch but no arithmetic, and integers have no mean."""
    source_type = nodes[source]["type"]
    is_fp8_arithmetic = source_type.startswith("f8") and node["op"] not in (*VIEWS, "cast")
    is_integer_mean = node["op"] == "mean" and source_type in ("i32", "bool")
    return f"v{source}.float()" if is_fp8_arithmetic or is_integer_mean else f"v{source}"


def format_expression(node: Json, nodes: list[Json]) -> str:
    op, source_type = node["op"], nodes[node["in"][0]]["type"]
    operands = [format_operand(node, nodes, source) for source in node["in"]]
    dtype = f"torch.{DTYPE_NAMES[node['type']]}"
    template = EXPRESSIONS[op]
    if op == "cast" and node["type"] == "i32" and source_type not in ("i32", "bool"):
        template = SATURATING_CAST
    if op in ("sum", "mean", "max") and not node["axes"]:
        template = "{0}.clone()"  # To PyTorch, no axes means all axes.
    if op in CONVERTED_OPS or (node["type"].startswith("f8") and op not in (*VIEWS, "cast")):
        template = f"({template}).to({{dtype}})"
    if node["type"] == "f8_e4m3" and op not in VIEWS:
        value = "{0}" if op == "cast" else template.removesuffix(".to({dtype})")
        template = f"convert_to_e4m3({value})"
    bounds = zip(node.get("start", []), node["shape"], strict=False)
    slices = ", ".join(f"{start}:{start + extent}" for start, extent in bounds) or "..."
    keys = {"softcap": 0, **node, "dtype": dtype, "slices": slices, "operands": ", ".join(operands)}
    return template.format(*operands, **keys)


def format_graph(nodes: list[Json]) -> str:
    """Returns a module whose `graph` takes the leaves in order, and returns outputs by name."""
    leaves = ", ".join(f"v{index}" for index, node in enumerate(nodes) if not node["in"])
    outputs = [f"'v{index}': v{index}" for index, node in enumerate(nodes) if node.get("output")]
    lines = [f"def graph({leaves}):"]
    lines += [
        f"    v{index} = {format_expression(node, nodes)}"
        for index, node in enumerate(nodes)
        if node["in"]
    ]
    lines += [f"    return {{{', '.join(outputs)}}}\n"]
    helpers = [HELPERS[op] for op in sorted({node["op"] for node in nodes} & HELPERS.keys())]
    helpers += [E4M3_HELPER] if any("convert_to_e4m3" in line for line in lines) else []
    return "\n\n".join(
        ["import torch\nimport torch.nn.functional as F\n", *helpers, "\n".join(lines)]
    )
