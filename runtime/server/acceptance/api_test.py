"""Tests of the HTTP and WebSocket APIs, with real runner processes. Needs only Python."""

import collections
import functools
import json
import math
import os
import signal
import struct
import unittest
from concurrent.futures import ThreadPoolExecutor

from serving import (
    Server,
    WebSocket,
    compute_digest,
    is_final_record,
    make_synthetic_weights,
    read_response,
    wait_until,
)

get_weights = functools.cache(make_synthetic_weights)
GREEDY = {"temperature": 0, "num_predict": 8}
HELLO = [{"role": "user", "content": "hello"}]
SHORT = {"model": "tiny", "prompt": "hello", "options": GREEDY}
# It repeats one token until the context is full, which takes a second or more.
ENDLESS = {"model": "tiny", "prompt": "hello", "options": {"temperature": 0}}


def get_long_context_weights():
    key = b"llama.context_length" + struct.pack("<I", 4)  # GGUF's type of u32.
    old, new = (key + struct.pack("<I", length) for length in (2048, 131072))
    return get_weights("tiny-llama").replace(old, new)


def corrupt_silently(store, digest):
    """Flips a bit of a blob, and updates its verification stamp as if no timestamp had changed."""
    blob = store / "blobs" / digest.replace(":", "-")
    blob.chmod(0o600)
    with blob.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-2, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    status = blob.stat()
    times = ["{}.{}".format(*divmod(t, 10**9)) for t in (status.st_mtime_ns, status.st_ctime_ns)]
    stamp = store / "verified" / f"{digest.removeprefix('sha256:')}-{status.st_ino}"
    assert stamp.exists()
    stamp.write_text(f"{status.st_dev} {status.st_size} {' '.join(times)}\n")


def join_text(records):
    return "".join(record["response"] for record in records)


class ServerCase(unittest.TestCase):
    def start_server(self, *flags, **fields):
        self.server = self.enterContext(Server(*flags))
        self.server.create("tiny", get_weights("tiny-gemma3"), **fields)
        return self.server

    def assert_rejected(self, response, status, expected_text):
        self.assertEqual(response.status, status, response.body)
        self.assertIn(expected_text, json.dumps(response.get_last_record()["error"]))

    def wait_for_metric(self, name, value):
        wait_until(lambda: self.server.get_metric(name) == value)

    def suspend_runner(self):
        self.server.fetch("/api/generate", SHORT)
        self.server.signal_runners(signal.SIGSTOP)


class Completions(ServerCase):
    def test_every_route_gives_the_text_of_temper_run(self):
        server = self.start_server()
        sampling = {"temperature": 1.5, "seed": 3}
        flags = ["--temperature", "1.5", "--seed", "3", "-n", "30", "--rig", "cpu", "--json"]
        text = json.loads(server.run("run", "tiny", "hello", *flags).stdout)["text"]
        self.assertGreater(len(set(text)), 8)
        native = {"model": "tiny", "options": sampling | {"num_predict": 30}, "keep_alive": 0}
        openai = {"model": "tiny", "max_completion_tokens": 30, "keep_alive": 0, **sampling}
        for stream in (False, True):
            with self.subTest(stream=stream):

                def fetch(path, body, stream=stream):
                    return server.fetch(path, body | {"stream": stream}).get_records()

                self.assertEqual(
                    join_text(fetch("/api/generate", native | {"prompt": "hello"})), text
                )
                records = fetch("/api/chat", native | {"messages": HELLO})
                self.assertEqual("".join(r["message"]["content"] for r in records), text)
                self.assertEqual([r["done"] for r in records].count(True), 1)
                records = fetch("/v1/chat/completions", openai | {"messages": HELLO})
                key = "delta" if stream else "message"
                chunks = [r["choices"][0][key]["content"] for r in records if "choices" in r]
                self.assertEqual("".join(chunks), text)

    def test_request_options_override_the_modelfile(self):
        server = self.start_server(parameters={"num_predict": 3, "temperature": 0})
        request = {"model": "tiny", "prompt": "a"}
        self.assertEqual(server.fetch("/api/generate", request).get_last_record()["eval_count"], 3)
        self.assertEqual(
            server.fetch("/v1/completions", request).get_last_record()["usage"][
                "completion_tokens"
            ],
            3,
        )
        self.assertEqual(server.fetch("/api/generate", SHORT).get_last_record()["eval_count"], 8)

    def test_context_continues_an_exchange_from_the_cache(self):
        server = self.start_server()
        context = server.fetch("/api/generate", SHORT).get_last_record()["context"]
        later = server.fetch("/api/generate", SHORT | {"context": context}).get_last_record()[
            "context"
        ]
        self.assertEqual(later[: len(context)], context)
        self.assertEqual(server.get_metric("reused_tokens"), len(context))
        self.assert_rejected(
            server.fetch("/api/generate", SHORT | {"context": [5000]}), 400, "5000"
        )

    def test_embeddings_are_normalized_and_do_not_affect_completions(self):
        server = self.start_server()
        server.create("bert", get_weights("tiny-bert"))
        for model in ("bert", "tiny"):
            request = {"model": model, "input": list("abcdefghi"), "dimensions": 5}
            vectors = server.fetch("/api/embed", request).get_last_record()["embeddings"]
            complete = server.fetch(
                "/api/embeddings", {"model": model, "prompt": "i"}
            ).get_last_record()
            start = complete["embedding"][:5]
            self.assertEqual(len(vectors), 9)
            self.assertLess(math.dist(vectors[8], [x / math.hypot(*start) for x in start]), 0.01)
        self.assert_rejected(server.fetch("/api/generate", SHORT | {"model": "bert"}), 400, "")

        long = ENDLESS | {"options": {"temperature": 1.5, "seed": 1, "num_predict": 200}}
        sequential_text = join_text(
            server.fetch("/api/generate", long | {"keep_alive": 0}).get_records()
        )
        connection = server.send("/api/generate", long)
        self.assertEqual(server.fetch("/api/embed", {"model": "tiny", "input": "a"}).status, 200)
        self.assertEqual(join_text(read_response(connection).get_records()), sequential_text)

    def test_embedding_does_not_wait_for_a_long_completion(self):
        server = self.start_server()
        with WebSocket(server) as socket:
            socket.send(id="long", type="generate", **ENDLESS)
            next(iter(socket))
            socket.send(id="embed", type="embed", model="tiny", input="a")
            self.assertEqual(next(filter(is_final_record, socket))["id"], "embed")

    def test_unsupported_fields_give_400_with_their_name(self):
        server = self.start_server()
        chat = {"model": "tiny", "messages": HELLO}
        image = {"type": "image_url", "image_url": {"url": "data:,"}}
        for path, body, expected_text in [
            ("/api/create", {"model": "new", "system": "s" * 99, "quantize": 5}, "quantize"),
            ("/api/create", {"model": "new", "from": "tiny", "template": "{{ if"}, "template"),
            ("/api/chat", chat | {"tools": [{"type": "function"}]}, "tools"),
            ("/api/chat", chat | {"format": "yaml"}, "format"),
            ("/api/chat", chat | {"think": True}, "thinking"),
            ("/api/chat", chat | {"temperature": 0}, "options"),
            ("/api/embeddings", {"model": "tiny", "input": "a"}, "input"),
            ("/api/create", {"model": "x", "from": "tiny", "parameters": {"min_p": 2}}, "min_p"),
            ("/v1/chat/completions", chat | {"repetition_penalty": 2}, "repetition_penalty"),
            ("/v1/completions", {"model": "tiny", "prompt": ["a", "1" * 3000]}, "context"),
            ("/v1/embeddings", {"model": "tiny", "input": [[5], [99999]]}, "input 1: token 99999"),
            ("/api/chat", chat | {"top_logprobs": 2}, "logprobs"),
            ("/api/chat", chat | {"messages": [HELLO[0] | {"images": ["AA=="]}]}, "images"),
            ("/api/chat", chat | {"messages": [{"role": "robot"}]}, "role"),
            ("/api/generate", SHORT | {"suffix": "}"}, "suffix"),
            ("/api/generate", SHORT | {"template": "{{ if }}"}, ""),
            ("/api/generate", SHORT | {"options": {"top_p": 7}}, "top_p"),
            ("/api/generate", b"[" * 100, "nested"),
            ("/api/generate", b'{"model":"\xff"}', "UTF-8"),
            ("/api/create", {"model": "x", "from": "tiny", "adapters": {"a": "b"}}, "adapters"),
            ("/v1/chat/completions", chat | {"best_of": 2}, "must be 1"),
            ("/v1/chat/completions", chat | {"tool_choice": "required"}, "tool_choice"),
            ("/v1/chat/completions", chat | {"response_format": {"type": "yaml"}}, "format"),
            (
                "/v1/chat/completions",
                chat | {"messages": [HELLO[0] | {"content": [image]}]},
                "image",
            ),
        ]:
            with self.subTest(body=body):
                self.assert_rejected(server.fetch(path, body), 400, expected_text)
        self.assertEqual(server.get_metric("loads"), 0)
        unused = {"tools": [], "format": "", "think": False, "images": None, "options": GREEDY}
        self.assertEqual(server.fetch("/api/chat", chat | unused).status, 200)

    def test_version_is_that_of_the_api(self):
        version = self.start_server().fetch("/api/version").get_last_record()
        self.assertEqual(version.keys(), {"version", "temper_version"})
        self.assertGreaterEqual(tuple(map(int, version["version"].split("."))), (0, 24, 0))

    def test_final_assistant_message_is_continued(self):
        server = self.start_server()

        def count_tokens(*messages):
            body = {"model": "tiny", "messages": [*HELLO, *messages], "options": GREEDY}
            return server.fetch("/api/chat", body).get_last_record()["prompt_eval_count"]

        # The generation prompt, a space and three digits.
        self.assertEqual(count_tokens({"role": "assistant", "content": "123"}), count_tokens() + 4)

    def test_openai_prompts_may_be_lists_and_token_arrays(self):
        server = self.start_server()
        request = {"model": "tiny", "temperature": 1.5, "seed": 1, "max_tokens": 8}

        def complete(prompt, stream=False):
            texts = collections.defaultdict(str)
            body = request | {"prompt": prompt, "stream": stream}
            for record in server.fetch("/v1/completions", body).get_records():
                for choice in record.get("choices", []):
                    texts[choice["index"]] += choice["text"]
            return [texts[index] for index in range(len(texts))]

        expected = complete("a") + complete("hello")
        self.assertEqual(len(set(expected)), 2)
        tokens = [
            json.loads(server.run("run", "tiny", text, "-n", "1", "--json").stdout)["prompt_tokens"]
            for text in ("a", "hello")
        ]
        for stream in (False, True):
            self.assertEqual(complete(["a", "hello"], stream), expected)
            self.assertEqual(complete(tokens, stream), expected)
            self.assertEqual(complete(tokens[1], stream), expected[1:])
        usage = server.fetch("/v1/completions", request | {"prompt": tokens}).get_last_record()[
            "usage"
        ]
        self.assertEqual(usage["prompt_tokens"], sum(map(len, tokens)))

    def test_token_arrays_embed_as_their_text(self):
        server = self.start_server()
        server.create("bert", get_weights("tiny-bert"))

        def embed(value):
            return server.fetch(
                "/v1/embeddings", {"model": "bert", "input": value}
            ).get_last_record()["data"]

        tokens = json.loads(server.run("tokenize", "bert", "--json", stdin="a b c").stdout)[
            "tokens"
        ]
        self.assertEqual(embed(tokens), embed("a b c"))
        self.assertEqual(embed([tokens, tokens]), embed(["a b c"] * 2))

    def test_long_text_is_embedded_in_windows(self):
        server = self.start_server()
        server.create("bert", get_weights("tiny-bert"))

        def embed(*texts, **fields):
            body = {"model": "bert", "input": texts, "options": {"num_ctx": 12}, **fields}
            return server.fetch("/api/embed", body)

        first, second = " ".join("a" * 11), " ".join("b" * 11)  # With BOS, each fills a window.
        joined = f"{first} {second}"
        self.assert_rejected(embed(first, joined, truncate=False), 400, "input 1")
        self.assertEqual(server.get_metric("loads"), 0)
        result = embed(first, joined, second).get_last_record()
        self.assertEqual(result["windows"], [1, 2, 1])
        left, both, _ = result["embeddings"]
        unnormalized = [
            server.fetch("/api/embeddings", {"model": "bert", "prompt": text}).get_last_record()[
                "embedding"
            ]
            for text in (first, second)
        ]
        total = list(map(sum, zip(*unnormalized, strict=True)))
        self.assertLess(math.dist(both, [x / math.hypot(*total) for x in total]), 1e-3)
        self.assertGreater(math.dist(both, left), 0.1)
        truncated = embed(joined, truncate=True).get_last_record()
        self.assertEqual((truncated["embeddings"], truncated["truncated"]["tokens"]), ([left], 11))

    def test_show_never_exports_other_settings(self):
        server = self.start_server(system='a"""\nb')
        self.assertIn(
            "cannot represent this model's SYSTEM", server.run("show", "tiny", "--modelfile").stderr
        )
        shown = server.fetch("/api/show", {"model": "tiny"}).get_last_record()
        self.assertEqual(shown["modelfile"], "FROM tiny:latest\n")


class Speculation(ServerCase):
    def test_draft_model_changes_no_reply(self):
        request = SHORT | {"options": {"seed": 3, "num_predict": 40}}
        replies = set()
        for flags in (["--no-speculation"], [], ["--draft", "synthetic:tiny-llama:q4_0"]):
            server = self.start_server(*flags)
            replies.add(join_text(server.fetch("/api/generate", request).get_records()))
            self.assertNotIn("draft model", server.log.read_text())
        self.assertEqual(len(replies), 1)

    def test_model_with_another_vocabulary_runs_without_the_draft_model(self):
        server = self.start_server("--draft", "synthetic:smollm2-135m:q4_0")
        self.assertTrue(server.fetch("/api/generate", SHORT).get_last_record()["done"])
        self.assertIn("runs without the draft model", server.log.read_text())


class Context(ServerCase):
    def test_context_length_boundary(self):
        server = self.start_server()
        server.fetch("/api/generate", SHORT)  # Loads a longer context, which must have no effect.

        def fetch(tokens, **fields):  # BOS, and a token for each digit.
            options = {"num_ctx": 64, "temperature": 0}
            body = SHORT | {"prompt": "1" * (tokens - 1), "raw": True, "options": options}
            return server.fetch("/api/generate", body | fields)

        for tokens in (63, 64):
            last = fetch(tokens, truncate=True).get_last_record()
            self.assertEqual((last["prompt_eval_count"], last["done_reason"]), (tokens, "length"))
            self.assertEqual(last["eval_count"], 65 - tokens)
            self.assertNotIn("truncated", last)
        for tokens in (65, 1_474_469):
            self.assert_rejected(fetch(tokens), 400, f"{tokens} tokens, and the context holds 64")
            last = fetch(tokens, truncate=True).get_last_record()
            self.assertEqual(last["prompt_eval_count"] + last["truncated"]["tokens"], tokens)
        self.assertEqual(server.get_metric("loads"), 1)

    def test_overlong_prompt_loads_no_model(self):
        server = self.start_server()
        for size in (3000, 15_000_000):
            response = server.fetch("/api/generate", SHORT | {"prompt": "1" * size})
            self.assert_rejected(response, 400, "the context holds 2048")
            self.assertNotIn(b"num_ctx", response.body)
        self.assertEqual((server.get_metric("loads"), server.get_metric("runners")), (0, 0))

    def test_truncation_leaves_space_for_the_completion(self):
        options = {"num_ctx": 190, "num_predict": 50, "temperature": 0}
        body = SHORT | {"prompt": "1" * 184, "raw": True, "truncate": True, "options": options}
        final = self.start_server().fetch("/api/generate", body).get_last_record()
        self.assertEqual((final["eval_count"], final["truncated"]["tokens"]), (50, 45))

    def test_default_context_grows_for_a_long_prompt(self):
        body = SHORT | {"model": "long", "prompt": "1" * 4200}
        server = self.start_server("--context", "4096")
        server.create("long", get_long_context_weights())
        self.assert_rejected(server.fetch("/api/generate", body), 400, "raise num_ctx")
        server = self.start_server()
        server.create("long", get_long_context_weights())
        self.assertEqual(server.fetch("/api/generate", body).get_last_record()["eval_count"], 8)
        self.assertEqual(
            server.fetch("/api/ps").get_last_record()["models"][0]["context_length"], 8192
        )

    def test_large_num_ctx_loads_fewer_sequences_or_a_shorter_context(self):
        # One sequence of 131072 tokens has 128 MiB of KV cache.
        body = SHORT | {"model": "long", "options": GREEDY | {"num_ctx": 131072}}
        for memory, is_full_context in (("300MiB", True), ("100MiB", False)):
            server = self.start_server("--memory", memory)
            server.create("long", get_long_context_weights())
            self.assertTrue(server.fetch("/api/generate", body).get_last_record()["done"])
            (loaded,) = server.fetch("/api/ps").get_last_record()["models"]
            self.assertEqual(loaded["context_length"] == 131072, is_full_context)

    def test_sliding_window_text_is_unchanged_by_concurrency_and_prefix_reuse(self):
        server = self.start_server("--parallel", "3", "--context", "1024")
        options = {"temperature": 0, "num_predict": 12, "presence_penalty": 100}
        # All far longer than the window of 32, and each a prefix of the previous one.
        story = " ".join(map(str, range(220)))
        requests = [SHORT | {"prompt": story[:n], "options": options} for n in range(700, 0, -120)]

        def fetch(request):
            return join_text(server.fetch("/api/generate", request).get_records())

        sequential_text = [fetch(request | {"keep_alive": 0}) for request in requests]
        self.assertGreater(len(set(sequential_text)), 1)
        self.assertEqual(list(map(fetch, requests)), sequential_text)
        with ThreadPoolExecutor(6) as threads:
            self.assertEqual(list(threads.map(fetch, requests * 2)), sequential_text * 2)


class Failures(ServerCase):
    def test_disconnect_cancels_the_request(self):
        server = self.start_server("--parallel", "1")
        self.suspend_runner()
        running = server.send("/api/generate", ENDLESS | {"stream": False})
        self.wait_for_metric("requests_running", 1)
        queued = server.send("/api/generate", ENDLESS | {"stream": False})
        self.wait_for_metric("requests_waiting", 1)
        queued.close()
        self.wait_for_metric("requests_waiting", 0)
        running.close()
        server.signal_runners(signal.SIGCONT)
        streaming = server.send("/api/generate", ENDLESS)
        streaming.getresponse().close()
        streaming.close()
        self.wait_for_metric('requests_total{route="/api/generate",status="499"}', 3)
        self.assertEqual(
            (server.get_metric("requests_running"), server.get_metric("reply_tokens")), (0, 8)
        )

    def test_a_full_queue_is_a_503(self):
        server = self.start_server("--parallel", "1", "--max-queue", "1")
        self.suspend_runner()
        connections = [server.send("/api/generate", SHORT) for _ in range(2)]
        self.wait_for_metric("requests_waiting", 1)
        self.assert_rejected(server.fetch("/api/generate", SHORT), 503, "busy")
        server.signal_runners(signal.SIGCONT)
        self.assertEqual(
            [read_response(connection).get_last_record()["done"] for connection in connections],
            [True, True],
        )

    def test_a_killed_runner_ends_its_streams_with_an_error(self):
        server = self.start_server()
        for path in ("/api/generate", "/v1/completions"):
            connection = server.send(path, ENDLESS | {"stream": True})
            with connection.getresponse() as response:
                server.signal_runners(signal.SIGKILL)
                last = response.read().strip().splitlines()[-1]
            connection.close()
            self.assertRegex(last, rb'{"error":.*ended with signal 9')
            self.assertTrue(server.fetch("/api/generate", SHORT).get_last_record()["done"])

    def test_stopping_the_server_ends_streams_and_runners(self):
        server = self.start_server()
        connection = server.send("/api/generate", ENDLESS)
        with connection.getresponse() as response:
            (runner,) = server.get_runner_pids()
            server.process.terminate()
            self.assertIn(b"cancelled", response.read().splitlines()[-1])
        connection.close()
        server.process.wait()
        self.assertRaises(FileNotFoundError, open, f"/proc/{runner}/stat")

    def test_models_are_evicted_when_memory_fits_one(self):
        size = 0
        for flags in ([], ["--memory"]):
            server = self.start_server(*flags, *[str(size + 1)] * len(flags))
            server.create("other", get_weights("tiny-llama"))
            for model in ("other", "tiny"):
                self.assertTrue(
                    server.fetch("/api/generate", SHORT | {"model": model}).get_last_record()[
                        "done"
                    ]
                )
            loaded = server.fetch("/api/ps").get_last_record()["models"]
            self.assertEqual(len(loaded), 1 if flags else 2)
            size = max(model["size"] for model in loaded)

    def test_corrupted_weights_give_an_error(self):
        server = self.start_server()
        complete = get_weights("tiny-gemma3")
        middle = len(complete) // 4 * 2
        server.create(
            "nan", complete[:middle] + struct.pack("<e", math.nan) + complete[middle + 2 :]
        )
        self.assert_rejected(server.fetch("/api/generate", SHORT | {"model": "nan"}), 500, "")
        self.assert_rejected(server.fetch("/api/embed", {"model": "nan", "input": "a"}), 500, "")

        self.assertEqual(server.fetch("/api/generate", SHORT | {"keep_alive": 0}).status, 200)
        blob = server.store / "blobs" / compute_digest(complete).replace(":", "-")
        blob.chmod(0o600)
        with blob.open("r+b") as file:
            file.seek(middle)
            file.write(bytes([complete[middle] ^ 1]))
        self.assert_rejected(server.fetch("/api/generate", SHORT), 500, "corrupted")

    def test_silent_corruption_of_large_weights_gives_an_error(self):
        server = self.start_server()
        weights = [get_weights(shape) + bytes(16 << 20) for shape in ("tiny-bert", "tiny-gemma3")]
        for name, contents in zip(("encoder", "decoder"), weights, strict=True):
            server.create(name, contents)
            corrupt_silently(server.store, compute_digest(contents))
        self.assert_rejected(
            server.fetch("/api/embed", {"model": "encoder", "input": "a"}), 500, "corrupted"
        )
        *_, final = server.fetch("/api/generate", SHORT | {"model": "decoder"}).get_records()
        self.assertIn("corrupted", final["error"])
        server.create("decoder", weights[1])
        self.assertEqual(server.run("run", "decoder", "a", "-n", "1").returncode, 0)
        corrupt_silently(server.store, compute_digest(weights[1]))
        result = server.run("run", "decoder", "a", "-n", "1", "--json")
        self.assertEqual((result.returncode, result.stdout), (2, ""))
        self.assertIn("corrupted", result.stderr)


class Sockets(ServerCase):
    def test_websocket_calls_each_get_one_final_record(self):
        with WebSocket(self.start_server()) as socket:
            self.suspend_runner()
            socket.send(id="long", type="generate", **ENDLESS)
            socket.send(id="long", type="generate", **SHORT)
            self.assertIsNone(next(iter(socket))["id"])
            socket.send(id="chat", type="chat", model="tiny", messages=HELLO, options=GREEDY)
            socket.send(id="embed", type="embed", model="tiny", input="a")
            socket.send(id="lost", type="generate", model="nothing")
            socket.send(id="odd", type="pull")
            socket.send(id="long", type="cancel")
            self.server.signal_runners(signal.SIGCONT)
            final_statuses = {}
            for record in socket:
                self.assertNotIn(record["id"], final_statuses)
                if is_final_record(record):
                    final_statuses[record["id"]] = record.get("status", 200)
                if len(final_statuses) == 5:
                    break
            self.assertEqual(final_statuses, dict(long=499, chat=200, embed=200, lost=404, odd=400))
            socket.send(id="long", type="generate", **ENDLESS)
            self.assertFalse(next(iter(socket))["done"])
        self.wait_for_metric('requests_total{route="/api/ws call",status="499"}', 2)

    def test_foreign_origin_and_host_are_rejected(self):
        server = self.start_server()
        foreign = {"Origin": "https://other.example"}
        self.assert_rejected(server.fetch("/api/generate", SHORT, headers=foreign), 403, "origin")
        self.assert_rejected(
            server.fetch("/api/tags", headers={"Host": "other.example"}), 403, "host"
        )
        with WebSocket(server, foreign["Origin"]) as socket:
            self.assertEqual(socket.status, 403)
        local = {"Origin": "http://localhost:3000", "Access-Control-Request-Headers": "x-a"}
        headers = server.fetch("/api/chat", method="OPTIONS", headers=local).headers
        self.assertEqual(headers["Access-Control-Allow-Origin"], local["Origin"])
        self.assertEqual(headers["Access-Control-Allow-Headers"], "x-a")

    def test_api_key_is_required_except_for_health(self):
        server = self.enterContext(Server(api_key="sesame"))
        for key, status in (("", 401), ("Bearer sesamE", 401), ("Bearer sesame", 200)):
            self.assertEqual(
                server.fetch("/v1/models", headers={"Authorization": key}).status, status
            )
        with WebSocket(server) as socket:
            self.assertEqual(socket.status, 401)
        self.assertEqual(server.fetch("/health").status, 200)
        self.assertEqual(server.run("ps").returncode, 0)

    def test_limits_on_size_and_time(self):
        server = self.enterContext(Server("--client-timeout", "1s"))
        post = b"POST /api/generate HTTP/1.1\r\n"
        chunks = b"100000\r\n%s\r\n" % bytes(1 << 20) * 17
        for request, status in [
            (post + b"Content-Length: 16777217\r\n\r\n", b"413"),
            (post + b"Transfer-Encoding: chunked\r\n\r\n" + chunks, b"413"),
            (post + b"A: " + b"a" * 40000 + b"\r\n\r\n", b"431"),
            (post + b"Content-Length: 2\r\n\r\n{", b"408"),
            (post, b"408"),
            (b"hello\r\n\r\n", b"400"),
            (post + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n", b"100"),
        ]:
            with self.subTest(request=request[:70]), server.connect() as connection:
                connection.sendall(request)
                self.assertEqual(connection.recv(100).split()[1], status)

    def test_the_limit_on_connections(self):
        server = self.enterContext(Server("--max-connections", "2"))
        with server.connect(), server.connect(), server.connect() as third:
            self.assertIn(b" 503 ", third.recv(100))
        wait_until(lambda: server.run("ps").returncode == 0)

    def test_path_traversal_is_rejected(self):
        server = self.start_server()
        outside = server.store.parent / "outside.gguf"
        outside.write_bytes(get_weights("tiny-gemma3"))
        for name in (str(outside), "../outside.gguf", "a/../../b"):
            for path, body in [
                ("/api/generate", SHORT | {"model": name}),
                ("/api/create", {"model": "x", "from": name}),
                ("/api/create", {"model": name, "from": "tiny"}),
                ("/api/copy", {"source": "tiny", "destination": name}),
                ("/api/blobs/" + name, b"x"),
            ]:
                self.assertIn("error", server.fetch(path, body).get_last_record(), (path, body))
        self.assertEqual(len(server.fetch("/api/tags").get_last_record()["models"]), 1)


class Commands(ServerCase):
    def test_ps_and_stop(self):
        server = self.start_server()
        server.fetch("/api/generate", {"model": "tiny", "keep_alive": -1})
        self.assertRegex(server.run("ps").stdout, r"tiny:latest +\w{12} .* 100% CPU +2048 +forever")
        self.assertEqual(server.run("stop", "tiny").returncode, 0)
        self.assertNotIn("tiny", server.run("ps").stdout)
        wait_until(lambda: not server.get_runner_pids())
        self.assertIn("not found", server.run("stop", "nothing").stderr)


if __name__ == "__main__":
    unittest.main()
