"""Structured output, tools, thinking and sampling fields, through each API."""

import json
import math
import unittest

from serving import Server, make_synthetic_weights
from tool_templates import (
    EAGER_GO_TEMPLATE,
    JINJA_TEMPLATES,
    THINKING_TEMPLATE,
    make_echo_weights,
    replace_jinja_template,
)

HELLO = [{"role": "user", "content": "hello"}]
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "Lima"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}
    for name in ("get", "get_all")
]
CHAT = "/v1/chat/completions"


class OutputTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(Server())
        cls.weights = make_synthetic_weights("tiny-gemma3")
        cls.server.create("tiny", cls.weights)
        cls.server.create("eager", make_echo_weights(cls.weights), template=EAGER_GO_TEMPLATE)
        cls.server.create("thinker", replace_jinja_template(cls.weights, THINKING_TEMPLATE))

    def post(self, path, **body):
        response = self.server.fetch(path, body)
        self.assertEqual(response.status, 200, response.body)
        return response.get_records()

    def chat(self, model="tiny", **body):
        defaults = {"messages": HELLO, "max_tokens": 300, "seed": 1}
        return self.post(CHAT, model=model, **defaults | body)[0]

    def assert_rejected(self, path, expected_text, **body):
        response = self.server.fetch(path, {"model": "tiny", "messages": HELLO} | body)
        self.assertEqual(response.status, 400, response.body)
        self.assertIn(expected_text, response.body.decode())

    def assert_valid(self, arguments):
        self.assertIn(arguments.pop("city"), ("Paris", "Lima"))
        self.assertIn(arguments.pop("days"), range(1, 10))
        self.assertEqual(arguments, {})

    def test_each_family_calls_the_chosen_tool(self):
        for family, source in JINJA_TEMPLATES.items():
            with self.subTest(family):
                self.server.create(family, replace_jinja_template(self.weights, source))
                choice = self.chat(
                    family, tools=TOOLS, tool_choice=TOOLS[1], reasoning_effort="none"
                )["choices"][0]
                self.assertEqual(choice["finish_reason"], "tool_calls")
                self.assertIsNone(choice["message"]["content"])
                (call,) = choice["message"]["tool_calls"]
                self.assertEqual(call["function"]["name"], "get_all")
                self.assert_valid(json.loads(call["function"]["arguments"]))

    def test_streamed_parallel_calls_equal_the_complete_ones(self):
        request = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 150, "temperature": 0}
        request["logit_bias"] = {str(3 + ord("<")): 10}  # The byte token that starts a call.
        calls = self.chat("eager", **request)["choices"][0]["message"]["tool_calls"]
        self.assertGreater(len(calls), 1)
        chunks = self.post(CHAT, model="eager", messages=HELLO, stream=True, **request)[:-2]
        streamed = [c for chunk in chunks for c in chunk["choices"][0]["delta"]["tool_calls"]]
        self.assertEqual([c["function"] for c in streamed], [c["function"] for c in calls])
        self.assertEqual([c["index"] for c in streamed], list(range(len(calls))))
        self.assertEqual(len({c["id"] for c in streamed}), len(calls))

    def test_tool_choice_none_prevents_a_call(self):
        request = {"tools": TOOLS, "temperature": 0, "parallel_tool_calls": False}
        self.assertEqual(self.chat("eager", **request)["choices"][0]["finish_reason"], "tool_calls")
        choice = self.chat("eager", tool_choice="none", max_tokens=20, **request)["choices"][0]
        self.assertNotIn("tool_calls", choice["message"])
        self.assertNotIn("<", choice["message"]["content"])

    def test_thinking_is_separate_and_can_be_disabled(self):
        request = {"model": "thinker", "messages": HELLO, "stream": False}
        request["options"] = {"num_predict": 99, "seed": 1}
        message = self.post("/api/chat", **request)[0]["message"]
        self.assertEqual((bool(message["thinking"]), message["content"]), (True, ""))
        message = self.post("/api/chat", think=False, format=PARAMETERS, **request)[0]["message"]
        self.assertNotIn("thinking", message)
        self.assert_valid(json.loads(message["content"]))
        self.assertEqual(
            self.post("/api/show", model="thinker")[0]["capabilities"],
            ["completion", "tools", "thinking"],
        )

    def test_stop_strings_do_not_cut_structured_output(self):
        response_format = {"type": "json_schema", "json_schema": {"schema": PARAMETERS}}
        choice = self.chat(response_format=response_format, stop=["}", "city"])["choices"][0]
        self.assert_valid(json.loads(choice["message"]["content"]))

    def test_stored_messages_keep_thinking_and_calls(self):
        call = {"id": "a", "function": {"index": 0, "name": "get", "arguments": {"days": 1}}}
        messages = [
            *HELLO,
            {"role": "assistant", "content": "", "thinking": "hm", "tool_calls": [call]},
            {"role": "tool", "content": "rain", "tool_name": "get", "tool_call_id": "a"},
        ]
        self.post("/api/create", model="stored", messages=messages, **{"from": "thinker"})
        self.assertEqual(self.post("/api/show", model="stored")[0]["messages"], messages)
        stored = self.chat("stored", max_tokens=1)
        sent = self.chat("thinker", messages=messages + HELLO, max_tokens=1)
        self.assertEqual(stored["usage"]["prompt_tokens"], sent["usage"]["prompt_tokens"])

    def test_logprobs_are_those_of_the_model(self):
        request = {"max_tokens": 5, "temperature": 0, "logprobs": True, "top_logprobs": 3}
        choice = self.chat(**request)["choices"][0]
        entries = choice["logprobs"]["content"]
        self.assertEqual("".join(e["token"] for e in entries), choice["message"]["content"])
        for entry in entries:
            values = [other["logprob"] for other in entry["top_logprobs"]]
            self.assertEqual(values, sorted(values, reverse=True))
            self.assertEqual((len(values), values[0]), (3, entry["logprob"]))
            self.assertLessEqual(sum(map(math.exp, values)), 1 + 1e-6)
        options = {"num_predict": 5, "temperature": 0}
        records = self.post(
            "/api/chat", model="tiny", messages=HELLO, options=options, logprobs=True
        )
        streamed = [entry["logprob"] for r in records for entry in r.get("logprobs", [])]
        self.assertEqual(streamed, [entry["logprob"] for entry in entries])

    def test_choices_differ_and_repeat_with_a_seed(self):
        request = {"n": 3, "max_tokens": 8, "temperature": 50}
        response = self.chat(**request)
        self.assertEqual(len({c["message"]["content"] for c in response["choices"]}), 3)
        self.assertEqual(response["choices"], self.chat(**request)["choices"])
        single = self.chat(max_tokens=1)["usage"]
        self.assertEqual(response["usage"]["prompt_tokens"], single["prompt_tokens"])

    def test_suffix_reaches_the_template(self):
        request = {"model": "tiny", "stream": False, "options": {"num_predict": 1, "seed": 1}}
        template = "{{ if .Suffix }}{{ .Suffix }}|{{ end }}{{ .Prompt }}"
        filled = self.post("/api/generate", prompt="a", suffix="b", template=template, **request)
        plain = self.post("/api/generate", prompt="b|a", template=template, **request)
        self.assertEqual(filled[0]["context"], plain[0]["context"])

    def test_unenforceable_requests_name_the_cause(self):
        for schema, expected_text in [
            ({"not": {}}, "'not'"),
            ({"items": {"type": "string"}, "uniqueItems": True}, "'uniqueItems'"),
            ({"pattern": "(?=a)"}, "'pattern'"),
            ({"multipleOf": 0.1}, "'multipleOf'"),
            ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "'oneOf'"),
            ({"$ref": "other.json"}, "'$ref'"),
            ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no value satisfies"),
        ]:
            with self.subTest(schema):
                self.assert_rejected("/api/chat", expected_text, format=schema)
        self.assert_rejected("/api/chat", "does not support tools", tools=TOOLS)
        self.assert_rejected(CHAT, "not in tools", tools=TOOLS[:1], tool_choice=TOOLS[1])
        self.assert_rejected(CHAT, "logit_bias", logit_bias={"99999": 1})
        image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
        self.assert_rejected("/v1/messages", "image", messages=image)
        self.assert_rejected("/v1/responses", "image", messages=None, input=image)

    def test_run_command_takes_format_and_think(self):
        command = ("run", "thinker", "hi", "--rig", "cpu", "--threads", "1", "--seed", "1")
        result = self.server.run(*command, "--think=false", "--format", json.dumps(PARAMETERS))
        self.assert_valid(json.loads(result.stdout))
        result = self.server.run(*command, "--think", "-n", "5")
        self.assertEqual((result.stdout, bool(result.stderr)), ("\n", True))


if __name__ == "__main__":
    unittest.main()
