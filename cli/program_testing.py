"""The base class of the program's tests: a temporary directory, model store and tiny model."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

PROGRAM = Path(os.environ["TEMPER"]).resolve()
ROOT = Path(__file__).resolve().parent.parent


class ProgramTest(unittest.TestCase):
    def setUp(self) -> None:
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.environment = {
            **{name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")},
            "HOME": str(self.directory),
            "PATH": f"{PROGRAM.parent}:{os.environ['PATH']}",
            "TERM": "xterm",
        }

    def run_command(
        self, *command: str | Path, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            cwd=self.directory,
            env=self.environment,
            input=stdin,
            capture_output=True,
            errors="replace",
        )

    def run_temper(self, *arguments: str | Path, stdin: str = "") -> str:
        """Runs `temper` with `arguments`, asserts that it succeeds, and returns its stdout."""
        result = self.run_command(PROGRAM, *arguments, stdin=stdin)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def run_failing_temper(self, *arguments: str | Path) -> str:
        """Asserts that `temper` exits with status 1 or 2, and returns its stdout and stderr."""
        result = self.run_command(PROGRAM, *arguments)
        self.assertIn(result.returncode, (1, 2), result.stderr)
        return result.stdout + result.stderr

    def write_file(self, name: str, contents: str | bytes) -> Path:
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    def make_model(self) -> Path:
        self.run_temper("quantize", "synthetic:tiny-llama:f16", "model.gguf", "f16")
        return self.directory / "model.gguf"
