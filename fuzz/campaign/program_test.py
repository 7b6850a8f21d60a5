"""Campaigns as users run them: killed, resumed, sharded and merged. Takes the path of `temper`."""

import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

TEMPER = Path(sys.argv.pop(1)).resolve()
TESTDATA = Path(__file__).resolve().parent / "testdata"
TARGET = ["--target", str(TESTDATA / "defective_target.py"), "--jobs", "1"]
CAMPAIGN = ["stress", "--rig", "sim:6.1,8.6,13.0", "--profile", "dots", "--jobs", "2", "--json"]


class ProgramTest(unittest.TestCase):
    def setUp(self) -> None:
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_temper(self, *arguments: str, status: int = 0, defects: str = "") -> str:
        """Returns its stdout, followed by its stderr unless it prints JSON."""
        result = subprocess.run(
            [TEMPER, *arguments],
            cwd=self.directory,
            env=os.environ | {"DEFECTS": defects},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return result.stdout + ("" if "--json" in arguments else result.stderr)

    def run_fuzz(self, defects: str, *arguments: str, status: int) -> Any:
        """Fuzzes the target with `defects`, and returns the last line of --json."""
        output = self.run_temper(
            "fuzz", *TARGET, "--json", *arguments, status=status, defects=defects
        )
        return json.loads(output.splitlines()[-1])

    def get_junit_failures(self) -> list[str]:
        failures = ElementTree.parse(self.directory / "r.xml").iter("failure")
        return [f"{failure.get('type')}: {failure.get('message')}" for failure in failures]

    def read_reproducers(self, output_directory: str) -> dict[Path, bytes]:
        paths = self.directory.glob(f"{output_directory}/*/*")
        return {path: path.read_bytes() for path in paths}

    def make_report(self, *arguments: str, status: int = 0) -> Any:
        self.run_temper(
            "report", *arguments, "-o", "r.json", "-o", "r.xml", "-o", "r.html", status=status
        )
        return json.loads((self.directory / "r.json").read_text())


class OwnTargetTest(ProgramTest):
    def get_totals(self, *directories: str) -> Any:
        report = self.make_report(*directories)
        for cell in report["coverage"]["cells"]:
            del cell["first_seconds"]
        return {key: report[key] for key in ("cases", "nodes", "checked_values", "coverage")}

    def count_saved_cases(self) -> int:
        records = self.directory.glob("night/*.campaign")
        return sum(json.loads(path.read_text())["counts"]["cases"] for path in records)

    def run_and_signal(self, signal_number: signal.Signals) -> str:
        """Signals a campaign once it has saved some progress, and returns its stderr."""
        before = self.count_saved_cases()
        with subprocess.Popen(
            [TEMPER, *CAMPAIGN, "--time", "1h", "--out", "night"],
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as campaign:
            try:
                while self.count_saved_cases() == before and campaign.poll() is None:
                    time.sleep(0.05)
            finally:
                campaign.send_signal(signal_number)
            log = campaign.communicate()[1]
        self.assertEqual(
            campaign.returncode, -signal_number if signal_number == signal.SIGKILL else 1, log
        )
        return log

    def test_a_killed_campaign_resumes_and_equals_its_shards(self) -> None:
        self.run_and_signal(signal.SIGKILL)
        self.assertIn("was killed", self.make_report("night")["warnings"][0])
        log = self.run_and_signal(signal.SIGTERM)
        self.assertIn("Resuming", log)
        self.assertNotIn("\x1b", log)
        heartbeat = json.loads((self.directory / "night/heartbeat.jsonl").read_text())
        self.assertEqual((heartbeat["state"], heartbeat["resumes"]), ("interrupted", 1))

        # Enough cases that every queue continues beyond the largest index reached so far.
        (path,) = self.directory.glob("night/*.campaign")
        streams = json.loads(path.read_text())["streams"]
        cases = len(streams) * (max(stream["next"] for stream in streams) + 1)
        limit = ["--cases", str(cases)]
        last = json.loads(self.run_temper(*CAMPAIGN, *limit, "--out", "night").splitlines()[-1])
        self.assertEqual((last["state"], last["cases"]), ("finished", cases))

        for shard in ("1/2", "2/2"):
            seed = ["--seed", str(last["seed"])]
            self.run_temper(*CAMPAIGN, *limit, *seed, "--shard", shard, "--out", "array")
        self.assertEqual(self.get_totals("night"), self.get_totals("array", "array/shard-1-of-2"))

    def test_finding_is_new_then_known_then_fixed(self) -> None:
        # No worker fits in so little memory, so every case crashes, even the fastest.
        out_of_memory = "stress --profile dots --rig cpu --cases 12 --seed 1 --memory 1".split()
        self.run_temper(*out_of_memory, "--out", "it's monday", status=1)
        self.run_temper("fuzz", "--cases", "10", "--seed", "1", "--out", "fuzzed")
        report = self.make_report("it's monday", "fuzzed")
        self.assertEqual((report["cases"], report["new"]), (22, 1))
        self.assertRegex(self.get_junit_failures()[0], "^crash: ")
        self.assertTrue(
            (self.directory / shlex.split(report["findings"][0]["replay"])[2]).is_file()
        )

        self.run_temper("report", "it's monday", "-o", "known.txt")
        # A known finding in every case is no success either.
        rerun = [*out_of_memory, "--out", "tuesday", "--baseline", "known.txt"]
        self.assertIn("Nothing was checked", self.run_temper(*rerun, status=1))
        self.assertEqual(self.make_report("tuesday")["known"], 1)
        self.run_temper(*CAMPAIGN, "--cases", "4", "--out", "repaired", "--baseline", "it's monday")
        self.assertEqual(self.make_report("repaired")["fixed"], [report["findings"][0]["name"]])

    def test_suite_without_a_complete_round_fails(self) -> None:
        output = self.run_temper("stress", "soak", "--time", "0.01s", "--out", "out", status=1)
        self.assertIn("The suite 'soak' completed no round", output)
        self.make_report("out")
        self.assertRegex(self.get_junit_failures()[0], "^incomplete: Nothing was checked")

    def test_missing_shards_fail_the_report(self) -> None:
        self.run_temper(*CAMPAIGN, "--cases", "128", "--shard", "1/16", "--out", "out")
        self.make_report("out", status=1)
        self.assertEqual(
            self.get_junit_failures(), ["incomplete: Only 1 of 16 shards are here. Missing: 2-16."]
        )

    def test_min_checked(self) -> None:
        arguments = ["fuzz", "--profile", "dots", "--cases", "10", "--seed", "1", "--min-checked"]
        self.run_temper(*arguments, "5")
        self.assertIn("below --min-checked 11", self.run_temper(*arguments, "11", status=1))

    def test_only_the_campaigns_own_files_are_deleted(self) -> None:
        arguments = [*CAMPAIGN, "--cases", "4", "--seed", "1", "--out", "out"]
        self.run_temper(*arguments)
        (record,) = self.directory.glob("out/*.campaign")
        stale_file = Path(f"{record}.123.draft")
        names = ["stress-paper.draft/a", "stress-notes.draft", "heartbeat.jsonl.draft", ".canary/a"]
        user_files = [self.directory / "out" / name for name in names]
        for path in [stale_file, *user_files]:
            path.parent.mkdir(exist_ok=True)
            path.write_text("text")
        self.run_temper(*arguments)
        self.assertEqual([path.exists() for path in user_files], [True] * len(names))
        self.assertFalse(stale_file.exists())

    def test_unwritable_output_directory_fails_at_the_start(self) -> None:
        def limit_file_size() -> None:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

        (self.directory / "file").touch()
        for path, cause in [("out", "File too large"), ("file/out", "Not a directory")]:
            result = subprocess.run(
                [TEMPER, "fuzz", "--time", "1h", "--out", self.directory / path],
                preexec_fn=limit_file_size,
                capture_output=True,
                text=True,
                timeout=120,
            )
            self.assertIn(result.returncode, (1, 2))
            self.assertIn(cause, result.stderr)

    def test_report_names_corrupted_files_and_includes_the_rest(self) -> None:
        self.run_temper("fuzz", "--cases", "10", "--out", "out")
        for name in ("bad.campaign", "finding.jsonl"):
            (self.directory / "out" / name).write_text('{"format": 1, "settin')
        report = self.make_report("out", status=1)
        self.assertEqual(report["cases"], 10)
        self.assertRegex("\n".join(report["warnings"]), r"out/bad.campaign.*\n.*out/finding.jsonl")
        self.assertEqual(len(self.get_junit_failures()), 2)


class ExternalTargetTest(ProgramTest):
    def test_skipped_cases_are_no_success(self) -> None:
        for command in ("fuzz", "stress"):
            arguments = [command, *TARGET, "--cases", "20", "--out", command]
            output = self.run_temper(*arguments, status=1, defects="no-device")
            self.assertIn("Skipped: 20 devices_absent, for example: no CUDA driver", output)
            self.assertIn("Ops never checked:   reshape, add, mul, dot", output)
            self.assertNotIn("No findings", output)
            report = self.make_report(command)
            self.assertEqual(report["skip_reasons"]["devices_absent"]["cases"], 20)
            self.assertEqual(self.get_junit_failures(), ["incomplete: Nothing was checked."])

    def test_baseline_statuses(self) -> None:
        first = ["--seed", "1", "--findings", "1", "--out", "out"]
        self.run_fuzz("add:rank4:last", *first, status=1)
        self.run_temper("report", "out", "-o", "known.txt")
        for defects, status, expected in [
            ("add:rank4:last", 0, {"known": 1}),
            ("add:always:zeros", 1, {"new": 1, "changed": 1}),
            ("no-device", 1, {"unchecked_findings": 1}),
            ("", 0, {"fixed": 1}),
        ]:
            for baseline in ("out", "known.txt"):
                arguments = ["--baseline", baseline, "--seed", "2", "--cases", "6", "--out", "next"]
                last = self.run_fuzz(defects, *arguments, status=status)
                keys = ("new", "known", "changed", "unchecked_findings", "fixed")
                self.assertEqual({key: last[key] for key in keys if last[key]}, expected, defects)
                shutil.rmtree(self.directory / "next")

    def test_known_crash_in_add_does_not_hide_one_in_mul(self) -> None:
        self.run_fuzz(
            "add:always:crash", "--seed", "1", "--findings", "1", "--out", "out", status=1
        )
        arguments = ["--seed", "3", "--cases", "100", "--findings", "1", "--baseline", "out"]
        last = self.run_fuzz("add:always:crash mul:always:crash", *arguments, status=1)
        self.assertEqual((last["new"], last["known"]), (1, 1))

    def test_no_reproducer_is_overwritten(self) -> None:
        # Both defects reduce to the same case, and so to the same identity.
        arguments = ["--seed", "1", "--findings", "1", "--out", "out"]
        self.run_fuzz("add:always:zeros", *arguments, status=1)
        before = self.read_reproducers("out")
        self.run_fuzz("add:always:zeros", *arguments, status=1)
        self.assertEqual(self.read_reproducers("out"), before)
        self.run_fuzz("add:always:negate", *arguments, status=1)
        self.assertGreater(self.read_reproducers("out").items(), before.items())
        self.assertEqual(self.make_report("out")["new"], 2)

    def test_changed_target_is_not_resumed(self) -> None:
        wrapper = self.directory / "target"
        arguments = ["stress", "--target", "./target", "--jobs", "1", "--seed", "1", "--out", "out"]
        for defects, case_count, status in [("", "10", 0), ("add:always:crash", "11", 1)]:
            wrapper.write_text(f"#!/bin/sh\nDEFECTS={defects} {shlex.quote(TARGET[1])}\n")
            wrapper.chmod(0o755)
            output = self.run_temper(*arguments, "--cases", case_count, status=status)
            self.assertIn("Starting", output)

    def test_sigterm_during_a_hang_is_incomplete(self) -> None:
        command = [TEMPER, "fuzz", *TARGET, "--cases", "100", "--seed", "1", "--out", "out"]
        environment = os.environ | {"DEFECTS": "add:always:hang"}
        with subprocess.Popen(
            command,
            cwd=self.directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as campaign:
            campaign.stderr.readline()  # The first line of progress.
            campaign.terminate()
            self.assertIn(b"INCOMPLETE", campaign.communicate()[0])
        self.assertEqual(campaign.returncode, 1)
        self.make_report("out")
        self.assertRegex(self.get_junit_failures()[0], r"interrupted after .* of 100 cases")


class FirstReleaseTest(ProgramTest):
    """The files under testdata/first_release were written by Temper 0.1.0."""

    DEFECTS = "add:rank4:last mul:long:crash"
    ROOT = TESTDATA / "first_release"

    def test_campaigns_are_reported(self) -> None:
        report = self.make_report(str(self.ROOT))
        self.assertEqual((report["cases"], report["new"], report["complete"]), (62, 4, True))
        self.assertEqual(report["findings"][0]["name"], "mismatch-add-9044923b")

    def test_own_findings_match_although_messages_changed(self) -> None:
        arguments = ["fuzz", "--cases", "5", "--seed", "1", "--baseline", str(self.ROOT / "own")]
        self.assertIn("0 new findings, 2 known", self.run_temper(*arguments))

    def test_external_findings_match_only_their_own_defects(self) -> None:
        self.run_temper("report", str(self.ROOT / "external"), "-o", "upgraded.txt")
        arguments = ["--seed", "5", "--baseline", "upgraded.txt"]
        last = self.run_fuzz(self.DEFECTS, *arguments, "--cases", "30", status=0)
        self.assertEqual(last["known"], 2)
        self.assertGreater(last["failed"], 0)
        last = self.run_fuzz("add:rank4:zeros", *arguments, "--cases", "1", status=1)
        self.assertEqual((last["new"], last["changed"], last["fixed"]), (1, 1, 1))

    def test_names_without_cases_are_unchecked(self) -> None:
        arguments = ["--cases", "5", "--seed", "1", "--baseline", str(self.ROOT / "known.txt")]
        last = self.run_fuzz("", *arguments, status=0)
        self.assertEqual((last["unchecked_findings"], last["fixed"]), (2, 0))


if __name__ == "__main__":
    unittest.main()
