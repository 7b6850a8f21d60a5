"""Tests of `run` and the store's commands, with a mock hub. Needs only Python."""

import json
import os
import subprocess
import tarfile
import tempfile
import unittest
from pathlib import Path

from mock_hub import COMMIT, MockHub
from serving import Server, get_temper_path

# Written by version 0.1.0. It has `terse`, from a Modelfile; a copy of it; the downloaded files of
# two hub models; and a pull of hf.co/owner/lossy, whose conversion dropped `add_prefix_space`.
# expected.json is that version's output.
OLD_STORE = Path(__file__).parents[2] / "store/testdata/store-0.1.0.tar.gz"
GREEDY = ("-n", "6", "--temperature", "0", "--rig", "cpu", "--threads", "1", "--json")


class CommandCase(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        with tarfile.open(OLD_STORE) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(self.directory)
        self.expected = json.loads((self.directory / "expected.json").read_text())
        self.sources = {
            name: self.directory / "store/hf.co/owner" / name / COMMIT
            for name in ("plain", "lossy")
        }
        repositories = {
            f"owner/{name}": {path.name: path.read_bytes() for path in source.iterdir()}
            for name, source in self.sources.items()
        }
        self.hub = self.enterContext(MockHub(repositories))
        self.environment = {
            name: value for name, value in os.environ.items() if "SAN_OPTIONS" in name
        } | {"HOME": str(self.directory), "HF_ENDPOINT": self.hub.url}

    def run_temper(self, *arguments, stdin=""):
        return subprocess.run(
            [get_temper_path(), *map(str, arguments)],
            env=self.environment,
            input=stdin,
            capture_output=True,
            text=True,
        )

    def get_output(self, *arguments, stdin=""):
        result = self.run_temper(*arguments, stdin=stdin)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def get_json(self, *arguments, stdin=""):
        return json.loads(self.get_output(*arguments, stdin=stdin))

    def assert_fails(self, expected_text, *arguments, stdin=""):
        result = self.run_temper(*arguments, stdin=stdin)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn(expected_text, result.stderr)

    def list_names(self):
        return {json.loads(line)["name"] for line in self.get_output("list", "--json").splitlines()}


class OldStore(CommandCase):
    def setUp(self):
        super().setUp()
        self.environment["TEMPER_MODELS"] = str(self.directory / "store")

    def test_models_open_with_their_settings_and_results(self):
        shown = self.get_json("show", "terse", "--json")
        self.assertEqual({key: shown[key] for key in self.expected["show"]}, self.expected["show"])
        for name, key in [
            ("terse", "terse"),
            ("me/copy:v1", "terse"),
            ("hf.co/owner/plain", "download"),
        ]:
            result = self.get_json("run", name, "Hi", *GREEDY)
            self.assertEqual({key: result[key] for key in self.expected[key]}, self.expected[key])
        self.assertEqual(self.hub.downloaded_files, [])

    def test_downloads_are_listed_and_removable(self):
        names = {
            "terse:latest",
            "me/copy:v1",
            "hf.co/owner/lossy:latest",
            "hf.co/owner/plain:latest",
        }
        self.assertEqual(self.list_names(), names)
        self.get_output("rm", *names)
        files = [path.name for path in (self.directory / "store").rglob("*") if path.is_file()]
        self.assertEqual(files, ["lock"])

    def test_pull_repairs_a_lossy_conversion(self):
        name = "hf.co/owner/lossy"
        expected = self.get_output("tokenize", self.sources["lossy"], stdin="Hi")
        self.assertNotEqual(self.get_output("tokenize", name, stdin="Hi"), expected)
        self.get_output("pull", name)
        self.assertEqual(self.get_output("tokenize", name, stdin="Hi"), expected)
        self.assertEqual(self.hub.downloaded_files, [])  # It reused the downloaded files.


class Commands(CommandCase):
    def test_run_stores_a_hub_model(self):
        result = self.get_json("run", "https://huggingface.co/owner/plain", "Hi", *GREEDY)
        self.assertEqual(result["tokens"], self.expected["download"]["tokens"])
        self.assertEqual(self.list_names(), {"hf.co/owner/plain:latest"})
        self.environment["HF_HUB_OFFLINE"] = "1"
        self.get_output("run", "huggingface.co/owner/plain", "Hi", *GREEDY)
        self.assert_fails("HF_HUB_OFFLINE", "pull", "hf.co/owner/plain")
        self.get_output("rm", "hf.co/owner/plain")
        self.assertEqual(self.list_names(), set())

    def test_run_joins_standard_input_and_arguments(self):
        def get_prompt(*words, stdin=""):
            command = ("run", self.sources["plain"], *words, *GREEDY)
            return self.get_json(*command, stdin=stdin)["prompt_tokens"]

        expected = get_prompt("a b c")
        self.assertEqual(get_prompt("a", "b", "c"), expected)
        self.assertEqual(get_prompt("b", "c", stdin="a"), expected)
        self.assertEqual(get_prompt(stdin="a b c"), expected)
        self.assertEqual(get_prompt("[a,b]"), get_prompt(stdin="[a,b]"))

    def test_token_comes_from_the_environment_or_the_login_file(self):
        def get_authorizations(**variables):
            self.environment |= variables
            self.hub.authorizations.clear()
            self.get_output("pull", "hf.co/owner/plain")
            return self.hub.authorizations

        self.assertEqual(get_authorizations(), {""})
        for directory in (".cache/huggingface", "xdg/huggingface", "hub"):
            (self.directory / directory).mkdir(parents=True)
            (self.directory / directory / "token").write_text(directory + "\n")
        self.assertEqual(get_authorizations(), {"Bearer .cache/huggingface"})
        self.assertEqual(get_authorizations(XDG_CACHE_HOME="~/xdg"), {"Bearer xdg/huggingface"})
        self.assertEqual(get_authorizations(HF_HOME="~/hub"), {"Bearer hub"})
        self.assertEqual(get_authorizations(HF_TOKEN="set"), {"Bearer set"})
        self.assertEqual(get_authorizations(HF_HUB_DISABLE_IMPLICIT_TOKEN="1"), {""})

    def test_create_from_synthetic_and_hub_names(self):
        settings = (
            f"PARAMETER num_gpu {2**62}\nPARAMETER num_ctx {2**62}\nPARAMETER num_batch {2**62}"
        )
        for source in ("synthetic:tiny-llama:f16", "hf.co/owner/plain"):
            self.get_output("create", "new", "-f", "-", stdin=f"FROM {source}\n{settings}")
            self.assertTrue(self.get_json("run", "new", "Hi", *GREEDY)["tokens"])

    def create_weights(self, **config):
        """Converts the model `plain`, with `config` merged into its own, and returns the GGUF."""
        path = self.sources["plain"] / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        self.get_output("create", "converted", "-f", "-", stdin=f"FROM {path.parent}")
        return Path(self.get_json("show", "converted", "--json")["weights"]).read_bytes()

    def test_server_uses_an_extended_context(self):
        yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
        server = self.enterContext(Server())
        server.create("m", self.create_weights(max_position_embeddings=64, rope_scaling=yarn))
        for size, status in ((256, 200), (257, 400)):
            body = {"model": "m", "prompt": "a" * size, "raw": True, "options": {"num_ctx": 999}}
            self.assertEqual(server.fetch("/api/generate", body).status, status)

    def test_create_and_serve_name_a_missing_pre_tokenizer(self):
        weights = self.create_weights()
        for key in (b"tokenizer.ggml.pre", b"tokenizer.temper.pipeline"):
            weights = weights.replace(key, key.replace(b"tokenizer", b"unrelated"))
        body = {"model": "m", "prompt": "a", "options": {"num_predict": 1}}
        for flags, status in (([], 400), (["--pre-tokenizer", "gpt-2"], 200)):
            server = self.enterContext(Server(*flags))
            server.create("m", weights)
            self.assertEqual(server.fetch("/api/generate", body).status, status)
        self.assertIn("--pre-tokenizer", server.run("run", "m", "a").stderr)
        server.run("create", "n", "-f", "-", "--pre-tokenizer", "gpt-2", stdin="FROM m")
        self.assertEqual(server.run("run", "n", "a", "-n", "1").returncode, 0)

    def test_errors_name_a_command_that_works(self):
        self.assert_fails("temper pull hf.co/", "pull", "llama3.2")
        self.assert_fails("temper pull base", "create", "new", "-f", "-", stdin="FROM base")

    def test_exported_modelfile_recreates_the_model(self):
        text = 'SYSTEM """a "b"\n# c\n"""\nPARAMETER stop " "\nPARAMETER top_p 0.1\nLICENSE MIT\n'
        self.get_output("create", "a", "-f", "-", stdin=f"FROM {self.sources['plain']}\n{text}")
        self.get_output("create", "b", "-f", "-", stdin=self.get_output("show", "a", "--modelfile"))
        digests = {self.get_json("show", name, "--json")["digest"] for name in "ab"}
        self.assertEqual(len(digests), 1)


if __name__ == "__main__":
    unittest.main()
