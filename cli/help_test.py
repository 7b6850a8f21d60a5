"""Suggestions for misspelt arguments, and completion in bash.

docs_test.py runs the example of each command's help.
"""

import unittest

from program_testing import PROGRAM, ROOT, ProgramTest


class Help(ProgramTest):
    def test_misspelt_name_suggests_the_nearest(self) -> None:
        self.write_file("op", '{"format": 1, "nodes": [{"id": "a", "op": "inptu"}]}')
        self.write_file("key", '{"format": 1, "nodes": [], "reserv": 1}')
        for arguments, suggestion in [
            (["fuz"], "fuzz"),
            (["fuzz", "--tme", "3s"], "--time"),
            (["fuzz", "--tme=3s"], "--time"),
            (["fuzz", "-seed", "3"], "--seed"),
            (["replay", "--jsno", "case.json"], "--json"),
            (["devices", "--rig", "sim:rtx508"], "rtx5080"),
            (["replay", "op"], "input"),
            (["replay", "key"], "reserve"),
        ]:
            self.assertIn(f"did you mean '{suggestion}'?", self.run_failing_temper(*arguments))

    def test_bash_completes_commands_and_flags(self) -> None:
        script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _temper "$1"
                    echo "${COMPREPLY[@]}" """
        source = ROOT / "cli/completions/temper.bash"
        (self.directory / "bin").symlink_to(PROGRAM.parent)
        for words, expected in [(["rep"], "replay report"), (["fuzz", "--pro"], "--profile")]:
            result = self.run_command("bash", "-c", script, source, "~/bin/temper", *words)
            self.assertEqual(result.stdout.strip(), expected)

    def test_error_names_missing_directory_as_typed(self) -> None:
        output = self.run_failing_temper(
            "triage", ROOT / "regression/logs/fixed-table.txt", "-o", "no/case"
        )
        self.assertIn("cannot create 'no/case': No such file", output)

    def test_replay_describes_a_model_case(self) -> None:
        self.write_file(
            "case", '{"format": 1, "model": {"layers": 2}, "requests": [{"prompt": [5]}]}'
        )
        self.assertIn("a llama model of 2 layers: 1 request,", self.run_temper("replay", "case"))


if __name__ == "__main__":
    unittest.main()
