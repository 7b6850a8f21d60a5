"""Files as people save and paste them, and files that exceed their size limits."""

import json
import os
import re
import textwrap
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path

from program_testing import ROOT, ProgramTest

CASE = """{"format": 1, "about": "Café", "nodes": [
  {"id": "é", "op": "input", "shape": [2, 2]},
  {"id": "b", "op": "add", "in": ["é", "é"], "repeat": 3}
]}
"""

LINE_STARTS = [
    "2025-03-20T09:14:02.1170000Z ",
    "[09:14:02] ",
    "2025/03/20 09:14:02 ",
    "Mar  2 09:14:02 rig-7 ollama[812]: ",
    "ollama-1  | 2025-03-20 09:14:02,117 ",
    "[  412.031877] ",
    "> > ",
]


def make_saved_variants(text: str) -> Iterator[bytes]:
    windows = text.replace("\n", "\r\n")
    yield from (windows.encode(), text.encode("utf-8-sig"), windows.encode("utf-16"))


def make_pasted_variants(log: str) -> Iterator[str]:
    yield re.sub(r"\w+", lambda word: f"\x1b[1;31m{word[0]}\x1b[0m", log)
    yield log.replace(" ", "\N{NO-BREAK SPACE}")
    lines = log.splitlines()
    for width in (23, 40, 80):
        by_word = [row for line in lines for row in textwrap.wrap(line, width)]
        yield "\n    ".join(by_word)
        yield "\n".join(
            line[offset : offset + width] for line in lines for offset in range(0, len(line), width)
        )
    for start in LINE_STARTS:
        yield "".join(f"{start}{row}\n" for line in lines for row in textwrap.wrap(line, 17))


class OrdinaryInput(ProgramTest):
    def assert_variants_read_equally(
        self, text: str, read: Callable[[Path], str], pad: bool = True
    ) -> str:
        expected = read(self.write_file("plain", text))
        variants = [*make_saved_variants(text), *([f"\n\n{text} \n\n".encode()] if pad else [])]
        for variant in variants:
            self.assertEqual(
                read(self.write_file("it's a {copy} of é (1).TXT", variant)), expected, variant
            )
        return expected

    def test_case_files(self) -> None:
        output = self.assert_variants_read_equally(
            CASE, lambda path: self.run_temper("replay", path).splitlines()[1]
        )
        self.assertIn("4 nodes", output)

    def test_modelfiles(self) -> None:
        def read(path: Path) -> str:
            self.run_temper("create", "terse", "-f", path)
            return self.run_temper("show", "terse", "--json")

        self.make_model()
        text = 'FROM model.gguf\n\nSYSTEM """Sé\nbreve."""\n'
        system = self.assert_variants_read_equally(
            text, lambda path: json.loads(read(path))["system"]
        )
        self.assertEqual(system, "Sé\nbreve.")

    def test_baselines(self) -> None:
        self.run_temper("fuzz", "--cases", "5", "--seed", "1", "--out", "night")
        output = self.assert_variants_read_equally(
            "# Connus déjà\nmismatch-dot-d3dff55b\ncrash-0badf00d  on Turing\n",
            lambda path: self.run_temper("report", "night", "-o", "r.json", "--baseline", path),
        )
        self.assertIn("2 unchecked", output)

    def test_model_text_loses_only_bom_and_carriage_returns(self) -> None:
        def read(path: Path) -> str:
            return self.run_temper("perplexity", model, path, "--json")

        model, text = self.make_model(), "Un café.\n\nAnd then another one."
        plain = self.assert_variants_read_equally(text, read, pad=False)
        for other in (text + "\n", text.replace("\n", "\r")):
            self.assertNotEqual(read(self.write_file("other", other)), plain)
        texts = ["a\nb", "a\r\nb", "\ufeffa\nb"]
        self.assertEqual(len({self.run_temper("tokenize", model, stdin=text) for text in texts}), 3)

    def test_logs(self) -> None:
        for name, rig in [
            ("fixed-table", "sim:8x6.1@"),
            ("ieee-dot-ignores-batch", "sim:8.0"),
            ("no-last-capability", "sim:rtx5080"),
        ]:
            log = (ROOT / f"regression/logs/{name}.txt").read_text()
            case = self.assert_variants_read_equally(
                log, lambda path: self.run_temper("triage", path)
            )
            self.assertIn(rig, case)
            self.assertEqual(
                self.run_temper("triage", self.write_file("log", b"\0\xe9" + log.encode())), case
            )
            for variant in make_pasted_variants(log):
                self.assertEqual(self.run_temper("triage", "-", stdin=variant), case, variant)

    def test_error_names_the_line_and_the_cause(self) -> None:
        invalid_cases: list[tuple[str | bytes, int, str]] = [
            (CASE.encode("latin-1"), 1, "0xe9 is not UTF-8"),
            (f"```json\n{CASE}```", 1, "code fence"),
            (CASE.replace("3}", "3},"), 4, "comma before the bracket"),
            (CASE.replace("3}", "3} // Or more."), 3, "no comments"),
            (CASE.replace("3}", "NaN}"), 3, "no bare NaN"),
            (CASE.replace('"add"', "“add”"), 3, "plain double quotes"),
            (CASE[:-4], 3, "truncated"),
            ("", 1, "it is empty"),
        ]
        for contents, line, cause in invalid_cases:
            output = self.run_failing_temper("replay", self.write_file("case.json", contents))
            self.assertIn(cause, output)
            self.assertRegex(output, rf"line {line}\b")

    @unittest.skipIf(os.environ.get("TEMPER_SANITIZERS"), "sanitizers need more address space")
    def test_oversized_file_is_rejected_under_a_memory_limit(self) -> None:
        self.make_model()
        os.truncate(self.write_file("huge", ""), 8 << 30)
        for command, limit in [
            ("replay {}", 256),
            ("triage {}", 256),
            ("perplexity model.gguf {}", 256),
            ("embed model.gguf < {}", 256),
            ("tokenize model.gguf < {}", 256),
            ("run model.gguf < {}", 256),
            ("create terse -f {}", 16),
            ("report . -o r.json --baseline {}", 16),
        ]:
            # A file's size is known at once. A stream has to be read as far as the limit.
            for source, mebibytes in [("huge", 200), ("/dev/zero", 700)]:
                line = f"ulimit -v {mebibytes << 10}; temper {command.format(source)}"
                output = self.run_command("bash", "-c", line).stderr
                self.assertRegex(output, rf"larger than the limit of {limit}\S* MiB", line)

    def test_oversized_model_file_is_rejected(self) -> None:
        for name, limit in [("config.json", 256), ("tokenizer.json", 256), ("tokenizer.model", 64)]:
            directory = self.write_file(
                f"{name}.directory/config.json", '{"model_type": "llama"}'
            ).parent
            os.truncate(self.write_file(f"{directory.name}/{name}", ""), (limit << 20) + 1)
            self.assertIn(
                f"{name}: larger than {limit}", self.run_failing_temper("tokenize", directory)
            )


if __name__ == "__main__":
    unittest.main()
