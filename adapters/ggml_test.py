"""Tests the ggml adapter with the program $TEMPER. `WithLibrary` needs what ci/ggml installs."""

import array
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from ggml_binding import TYPES
from ggml_lowering import LEAVES, RULES, UNARY, lower_graphs
from ggml_reproducer import format_reproducer
from protocol import AdapterLimitError

# Announces one relu, and then sends the responses in $RESPONSES.
SCRIPTED_TARGET = f"""#!{sys.executable}
import json, os, struct, sys
open("values", "wb").write(struct.pack("26f", -1, 2, 0, 2, 2, -2, *[10, 12] * 9, 11, 11))
nodes = [{{"id": "x", "op": "input", "shape": [2]}}, {{"id": "y", "op": "relu", "in": ["x"]}}]
responses = [
    {{"protocol": 1, "name": "s", "version": "1", "ops": [], "types": [],
     "features": ["model_traces"]}},
    {{"node": "act-0", "op": "RELU", "stage": "layer 0", "backend": "B0", "gpu": False,
     "case": json.dumps({{"format": 1, "nodes": nodes}}),
     "leaves": [{{"node": 0, "path": "values", "offset": 0, "size": 8}}]}},
    *json.loads(os.environ["RESPONSES"]),
]
for response, _ in zip(responses, sys.stdin):
    print(json.dumps(response), flush=True)
"""
# Preloaded, this gives the CPU's RoPE a sine of the wrong sign.
WRONG_SINE = """#include <math.h>
float sinf(float x) { return -sin(x); }
void sincosf(float x, float* sine, float* cosine) { *sine = -sin(x), *cosine = cos(x); }
"""


def make_leaf(*shape, op="input", **keys):
    return {"op": op, "shape": shape, **keys}


def make_indices(values, *shape):
    return make_leaf(*shape or [len(values)], type="i32", values=values)


def make_op(op, *inputs, **attributes):
    return {"op": op, "in": inputs, **attributes}


def flatten_tree(tree, nodes):
    inputs = [flatten_tree(source, nodes) for source in tree.get("in", ())]
    nodes.append(tree | {"id": f"n{len(nodes)}", "in": inputs})
    return nodes[-1]["id"]


def list_expressions():
    x = make_leaf(3, 5, 8, fill="positive")
    yield from (make_op(op, x) for op in [*UNARY, "softmax"])
    yield from (make_op(op, make_leaf(5, 1), x) for op in ("add", "sub", "mul", "div"))
    yield from (make_op(op, x, axes=[0, 2]) for op in ("sum", "mean", "max"))
    yield make_op("mul", make_op("silu", x), x)
    gate, up = make_leaf(8, values=[-20, -9, 0, 2] * 2), make_leaf(8, values=[-3] * 4 + [3] * 4)
    overflowed_up = make_op("mul", up, make_leaf(1, values=[3e38]))
    for op in ("relu", "gelu_tanh"):
        yield from (make_op("mul", make_op(op, gate), factor) for factor in (up, overflowed_up))
    yield make_op("cumsum", x, axis=1)
    yield make_op("concat", x, x, x, axis=-2)
    yield make_op(
        "take_along_axis", x, make_op("top_k", make_leaf(3, 5, 8, fill="ties"), k=4), axis=2
    )
    yield make_op("take_along_axis", x, make_indices([0, 2], 1, 2, 1), axis=1)
    view = make_op("slice", make_op("permute", x, axes=[0, 2, 1]), start=[1, 0, 1], stop=[3, 8, 5])
    yield make_op("dot", make_op("reshape", make_leaf(16), shape=[2, 8]), view)
    yield make_op("rms_norm", x, make_leaf(8), epsilon=1e-5)
    yield make_op("layer_norm", x, make_leaf(8), make_leaf(8), epsilon=1e-5)
    for pairing in ("adjacent", "halves"):
        yield make_op("rope", x, make_leaf(3, 3, 2), pairing=pairing)
    yield make_op("rope", make_leaf(300, 1, 2), make_leaf(300, 1, 2), pairing="halves")
    # Each magnitude times a value overflows or underflows, but no result does.
    x = make_leaf(3, 1, 2, values=[3e38, 0, 1e-45, 0, 0.5, 0.25])
    table = make_leaf(3, 1, 2, values=[1, 1, 1e30, 2e30, 3e38, 3e38])
    yield make_op("rope", x, table, pairing="adjacent")
    for type in TYPES.keys() - {"i32"}:
        rows = make_leaf(5, 256)
        rows = make_op("cast", rows, type="q8_activation") if TYPES[type].block_size > 1 else rows
        weights = make_leaf(16, 256, op="weights", type=type)
        yield make_op("linear", rows, weights)
        yield make_op("gather", weights, make_indices([15, 0]))
        experts = make_leaf(3, 8, 256, op="weights", type=type)
        yield make_op("indexed_linear", rows, experts, make_indices([2, 0] * 5, 5, 2))
    for type, table in [("f16", [1, 0]), ("q8_0", [1, 0]), ("bf16", [1, 1])]:
        cache = make_leaf(2, 2, 4, 32, op="state", type=type)
        written = make_op("cache_write", cache, make_leaf(3, 2, 32), make_indices([5, 0, 5]))
        indices = make_indices(table, 1, 2), make_indices([0, 1, 7, 0, 3, 3], 2, 3)
        yield make_op(
            "attention",
            make_leaf(2, 4, 32),
            written,
            cache,
            *indices,
            make_leaf(4),
            scale=0.2,
            softcap=3,
        )
    for type in ("f16", "f32"):
        keys, mask = make_leaf(2, 7, 6), make_leaf(3, 7, type=type, fill="masked")
        yield make_op("dense_attention", make_leaf(4, 3, 6), keys, make_leaf(2, 7, 5), mask)


class ProgramTest(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.environment = dict(os.environ)

    def run_command(self, *command, **options):
        return subprocess.run(
            command,
            cwd=self.directory,
            env=self.environment,
            capture_output=True,
            text=True,
            **options,
        )

    def run_temper(self, status, *arguments):
        result = self.run_command(os.environ["TEMPER"], *arguments, "--json")
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return [json.loads(line) for line in result.stdout.splitlines()]

    def make_model(self, shape, type):
        self.run_temper(0, "quantize", f"synthetic:{shape}:f16", "m.gguf", type, "--no-calibration")


class WithoutLibrary(ProgramTest):
    def test_a_chain_is_a_loop_in_the_reproducer(self):
        common = {"type": "f32", "shape": [1], "graph": 0}
        nodes = [
            common | {"op": "input", "in": [], "data": memoryview(b"\0\0\x80\x3f"), "offset": 0}
        ]
        nodes += [common | {"op": "add", "in": [last, 0]} for last in range(9000)]
        nodes[-1]["output"] = True
        text = format_reproducer({"nodes": nodes, "reserve": 64, "rig": "cpu", "threads": 1})
        self.assertIn("i <= 9000; ++i) t[i] = ggml_add(s->context, t[i - 1], t[0]);", text)
        self.assertIn('set_bytes(t[0], "0000803f");  // 1\n', text)
        self.assertLess(text.count("\n"), 300)

    def test_a_reproducer_decodes_quantized_activations(self):
        common = {"shape": [32], "graph": 0}
        nodes = [
            {"op": "input", "in": [], "type": "f32", "data": memoryview(bytes(128)), "offset": 0}
        ]
        nodes.append({"op": "cast", "in": [0], "type": "q8_activation", "output": True})
        check = {"node": 1, "element": 5, "lowest": "0", "highest": "0"}
        request = {"reserve": 0, "rig": "cpu", "threads": 1, "check": check}
        text = format_reproducer(request | {"nodes": [common | node for node in nodes]})
        self.assertIn("if (!is_activation_within(t[1], 5, 0.0, 0.0)) return 1;", text)

    def test_a_computed_rope_table_is_a_limit_of_the_adapter(self):
        common = {"type": "f32", "shape": [1, 1, 2], "graph": 0}
        nodes = [common | {"op": "input", "in": [], "data": memoryview(bytes(8)), "offset": 0}]
        nodes += [common | {"op": "exp", "in": [0]}, common | {"op": "rope", "in": [0, 1]}]
        with self.assertRaisesRegex(AdapterLimitError, "adapter.*input 1 of rope"):
            lower_graphs(nodes)

    def test_only_the_pages_that_a_range_repeats_are_copied(self):
        def make_node(type, shape, values=()):
            data = memoryview(array.array("i", values)).cast("B")
            return {"op": "input", "type": type, "shape": shape, "data": data, "offset": 0}

        nodes = [make_node("f32", [1, 1, 4]), *[make_node("f16", [2, 1, 8, 4])] * 2]
        nodes += [make_node("i32", [1, 1000], [0, 1] * 500), make_node("i32", [1, 3], [0, 7, 17])]
        nodes = [node | {"in": []} for node in nodes]
        nodes.append({"op": "attention", "in": range(5), "scale": 1})
        (graph,) = lower_graphs([node | {"graph": 0} for node in nodes])
        copies = [call.result.extents for call in graph.build if call.function == "ggml_get_rows"]
        self.assertEqual(copies, [(32, 3, 1, 1)] * 2)

    def run_script(self, status, *responses):
        (self.directory / "target").write_text(SCRIPTED_TARGET)
        (self.directory / "target").chmod(0o755)
        (self.directory / "m.gguf").write_text("not a model that the reference can run")
        self.environment["RESPONSES"] = json.dumps(responses)
        return self.run_temper(status, "verify", "m.gguf", "--target", "./target")

    def verify_script(self, status, *responses):
        return self.run_script(status, *responses)[-1]

    def test_each_verdict_of_verify(self):
        right, wrong = ({"path": "values", "offset": offset, "size": 8} for offset in (8, 16))
        end = {"tokens": [1], "traced": right, "normal": right}
        self.assertEqual(self.verify_script(0, {"output": right}, end)["verdict"], "pass")

        unknown = {"node": "n", "op": "SSM", "stage": "output", "backend": "B0", "gpu": False}
        result = self.verify_script(1, {"output": right}, unknown | {"unchecked": "why"}, end)
        self.assertEqual(
            (result["verdict"], result["unchecked_nodes"]), ("incomplete", {"SSM: why": 1})
        )

        result = self.verify_script(1, {"output": right}, end | {"normal": wrong})
        self.assertEqual(
            (result["verdict"], result["node"]), ("mismatch", "the run without tracing")
        )

        # The last logits are constant. Their distance is 0.09 with the mean, and 0.33 in nine rows.
        traced, normal = ({"path": "values", "offset": offset, "size": 72} for offset in (24, 32))
        end = {"tokens": [1] * 9, "traced": traced, "normal": normal}
        result = self.verify_script(1, {"output": right}, end)
        self.assertIn(
            "last token, its relative distance from the traced run is 1;", result["message"]
        )
        self.run_script(2, {"output": right}, end | {"tokens": []})

        for response, verdict in [({"output": wrong}, "mismatch"), ({"died": 6}, "crash")]:
            result = self.verify_script(1, response)
            self.assertEqual(
                (result["verdict"], result["op"], result["backend"]), (verdict, "RELU", "B0")
            )
            case = json.loads((self.directory / result["case"]).read_text())
            self.assertEqual(case["nodes"][0]["values"], [-1, 2])


class WithLibrary(ProgramTest):
    def test_every_op_and_type_passes(self):
        ops = set()
        for index, expression in enumerate(list_expressions()):
            nodes = []
            flatten_tree(expression, nodes)
            ops |= {node["op"] for node in nodes}
            (self.directory / f"{index}.json").write_text(json.dumps({"format": 1, "nodes": nodes}))
        self.assertEqual(ops | set(LEAVES), set(RULES))
        results = self.run_temper(0, "replay", ".", "--target", "ggml")
        self.assertEqual([result for result in results if result["verdict"] != "pass"], [])

    def test_the_custom_ops_have_no_race(self):
        nodes = []
        flatten_tree(make_op("cast", make_leaf(2048, 256), type="q8_activation"), nodes)
        flatten_tree(make_op("top_k", make_leaf(512, 256, fill="ties"), k=256), nodes)
        case = {"format": 1, "threads": 8, "nodes": nodes}
        (self.directory / "case.json").write_text(json.dumps(case))
        self.run_temper(0, "replay", *["case.json"] * 4, "--target", "ggml")

    def test_an_unknown_backend_lists_the_known_ones(self):
        self.environment["TEMPER_GGML_BACKENDS"] = "CPU,Abacus"
        result = self.run_command(os.environ["TEMPER"], "fuzz", "--target", "ggml")
        self.assertEqual(result.returncode, 2)
        self.assertRegex(result.stderr, "names 'Abacus', but this ggml has only .*CPU")

    def test_verify_passes(self):
        for shape, type, *flags in [
            ("tiny-llama", "q4_k_m", "--cache-type=q8_0"),
            ("tiny-qwen3", "q4_1", "--no-flash-attention"),
            ("tiny-gemma3", "bf16"),
            ("tiny-gemma2", "q4_0"),  # Scales embeddings of -0.
            ("tiny-bert", "f16"),
        ]:
            with self.subTest(shape):
                self.make_model(shape, type)
                result = self.run_temper(
                    0, "verify", "m.gguf", "--target=ggml", "--threads=1", *flags
                )
                self.assertLess(result[-1]["relative_error"], 0.05)

    def test_a_defect_is_named_replayed_reduced_and_reproduced(self):
        self.make_model("tiny-llama", "q8_0")
        self.run_command(
            "cc",
            "-shared",
            "-fPIC",
            "-fno-builtin",
            "-xc",
            "-",
            "-osine.so",
            "-lm",
            input=WRONG_SINE,
            check=True,
        )
        self.environment["LD_PRELOAD"] = str(self.directory / "sine.so")
        result = self.run_temper(
            1, "verify", "m.gguf", "--target=ggml", "--rig=cpu", "--threads=1"
        )[-1]
        self.assertEqual(
            (result["stage"], result["op"], result["backend"]), ("layer 0", "ROPE", "CPU")
        )
        self.run_temper(0, "reduce", result["case"], "--target=ggml", "-o", "small.json")
        report = (self.directory / "small.json.report/bug-report.md").read_text()
        (command,) = [line.strip() for line in report.splitlines() if "cc reproduce.c" in line]
        command = f"cd small.json.report && {command}"
        self.assertEqual(self.run_command("sh", "-c", command).returncode, 1)

        del self.environment["LD_PRELOAD"]
        self.assertEqual(self.run_command("sh", "-c", command).returncode, 0)
        self.run_temper(0, "replay", result["case"], "--target=ggml")


if __name__ == "__main__":
    unittest.main()
