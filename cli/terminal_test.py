"""The program at a terminal and in a pipe: progress, Ctrl-C, a chat and completion in zsh."""

import contextlib
import os
import pty
import re
import select
import signal
import unittest
from collections.abc import Iterator
from pathlib import Path

from program_testing import PROGRAM, ROOT, ProgramTest

CONTROL_C = "\x03"
REDRAWN = r"\r\x1b\[K\x1b\[\?7l"

HANGING_TARGET = """#!/bin/sh
read -r line
echo '{"protocol": 1, "name": "idle", "version": "1", "ops": [], "types": []}'
echo $$ > pid
exec sleep 600
"""


class Terminal:
    def __init__(self, process: int, descriptor: int) -> None:
        self.process, self.descriptor = process, descriptor
        self.output = ""
        self.match_offset = 0
        self.status: int | None = None

    def read_output(self) -> bool:
        if not select.select([self.descriptor], [], [], 120)[0]:
            raise TimeoutError(self.output)
        with contextlib.suppress(OSError):  # The program has ended.
            self.output += os.read(self.descriptor, 65536).decode(errors="replace")
            return True
        return False

    def wait_for(self, pattern: str) -> None:
        while not (match := re.compile(pattern).search(self.output, self.match_offset)):
            assert self.read_output(), f"no {pattern!r} in {self.output!r}"
        self.match_offset = match.end()

    def send_keys(self, keys: str) -> None:
        os.write(self.descriptor, keys.encode())

    def wait_for_exit(self) -> int:
        while self.read_output():
            pass
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.process, 0)[1])
        return self.status


class TerminalTest(ProgramTest):
    @contextlib.contextmanager
    def open_terminal(self, *command: str | Path) -> Iterator[Terminal]:
        process, descriptor = pty.fork()
        if process == 0:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.chdir(self.directory)
            os.execvpe(command[0], command, {**self.environment, "NO_COLOR": "1"})
        terminal = Terminal(process, descriptor)
        try:
            yield terminal
        finally:
            os.close(descriptor)
            if terminal.status is None:
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)

    def run_and_interrupt(self, arguments: str, progress: str, status: int) -> str:
        """Sends Ctrl-C once the status line matches `progress`, and returns all output."""
        with self.open_terminal(PROGRAM, *arguments.split()) as terminal:
            terminal.wait_for(REDRAWN + progress)
            terminal.send_keys(CONTROL_C)
            self.assertEqual(terminal.wait_for_exit(), status, terminal.output)
        self.assertNotRegex(terminal.output, r"\x1b\[[\d;]*m", "a colour code")
        return terminal.output

    def test_fuzz_keeps_its_findings(self) -> None:
        # No worker fits in one byte. A second one's failure would be saved too, unreduced.
        output = self.run_and_interrupt(
            "fuzz --profile huge --memory 1 --jobs 1 --time 1h", r".*, 1 finding", 1
        )
        self.assertIn("temper replay temper-findings/crash-", output)
        self.assertIn("1 new finding", self.run_temper("report", "temper-findings", "-o", "r.json"))

    def test_stress_saves_its_campaign(self) -> None:
        self.run_and_interrupt("stress fuzz --seed 1 --time 1h --out night", r".*case", 1)
        self.assertIn('"interrupted"', (self.directory / "night/heartbeat.jsonl").read_text())

    def test_replay_and_reduce_leave_no_process_or_file(self) -> None:
        self.write_file("idle", HANGING_TARGET).chmod(0o755)
        self.write_file(
            "case", '{"format": 1, "nodes": [{"id": "a", "op": "input", "shape": [2]}]}'
        )
        for command, label in [("replay case", "running"), ("reduce case -o small", "reducing")]:
            self.run_and_interrupt(f"{command} --target ./idle", rf"0:00:\d\d  {label} case", 1)
            self.assertFalse(Path("/proc", (self.directory / "pid").read_text().strip()).exists())
            self.assertEqual(sorted(os.listdir(self.directory)), ["case", "idle", "pid"])

    def test_perplexity_gives_the_figure_so_far(self) -> None:
        self.write_file("book", "A long and dull book. " * 100_000)
        arguments = "perplexity synthetic:tiny-llama:f16 book --context 32"
        self.assertRegex(self.run_and_interrupt(arguments, r"\S+ after", 1), r"perplexity \S+ \+/-")

    def test_quantize_leaves_no_file(self) -> None:
        arguments = "quantize synthetic:llama-3.2-1b:f16 out.gguf q4_k_m --no-calibration"
        self.assertIn(
            "out.gguf was not written", self.run_and_interrupt(arguments, "tensor 1 of", 1)
        )
        self.assertEqual(os.listdir(self.directory), [])

    def test_a_pipe_gets_plain_lines(self) -> None:
        log = self.run_command(
            PROGRAM, "fuzz", "--profile", "dots", "--time", "2s", "--jobs", "1"
        ).stderr
        self.assertRegex(log, r"\A(0:00:\d\d  [\d,]+ cases?, 0 findings\n)+\Z")

    def test_a_chat_answers_and_ends(self) -> None:
        model = "synthetic:tiny-llama:f16"
        with self.open_terminal(PROGRAM, "run", model, "-n", "3", "--verbose") as terminal:
            for keys, expected in [("", ">>> "), ("Hello\n", r"reply: \d tokens"), ("", ">>> ")]:
                terminal.send_keys(keys)
                terminal.wait_for(expected)
            terminal.send_keys("/bye\n")
            self.assertEqual(terminal.wait_for_exit(), 0)

    def test_zsh_completes_commands_flags_and_files(self) -> None:
        self.write_file("night-1.log", "")
        (self.directory / "bin").symlink_to(PROGRAM.parent)
        self.write_file("functions/_temper", (ROOT / "cli/completions/_temper").read_text())
        with self.open_terminal("zsh", "-f") as terminal:
            terminal.send_keys(
                "fpath+=~/functions; autoload compinit; compinit -u; echo $((6 * 7))!\n"
            )
            terminal.wait_for("42!")
            # Ctrl-A goes to the start of the line, which is then printed and not run.
            terminal.send_keys("bindkey -e\n")
            for keys, line in [
                ("temper fu\t--pro\t", "temper fuzz --profile"),
                ("~/bin/temper tri\tnig\t", "bin/temper triage night-1.log"),
            ]:
                terminal.send_keys(f"{keys}$((6 * 7))\x01echo \n")
                terminal.wait_for(f"{line} 42")


if __name__ == "__main__":
    unittest.main()
