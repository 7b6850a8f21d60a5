"""Tests adapters against their libraries, which ci/adapters installs. Takes temper's path."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TEMPER = os.path.abspath(sys.argv.pop(1))
TARGETS_DIRECTORY = Path(os.environ["TEMPER_TARGETS"])
CASES_DIRECTORY = Path(__file__).resolve().parent.parent / "regression/cases"


def make_input(name, shape, type="f32", **keys):
    return {"id": name, "op": "input", "type": type, "shape": shape, **keys}


def make_node(name, op, *inputs, **keys):
    return {"id": name, "op": op, "in": inputs, **keys}


ATTENTION = [
    make_input("q", [2, 20, 24], "f16"),
    make_input("k", [2, 40, 24], "f16"),
    make_input("v", [2, 40, 17]),
    make_node("transposed", "permute", "k", axes=[0, 2, 1]),
    make_node("scores", "dot", "q", "transposed"),
    make_node("weights", "softmax", "scores"),
    make_node("mixed", "dot", "weights", "v"),
    make_node("total", "sum", "mixed", axes=[1]),
]


class LibraryTest(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.environment = os.environ | {"XDG_CACHE_HOME": str(self.directory / "cache")}

    def run_command(self, *arguments):
        return subprocess.run(
            arguments, cwd=self.directory, env=self.environment, capture_output=True, text=True
        )

    def run_temper(self, *arguments):
        """Returns the last line of its JSON output."""
        result = self.run_command(TEMPER, *arguments, "--json", "--timeout=10m")
        self.assertTrue(result.stdout, result.stderr)
        return json.loads(result.stdout.splitlines()[-1])

    def write_case(self, nodes, **keys):
        (self.directory / "case.json").write_text(json.dumps({"format": 1, "nodes": nodes} | keys))
        return "case.json"

    def assert_passes(self, target, case):
        result = self.run_temper("replay", case, "--target", target)
        self.assertEqual(result["verdict"], "pass", result["message"])
        return result

    def assert_edge_values_pass(self, target):
        """The library departs from Temper on purpose here, which the adapter must account for."""
        nodes = [
            make_input("integers", [2], "i32", values=[2**31 - 1, 2]),
            make_node("wrapped", "sum", "integers", axes=[0]),
            make_input("large", [3], values=[464, 500, -1e9]),
            make_node("overflowed", "cast", "large", type="f8_e4m3"),
            make_input("smallest_normal", [], values=[2**-126]),
            make_node("tangent", "tanh", "smallest_normal"),
            make_input("positive", [64], fill="positive"),
            make_node("root", "sqrt", "positive"),
        ]
        self.assert_passes(target, self.write_case(nodes))

    def assert_campaign_agrees(self, target, case_count, *flags):
        """The libraries have bugs, so a few generated cases may fail."""
        arguments = ["--target", target, f"--cases={case_count}", "--seed=1", "--jobs=1", *flags]
        summary = self.run_temper("fuzz", *arguments)
        self.assertGreater(summary["checked"], 0.9 * case_count, summary)

    def assert_reproducer_fails(self, target, case, message):
        self.run_temper("reduce", case, "-o", "reduced.json", "--target", target, "--time=20s")
        python = shlex.split((TARGETS_DIRECTORY / target / "run").read_text())[2]
        result = self.run_command(python, "-I", "reduced.json.report/reproduce.py")
        self.assertNotEqual(result.returncode, 0)
        self.assertIn(message, result.stderr)


class OnnxRuntime(LibraryTest):
    TARGET = "onnxruntime@1.32.0"

    def test_generated_cases(self):
        self.assert_campaign_agrees(self.TARGET, 200)

    def test_edge_values(self):
        self.assert_edge_values_pass(self.TARGET)

    def test_a_known_bug_has_a_reproducer_and_no_telemetry_is_queued(self):
        nodes = [
            make_input("a", [3, 3]),
            make_input("v", [3]),
            make_node("transposed", "permute", "a", axes=[1, 0]),
            make_node("product", "dot", "transposed", "v"),
        ]
        self.environment.pop("ORT_DISABLE_TELEMETRY", None)
        self.assert_reproducer_fails(self.TARGET, self.write_case(nodes), "the element is")
        self.assertFalse((self.directory / "cache/Microsoft").exists())

    def test_a_reproducer_expects_nan_for_an_overflow_of_e4m3(self):
        nodes = [make_input("x", [], values=[482]), make_node("y", "cast", "x", type="f8_e4m3")]
        self.assert_reproducer_fails(self.TARGET, self.write_case(nodes), "expected nan to nan")

    def test_a_reproducer_checks_the_sign_of_a_zero(self):
        nodes = [
            make_input("condition", [], "bool", values=[1]),
            make_input("x", [], values=[-0.0]),
            make_node("y", "where", "condition", "x", "x"),
        ]
        self.assert_reproducer_fails(self.TARGET, self.write_case(nodes), "expected -0.0 to -0.0")

    def test_a_factor_may_move_from_an_output_to_the_product(self):
        nodes = [
            make_input("x", [40, 1]),
            make_input("factor", [1]),
            make_node("scaled", "mul", "x", "factor", output=True),
            make_input("w", [1, 40]),
            make_node("y", "dot", "scaled", "w"),
        ]
        # The seed selects which inputs are constants.
        for seed in range(3):
            self.assert_passes(self.TARGET, self.write_case(nodes, seed=seed))

    def test_a_matrix_of_over_64_mib(self):
        nodes = [make_input("x", [2, 4096]), make_input("w", [4096, 5000], fill="signs")]
        self.assert_passes(self.TARGET, self.write_case([*nodes, make_node("y", "dot", "x", "w")]))


class Torch(LibraryTest):
    def test_generated_cases(self):
        self.assert_campaign_agrees("torch@2.16.0", 200)

    def test_edge_values(self):
        self.assert_edge_values_pass("torch@2.16.0")

    def test_a_compiled_graph(self):
        result = self.assert_passes("torch@compile", self.write_case(ATTENTION))
        self.assertIn("torch.compile", result["message"])

    def test_a_known_bug_has_a_reproducer(self):
        nodes = [make_input("x", [1], values=[1e30]), make_input("w", [1], values=[1])]
        case = self.write_case([*nodes, make_node("y", "layer_norm", "x", "w", "w", epsilon=1e-5)])
        self.assert_reproducer_fails("torch@2.16.0", case, "the element is nan")


class Triton(LibraryTest):
    def test_fused_kernels_in_the_interpreter(self):
        self.environment["TRITON_INTERPRET"] = "1"
        result = self.assert_passes("triton@3.9.0", self.write_case(ATTENTION, rig="sim:8.0"))
        self.assertGreater(result["checked_values"], 0)
        self.assert_campaign_agrees("triton@3.9.0", 30, "--profile=fusion")

    def test_each_generation_has_its_instruction(self):
        case = self.write_case(ATTENTION[:5], rig="sim:8.0,9.0")
        self.assertEqual(self.assert_passes("triton@3.9.0", case)["compiled_nodes"], 1)
        nodes = [make_input("x", [64, 64], "f16"), make_node("y", "dot", "x", "x")]
        result = self.assert_passes("triton@3.9.0", self.write_case(nodes, rig="sim:8.0,9.0,10.0"))
        self.assertCountEqual(result["kernels"], ["mma.sync", "wgmma", "tcgen05.mma"])

    def test_the_reported_crashes_of_an_old_version(self):
        for name in ("dot-3d-ieee", "capability-12-dot"):
            case = CASES_DIRECTORY / f"{name}.json"
            result = self.run_temper("replay", case, "--target", "triton@3.1.0")
            self.assertEqual(result["verdict"], "crash", name)

    def test_chained_dots_are_one_kernel(self):
        nodes = [
            *(make_input(name, [64, 64], "f16") for name in "abc"),
            make_input("scale", []),
            make_node("first", "dot", "a", "b"),
            make_node("narrowed", "cast", "first", type="f16"),
            make_node("second", "dot", "narrowed", "c"),
            make_node("third", "dot", "a", "c"),
            make_node("scaled", "mul", "third", "scale"),
            make_node("total", "add", "scaled", "second"),
        ]
        case = self.write_case(nodes, rig="sim:9.0")
        self.assert_passes("triton@3.9.0", case)
        self.assert_reproducer_fails("triton@3.1.0", case, "Assertion")


if __name__ == "__main__":
    unittest.main()
