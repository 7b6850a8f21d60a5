"""The official clients against the server. `ci/clients` installs the Python ones."""

import http.server
import json
import os
import subprocess
import threading
import unittest
from pathlib import Path

import ollama
import openai
from serving import Server, compute_digest, make_synthetic_weights, wait_until

HELLO = [{"role": "user", "content": "hello"}]
GREEDY = {"temperature": 0, "num_predict": 8}


class ClientCase(unittest.TestCase):
    def setUp(self):
        self.server = self.enterContext(Server())
        self.url = f"http://127.0.0.1:{self.server.port}"
        self.weights = Path(self.server.directory.name, "tiny.gguf")
        self.weights.write_bytes(make_synthetic_weights("tiny-llama"))
        self.server.create("tiny", self.weights.read_bytes())
        request = {"model": "tiny", "prompt": "hello", "options": GREEDY, "stream": False}
        self.text = self.server.fetch("/api/generate", request).get_last_record()["response"]
        self.assertTrue(self.text)

    def start_mock_registry(self):
        """Serves the store's model `tiny` under any name, and returns the registry's address."""
        (manifest,) = self.server.store.glob("manifests/*/*/tiny/latest")
        files = {"latest": manifest.read_bytes()}
        for blob in self.server.store.glob("blobs/*"):
            files[compute_digest(blob.read_bytes())] = blob.read_bytes()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                body = files[self.path.rpartition("/")[2]]
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        registry = self.enterContext(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=registry.serve_forever).start()
        self.addCleanup(registry.shutdown)
        return f"127.0.0.1:{registry.server_port}"


class OllamaLibrary(ClientCase):
    def setUp(self):
        super().setUp()
        self.client = ollama.Client(self.url, trust_env=False)
        self.addCleanup(self.client.close)

    def test_generate_chat_and_embed(self):
        client = self.client
        self.assertEqual(client.generate("tiny", "hello", options=GREEDY).response, self.text)
        chunks = list(client.chat("tiny", HELLO, options=GREEDY, stream=True))
        self.assertEqual("".join(chunk.message.content for chunk in chunks), self.text)
        self.assertEqual((chunks[-1].done_reason, chunks[-1].eval_count), ("length", 8))
        self.assertEqual([len(e) for e in client.embed("tiny", ["a", "b"]).embeddings], [256, 256])
        self.assertEqual(len(client.embeddings("tiny", "a").embedding), 256)
        with self.assertRaises(ollama.ResponseError) as raised:
            client.chat("nothing", HELLO)
        self.assertEqual(raised.exception.status_code, 404)

    def test_managing_models(self):
        client = self.client
        files = {"tiny.gguf": client.create_blob(self.weights)}
        client.create("made", files=files, system="Be brief.", parameters={"top_k": 3})
        client.copy("made", "copied")
        client.delete("made")
        self.assertEqual({m.model for m in client.list().models}, {"tiny:latest", "copied:latest"})
        shown = client.show("copied")
        self.assertEqual(shown.parameters.split(), ["top_k", "3"])
        self.assertEqual(shown.modelinfo["llama.block_count"], 2)
        client.generate("copied", keep_alive=-1)
        self.assertEqual([m.model for m in client.ps().models], ["copied:latest"])

    def test_pull(self):
        name = self.start_mock_registry() + "/library/pulled"
        self.client.delete("tiny")
        progress = list(self.client.pull(name, insecure=True, stream=True))
        self.assertIn(self.weights.stat().st_size, [step.completed for step in progress])
        self.assertEqual([step.status for step in progress].index("success"), len(progress) - 1)
        self.assertEqual(self.client.generate(name, "hello", options=GREEDY).response, self.text)


class OpenAiLibrary(ClientCase):
    def setUp(self):
        super().setUp()
        self.client = self.enterContext(openai.OpenAI(base_url=self.url + "/v1", api_key="unused"))

    def test_completions(self):
        client, request = self.client, {"model": "tiny", "temperature": 0, "max_tokens": 8}
        response = client.chat.completions.create(messages=HELLO, **request)
        self.assertEqual(response.choices[0].message.content, self.text)
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(messages=HELLO, **usage, **request)
        self.assertEqual("".join(chunk.choices[0].delta.content for chunk in chunks), self.text)
        self.assertEqual(chunks[-1].choices[0].finish_reason, "length")
        self.assertEqual(last.usage.completion_tokens, 8)
        response = client.completions.create(prompt="hello", **request)
        self.assertEqual(response.choices[0].text, self.text)
        choices = client.completions.create(prompt=["a", "hello"], **request).choices
        self.assertEqual((choices[1].index, choices[1].text), (1, self.text))
        with self.assertRaises(openai.BadRequestError):
            client.chat.completions.create(messages=HELLO, n=0, **request)

    def test_embeddings_and_models(self):
        client = self.client
        from_base64, from_floats = (
            client.embeddings.create(model="tiny", input="a", **choice).data[0].embedding
            for choice in ({}, {"encoding_format": "float"})
        )
        self.assertLess(
            max(abs(a - b) for a, b in zip(from_base64, from_floats, strict=True)), 1e-7
        )
        self.assertEqual([model.id for model in client.models.list()], ["tiny:latest"])
        self.assertEqual(client.models.retrieve("library/tiny").owned_by, "library")
        self.assertRaises(openai.NotFoundError, client.models.retrieve, "nothing")


@unittest.skipUnless("OLLAMA" in os.environ, "$OLLAMA names no program")
class OllamaProgram(ClientCase):
    def run_ollama(self, *arguments):
        environment = {"OLLAMA_HOST": self.url, "HOME": self.server.directory.name}
        command = [os.environ["OLLAMA"], *arguments]
        result = subprocess.run(command, env=environment, input="", capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def test_model_lifecycle(self):
        modelfile = Path(self.server.directory.name, "Modelfile")
        modelfile.write_text("FROM ./tiny.gguf\nPARAMETER temperature 0\nPARAMETER num_predict 8\n")
        self.server.fetch("/api/delete", {"model": "tiny"}, "DELETE")
        self.run_ollama("create", "made", "-f", str(modelfile))
        self.run_ollama("cp", "made", "copied")
        self.run_ollama("rm", "made")
        self.assertRegex(self.run_ollama("list"), r"\ncopied:latest +\w{12}")
        self.assertRegex(self.run_ollama("show", "copied"), r"architecture +llama")
        self.assertIn(self.text.strip(), self.run_ollama("run", "--nowordwrap", "copied", "hello"))
        self.assertRegex(self.run_ollama("ps"), r"copied:latest .* 100% CPU +2048 +4 minutes")
        self.run_ollama("stop", "copied")
        wait_until(lambda: not self.server.get_runner_pids())

    def test_pull_and_embed(self):
        self.run_ollama("pull", "--insecure", self.start_mock_registry() + "/library/pulled")
        self.assertIn("library/pulled:latest", self.run_ollama("list"))
        self.server.create("bert", make_synthetic_weights("tiny-bert"))
        self.assertEqual(len(json.loads(self.run_ollama("run", "bert", "hello"))), 256)


if __name__ == "__main__":
    unittest.main()
