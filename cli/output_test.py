"""Tests that no command overwrites its own input, or loses its output without an error."""

import os
import shlex
import unittest

from program_testing import PROGRAM, ProgramTest

FAILING_CASE = '{"format": 1, "nodes": [{"id": "x", "op": "add", "in": ["x", "x"]}]}'
PASSING_CASE = """{"format": 1, "nodes": [
    {"id": "x", "op": "input", "shape": [2]}, {"id": "y", "op": "add", "in": ["x", "x"]}]}"""
LOG = "GGML_ASSERT: out of free blocks"


class Overwriting(ProgramTest):
    def expect_rejected(self, path, command):
        """Runs the shell `command`, which must leave the file at `path` unchanged."""
        contents = path.read_bytes()
        result = self.run_command("sh", "-c", f"temper {command}")
        self.assertEqual(result.returncode, 2, command + result.stderr)
        self.assertIn("is the same file as the input", result.stderr)
        self.assertEqual(path.read_bytes(), contents)

    def test_the_output_is_the_input_or_a_link_to_it(self):
        (self.directory / "here").symlink_to(".")
        for path, command in [
            (self.make_model(), "quantize {} {} q4_0"),
            (self.write_file("crash.log", LOG), "triage {} -o {}"),
            (self.write_file("crash.txt", LOG), "triage - < {} -o {}"),
            (self.write_file("case.json", FAILING_CASE), "reduce {} -o {}"),
        ]:
            name = path.name
            os.symlink(name, self.directory / f"soft-{name}")
            os.link(path, self.directory / f"hard-{name}")
            for alias in (name, f"here/{name}", f"soft-{name}", f"hard-{name}"):
                self.expect_rejected(path, command.format(name, alias))
                self.expect_rejected(path, command.format(alias, name))

    def test_quantize_keeps_every_file_of_its_model(self):
        self.write_file("Modelfile", f"FROM {self.make_model()}")
        self.run_temper("create", "stored", "-f", "Modelfile")
        blob = max(self.directory.glob(".temper/**/sha256*"), key=lambda path: path.stat().st_size)
        self.expect_rejected(blob, f"quantize stored {shlex.quote(str(blob))} q4_0")
        self.write_file("m-00001-of-00002.gguf", "first")
        second_part = self.write_file("m-00002-of-00002.gguf", "second")
        self.expect_rejected(second_part, f"quantize m-00001-of-00002.gguf {second_part.name} q4_0")
        self.write_file("source/config.json", "{}")
        weights = self.write_file("source/model.safetensors", "weights")
        self.expect_rejected(weights, "quantize source source/model.safetensors q4_0")

    def test_a_dump_keeps_its_input(self):
        self.expect_rejected(self.write_file("x.npy", PASSING_CASE), "replay x.npy --dump .")
        model = self.make_model().rename(self.directory / "logits.npy")
        self.expect_rejected(model, "verify logits.npy --dump .")

    def test_report_keeps_its_baseline_and_the_findings(self):
        self.run_temper("fuzz", "--cases=1", "--jobs=1", "--out=campaign")
        baseline = self.write_file("known.txt", "# Nothing is known yet.\n")
        self.expect_rejected(baseline, "report campaign --baseline known.txt -o known.txt")
        case = self.write_file("campaign/finding/case.json", FAILING_CASE)
        self.expect_rejected(case, "report campaign -o campaign/finding/case.json")


class FullDisk(ProgramTest):
    def test_a_failed_write_to_stdout_is_an_error(self):
        self.write_file("crash.log", LOG)
        self.write_file("case.json", PASSING_CASE)
        self.make_model()
        for command in [
            "--version",
            "--help",
            "run --help",
            "devices",
            "list",
            "triage crash.log",
            "replay case.json",
            "compare case.json --before temper",
            "fuzz --cases 3 --jobs 1",
            "plan model.gguf",
            "tokenize model.gguf < crash.log",
            "run model.gguf text -n 2",
            "verify model.gguf",
            "quantize model.gguf other.gguf q8_0",
        ]:
            with self.subTest(command):
                result = self.run_command("sh", "-c", f'"$0" {command} > /dev/full', PROGRAM)
                self.assertEqual(result.returncode, 1, result.stderr)
                self.assertEqual(result.stderr.count("No space left on device"), 1, result.stderr)


if __name__ == "__main__":
    unittest.main()
