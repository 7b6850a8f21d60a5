"""Tests external targets through the CLI, without ggml or Triton. Takes temper's path."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ADAPTERS_DIRECTORY = Path(__file__).resolve().parent
TEMPER = os.path.abspath(sys.argv.pop(1))
EXAMPLE = (ADAPTERS_DIRECTORY / "example.py").read_text()
LOOP = EXAMPLE[EXAMPLE.index("if __name__") :]
SERVED = f"""
sys.path.insert(0, {str(ADAPTERS_DIRECTORY)!r})
from protocol import serve
serve({{"describe": lambda _: DESCRIPTION, "run": lambda request: run(request["nodes"])}})
"""
# Its `slice` returns the first bytes of its input, which is right only for some slices.
COPYING_TARGET = f"""#!{sys.executable} -B
import math, sys
sys.path.insert(0, {str(ADAPTERS_DIRECTORY)!r})
from protocol import serve
with open("starts", "a") as file:
    file.write(".")
def run(request):
    nodes = request["nodes"]
    for node in nodes:
        if node["in"]:
            node["data"] = nodes[node["in"][0]]["data"][: 4 * math.prod(node["shape"])]
    outputs = [dict(node=i, data=n["data"]) for i, n in enumerate(nodes) if "output" in n]
    return dict(outputs=outputs)
description = dict(protocol=1, name="copies", version="1", ops=["slice"], types=[])
serve(dict(describe=lambda _: description | dict(features=["shared_memory"]), run=run))
"""


class Commands(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.environment = os.environ | {"TEMPER_TARGETS": str(self.directory / "targets")}

    def run_command(self, *arguments):
        return subprocess.run(
            arguments, cwd=self.directory, env=self.environment, capture_output=True, text=True
        )

    def run_temper_json(self, status, *arguments):
        result = self.run_command(TEMPER, *arguments, "--json")
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return [json.loads(line) for line in result.stdout.splitlines()]

    def write_target(self, name, old, new):
        self.assertIn(old, EXAMPLE)
        return self.write_program(name, EXAMPLE.replace(old, new).replace(LOOP, SERVED))

    def write_program(self, name, text):
        path = self.directory / name
        path.write_text(text)
        path.chmod(0o755)
        return f"./{name}"

    def write_case(self, op):
        nodes = [
            {"id": "x", "op": "input", "shape": [4, 4]},
            {"id": "y", "op": op, "in": ["x", "x"], "repeat": 3},
        ]
        (self.directory / "cases").mkdir(exist_ok=True)
        (self.directory / f"cases/{op}.json").write_text(json.dumps({"format": 1, "nodes": nodes}))
        return f"cases/{op}.json"

    def test_a_campaign_reduces_and_reports_a_wrong_value(self):
        target = self.write_target("my target", "operator.mul", "operator.sub")
        finding, summary = self.run_temper_json(
            1, "fuzz", "--target", target, "--seed=1", "--jobs=1", "--findings=1"
        )
        self.assertEqual((finding["op"], summary["findings"]), ("mul", 1))
        self.assertLessEqual(finding["listed_nodes"], 3)
        report = (self.directory / finding["case"]).with_name("bug-report.md").read_text()
        self.assertIn(finding["message"], report)
        replay = self.run_command(
            "sh", "-c", finding["replay"].replace("temper", '"$0"', 1), TEMPER
        )
        self.assertIn("mismatch", replay.stdout)

    def test_a_child_that_aborts_is_a_crash_and_the_next_case_runs(self):
        target = self.write_target("aborts", "operator.add", "__import__('os').abort()")
        results = self.run_temper_json(
            1, "replay", self.write_case("add"), self.write_case("mul"), "--target", target
        )
        self.assertEqual([result["verdict"] for result in results], ["crash", "pass"])
        self.assertIn("SIGABRT", results[0]["message"])
        self.run_temper_json(
            0, "reduce", self.write_case("add"), "-o", "small.json", "--target", target
        )
        self.assertTrue((self.directory / "small.json.report/bug-report.md").is_file())

    def test_shared_memory_carries_more_than_64_mib(self):
        target = self.write_program("copies", COPYING_TARGET)
        nodes = [
            {"id": "x", "op": "input", "shape": [17 << 20], "fill": "zeros"},
            {"id": "y", "op": "slice", "in": ["x"], "start": [0], "stop": [9]},
        ]
        (self.directory / "large.json").write_text(json.dumps({"format": 1, "nodes": nodes}))
        (result,) = self.run_temper_json(0, "replay", "large.json", "--target", target)
        self.assertEqual(result["verdict"], "pass")
        (result,) = self.run_temper_json(
            1, "replay", "large.json", "--target", target, "--memory=32MiB"
        )
        self.assertIn("--memory", result["message"])

    def test_a_library_is_loaded_once_for_a_whole_finding(self):
        target = self.write_program("copies", COPYING_TARGET)
        finding, _ = self.run_temper_json(
            1, "fuzz", "--target", target, "--seed=1", "--jobs=1", "--findings=1"
        )
        self.assertEqual(finding["op"], "slice")
        self.assertLessEqual(len((self.directory / "starts").read_text()), 2)

    def test_a_childs_memory_counts(self):
        target = self.write_target("greedy", "operator.add", "(b'x' * 2**27, input())")
        (result,) = self.run_temper_json(
            1, "replay", self.write_case("add"), "--target", target, "--memory=64MiB"
        )
        self.assertEqual(result["frames"], ["memory cap"])

    def test_compare_reports_fixed_and_new_failures(self):
        old = self.write_target("old", "operator.add", "operator.sub")
        new = self.write_target("new", "operator.mul", "operator.sub")
        for op in ("add", "dot", "mul"):
            self.write_case(op)
        *cases, counts = self.run_temper_json(
            1, "compare", "cases", "--before", old, "--target", new
        )
        self.assertEqual([case["change"] for case in cases], ["fixed", "passed", "new"])
        self.assertEqual((counts["fixed"], counts["new"], counts["unfixed"]), (1, 1, 0))
        self.assertEqual(
            self.run_temper_json(0, "compare", "cases", "--before", old)[-1]["fixed"], 1
        )

    def test_compare_ignores_changed_line_numbers(self):
        def get_change(arguments):
            abort = "(print({!r}, file=sys.stderr), __import__('os').abort())"
            old = self.write_target("old", "operator.add", abort.format("a.c:7: table is full"))
            new = self.write_target("new", "operator.add", abort.format(arguments))
            result = self.run_command(
                TEMPER, "compare", self.write_case("add"), "--before", old, "--target", new
            )
            return result.stdout.split()[0], result.returncode

        self.assertEqual(get_change("a.c:19: table is full"), ("unfixed", 0))
        self.assertEqual(get_change("a.c:7: no such type"), ("changed", 1))

    def test_a_missing_target_prints_its_install_command(self):
        for name, advice in [
            ("ggml", "adapters/install.py ggml 9222"),
            ("triton@3.1.0", "adapters/install.py triton 3.1.0"),
            ("mine", "./mine"),
            ("./mine", "No such file"),
        ]:
            result = self.run_command(TEMPER, "fuzz", "--target", name)
            self.assertEqual(result.returncode, 2)
            self.assertIn(advice, result.stderr)

    def test_a_failed_install_leaves_no_target(self):
        result = self.run_command(
            ADAPTERS_DIRECTORY / "install.py", "ggml", "mine", "--prefix", "nowhere"
        )
        self.assertIn("there is no ggml in", result.stderr)
        self.assertIn(
            "is not set up", self.run_command(TEMPER, "fuzz", "--target", "ggml@mine").stderr
        )


if __name__ == "__main__":
    unittest.main()
