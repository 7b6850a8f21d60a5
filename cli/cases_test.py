"""Tests the commands that read case files: they skip nothing silently, and need a checked case."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import time
import unittest
from pathlib import Path

from program_testing import PROGRAM, ROOT, ProgramTest

MOCK = ROOT / "fuzz/targets/mock/mock_target.py"
RELEASE_FILES = ROOT / "cli/testdata/release-0.1"


def format_case(op="add", **keys):
    nodes = [{"id": "x", "op": "input", "shape": [4, 4]}, {"id": "y", "op": op, "in": ["x", "x"]}]
    return json.dumps({"format": 1, "nodes": nodes, **keys})


class CaseTest(ProgramTest):
    def write_mock(self, name, flags):
        path = self.write_file(name, f"#!/bin/sh\n'{MOCK}' {flags}\n")
        path.chmod(0o755)
        return path

    def expect_status(self, status, *arguments):
        result = self.run_command(PROGRAM, *arguments)
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return result.stdout + result.stderr


class Discovery(CaseTest):
    def test_every_file_is_run_or_named(self):
        for name in ("cases/a.json", "cases/UPPER.JSON", "elsewhere/linked.json"):
            self.write_file(name, format_case())
        for name in ("cases/b.json.txt", "cases/.hidden.json"):
            self.write_file(name, format_case())
        (self.directory / "cases/link").symlink_to("../elsewhere")
        (self.directory / "cases/cycle").symlink_to(".")
        result = self.run_command(PROGRAM, "replay", "cases", "--json")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertCountEqual(
            [json.loads(line)["case"] for line in result.stdout.splitlines()],
            ["cases/a.json", "cases/UPPER.JSON", "cases/link/linked.json"],
        )
        self.assertIn("cases/b.json.txt", result.stderr)
        self.assertIn("cases/.hidden.json", result.stderr)

    def test_a_broken_link_to_a_case_is_an_error(self):
        self.write_file("cases/a.json", format_case())
        (self.directory / "cases/b.json").symlink_to("absent")
        self.assertIn("cases/b.json", self.expect_status(2, "replay", "cases"))

    def test_a_malformed_case_fails_on_any_target_and_devices(self):
        self.write_file("cases/valid.json", format_case())
        self.write_file("cases/misspelt.json", format_case("addd"))
        self.write_file("absent.json", format_case("addd", rig="cuda:63"))
        self.assertIn("addd", self.expect_status(1, "replay", "cases", "--target", MOCK))
        self.assertIn("addd", self.expect_status(1, "replay", "cases/valid.json", "absent.json"))
        self.assertIn("addd", self.expect_status(1, "compare", "cases", "--before", MOCK))


class VacuousRuns(CaseTest):
    def test_replay_needs_a_checked_case(self):
        self.write_file("cases/add.json", format_case("add"))
        self.write_file("cases/mul.json", format_case("mul"))
        absent = self.write_mock("absent", "--defect no-device")
        output = self.expect_status(1, "replay", "cases", "--target", absent)
        self.assertIn("no case was checked", output)
        self.assertIn("2 devices_absent", output)
        partial = self.write_mock("partial", "--ops add")
        self.assertIn(
            "1 unsupported", self.expect_status(0, "replay", "cases", "--target", partial)
        )

    def test_compare_needs_a_case_that_both_targets_checked(self):
        self.write_file("case.json", format_case())
        before = self.write_mock("before", "--defect add:zeros")
        for defect in ("no-device", "null-data"):
            after = self.write_mock("after", f"--defect {defect}")
            output = self.expect_status(
                1, "compare", "case.json", "--before", before, "--target", after
            )
            self.assertNotIn("fixed", output)

    def test_reduce_needs_a_failure(self):
        self.write_file("case.json", format_case())
        absent = self.write_mock("absent", "--defect no-device")
        output = self.expect_status(1, "reduce", "case.json", "-o", "out.json", "--target", absent)
        self.assertIn("no device driver", output)
        self.assertFalse((self.directory / "out.json").exists())

    def test_ctest_skips_only_a_case_whose_own_gpus_are_absent(self):
        self.write_file("project/cases/cpu.JSON", format_case())
        self.write_file("project/cases/gpu.json", format_case(rig="cuda:63"))
        absent = self.write_mock("absent", "--defect no-device")
        self.write_file(
            "project/CMakeLists.txt",
            f"""cmake_minimum_required(VERSION 3.25)
            project(example NONE)
            add_executable(Temper::temper IMPORTED)
            set_target_properties(Temper::temper PROPERTIES IMPORTED_LOCATION "{PROGRAM}")
            include("{ROOT}/cmake/add_cases.cmake")
            enable_testing()
            temper_add_cases(cases ARGS --json)
            temper_add_cases(cases PREFIX broken ARGS --target "{absent}")""",
        )
        configured = self.run_command("cmake", "-G", "Ninja", "-S", "project", "-B", "build")
        self.assertEqual(configured.returncode, 0, configured.stderr)
        output = self.run_command("ctest", "--test-dir", "build").stdout
        self.assertRegex(output, r"temper/cpu.JSON \.+ +Passed")
        self.assertRegex(output, r"temper/gpu.json \.+\*+Skipped")
        self.assertRegex(output, r"broken/cpu.JSON \.+\*+Failed")

    def test_fuzz_names_the_ops_that_it_cannot_generate(self):
        target = self.write_mock("target", "--ops linear,attention --types f32")
        output = self.expect_status(1, "fuzz", "--cases=100", "--target", target)
        self.assertIn("'linear' requires the op 'weights'", output)
        self.assertIn("'attention' requires the type 'i32'", output)

    def test_fuzz_rejects_a_profile_that_the_target_cannot_run(self):
        output = self.expect_status(1, "fuzz", "--cases=20", "--profile=models", "--target", MOCK)
        self.assertIn("cannot run the profile 'models'", output)


class Termination(CaseTest):
    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)

    def test_sigkill_ends_a_hanging_target_and_its_children(self):
        self.write_file("case.json", format_case())
        description = {"protocol": 1, "name": "x", "version": "1", "ops": ["add"], "types": []}
        target = self.write_file(
            "target",
            f"#!/bin/sh\nread -r _; echo '{json.dumps(description)}'; read -r _\n"
            "sleep 100 & echo $$ $! > ids.tmp; mv ids.tmp ids; wait\n",
        )
        target.chmod(0o755)
        scratch_root = self.directory / "tmp"
        scratch_root.mkdir()
        with subprocess.Popen(
            [PROGRAM, "replay", "case.json", "--target", target],
            cwd=self.directory,
            env=self.environment | {"TMPDIR": str(scratch_root)},
        ) as temper:
            try:
                self.wait_until((self.directory / "ids").exists)
                self.assertNotEqual(os.listdir(scratch_root), [])
            finally:
                temper.send_signal(signal.SIGKILL)

        def has_ended(process_id):
            try:
                return ") Z" in Path(f"/proc/{process_id}/stat").read_text()
            except (FileNotFoundError, ProcessLookupError):
                return True

        process_ids = (self.directory / "ids").read_text().split()
        self.wait_until(lambda: all(map(has_ended, process_ids)) and not os.listdir(scratch_root))


class ReleasedFiles(CaseTest):
    """Case files and the example adapter as version 0.1 accepted them. Do not edit those files."""

    def test_cases_pass(self):
        self.assertEqual(self.run_temper("replay", RELEASE_FILES / "cases").count("pass "), 3)

    def test_fills_give_the_same_values(self):
        case = RELEASE_FILES / "cases/fills.json"
        self.run_temper("replay", case, "--dump", "dump")
        leaves = [node["id"] for node in json.loads(case.read_text())["nodes"] if "fill" in node]
        data = b"".join((self.directory / f"dump/{leaf}.npy").read_bytes()[-96:] for leaf in leaves)
        self.assertEqual(
            hashlib.sha256(data).hexdigest(),
            "9d5d844b9e91b547604284ca925c55ab120d078d46ba73dd3e1db20ae903e393",
        )

    def test_the_example_adapter_passes_and_a_defect_in_it_is_found(self):
        target = Path(shutil.copy(RELEASE_FILES / "example_adapter.py", self.directory))
        arguments = ("fuzz", "--target", target, "--seed=1", "--jobs=1", "--cases=60")
        self.expect_status(0, *arguments)
        target.write_text(target.read_text().replace("operator.mul", "operator.sub"))
        self.assertIn("mismatch", self.expect_status(1, *arguments, "--findings=1"))


if __name__ == "__main__":
    unittest.main()
