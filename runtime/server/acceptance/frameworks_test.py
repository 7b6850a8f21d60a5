"""Each client and framework completes a tool round trip and a structured output."""

import unittest
from typing import Literal

import anthropic
import ollama
import openai
import pydantic
import pydantic_ai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from serving import Server, make_synthetic_weights
from tool_templates import (
    EAGER_GO_TEMPLATE,
    THINKING_TEMPLATE,
    make_echo_weights,
    replace_jinja_template,
)

QUESTION = [{"role": "user", "content": "Weather?"}]
# What the model says only if the last message is a tool's result.
ANSWER = "!!!"
MAX_TOKENS = 200


class Trip(pydantic.BaseModel):
    city: Literal["Paris", "Lima"]
    days: int = pydantic.Field(ge=1, le=9)


def get_weather(city: Literal["Paris", "Lima"]) -> str:
    """Returns the weather in a city."""
    return f"rain in {city}"


SCHEMA = pydantic.TypeAdapter(get_weather).json_schema()
FUNCTION = {"name": "get_weather", "description": "Gets the weather.", "parameters": SCHEMA}


class FrameworkTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        server = cls.enterClassContext(Server())
        cls.url = f"http://127.0.0.1:{server.port}"
        weights = make_synthetic_weights("tiny-gemma3")
        parameters = {"temperature": 0, "num_predict": MAX_TOKENS}
        server.create(
            "m", make_echo_weights(weights), template=EAGER_GO_TEMPLATE, parameters=parameters
        )
        server.create("thinker", replace_jinja_template(weights, THINKING_TEMPLATE))
        cls.openai = cls.enterClassContext(openai.OpenAI(base_url=cls.url + "/v1", api_key="-"))
        cls.anthropic = cls.enterClassContext(anthropic.Anthropic(base_url=cls.url, api_key="-"))

    def test_ollama(self):
        client = ollama.Client(self.url, trust_env=False)
        self.addCleanup(client.close)
        tools = [{"type": "function", "function": FUNCTION}]
        message = next(client.chat("m", QUESTION, tools=tools, stream=True)).message
        (call,) = message.tool_calls
        result = {"role": "tool", "content": get_weather(**call.function.arguments)}
        self.assertIn(
            ANSWER, client.chat("m", [*QUESTION, message, result], tools=tools).message.content
        )
        reply = client.chat("m", QUESTION, format=Trip.model_json_schema())
        Trip.model_validate_json(reply.message.content)

    def test_openai_chat_completions(self):
        completions = self.openai.chat.completions
        request = {
            "model": "m",
            "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
        }
        with completions.stream(messages=QUESTION, parallel_tool_calls=False, **request) as stream:
            message = stream.get_final_completion().choices[0].message
        (call,) = message.tool_calls
        weather = get_weather(**call.function.parsed_arguments)
        result = {"role": "tool", "tool_call_id": call.id, "content": weather}
        reply = completions.create(messages=[*QUESTION, message, result], **request)
        self.assertIn(ANSWER, reply.choices[0].message.content)
        reply = completions.parse(model="m", messages=QUESTION, response_format=Trip)
        self.assertIsInstance(reply.choices[0].message.parsed, Trip)

    def test_openai_responses(self):
        responses = self.openai.responses
        request = {"model": "m", "tools": [FUNCTION | {"type": "function", "strict": True}]}
        with responses.stream(input=QUESTION, parallel_tool_calls=False, **request) as stream:
            (call,) = stream.get_final_response().output
        weather = get_weather(**call.parsed_arguments)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": weather}
        reply = responses.create(input=[*QUESTION, call, result], **request)
        self.assertIn(ANSWER, reply.output_text)
        self.assertEqual(reply.status, "incomplete")
        with responses.stream(model="m", input="Where?", text_format=Trip) as stream:
            self.assertIsInstance(stream.get_final_response().output_parsed, Trip)
        *_, last = responses.create(model="thinker", input="a", max_output_tokens=4, stream=True)
        self.assertTrue(last.response.output[0].summary[0].text)

    def test_anthropic(self):
        messages = self.anthropic.messages
        request = {"model": "m", "tools": [{"name": "get_weather", "input_schema": SCHEMA}]}
        single = {"type": "auto", "disable_parallel_tool_use": True}
        with messages.stream(
            messages=QUESTION, tool_choice=single, max_tokens=MAX_TOKENS, **request
        ) as stream:
            message = stream.get_final_message()
        (call,) = message.content
        self.assertEqual(message.stop_reason, "tool_use")
        result = {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": get_weather(**call.input),
        }
        history = [
            *QUESTION,
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
        reply = messages.create(messages=history, max_tokens=8, **request)
        self.assertIn(ANSWER, reply.content[0].text)
        self.assertEqual(
            messages.count_tokens(messages=history, **request).input_tokens,
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
        )
        reply = messages.create(messages=history, max_tokens=8, stop_sequences=["!!"], **request)
        self.assertEqual((reply.stop_reason, reply.stop_sequence), ("stop_sequence", "!!"))
        output_config = {"format": {"type": "json_schema", "schema": Trip.model_json_schema()}}
        reply = messages.create(
            model="m", messages=QUESTION, max_tokens=MAX_TOKENS, output_config=output_config
        )
        Trip.model_validate_json(reply.content[0].text)
        with messages.stream(
            model="thinker", messages=QUESTION, max_tokens=4, thinking={"type": "adaptive"}
        ) as stream:
            self.assertTrue(stream.get_final_message().content[0].thinking)
        with self.assertRaises(anthropic.NotFoundError):
            messages.create(model="nothing", messages=QUESTION, max_tokens=1)

    def test_langchain(self):
        for model in (
            ChatOllama(model="m", base_url=self.url),
            ChatOpenAI(model="m", base_url=self.url + "/v1", api_key="-"),
        ):
            with self.subTest(type(model).__name__):
                weather_tool = tool(get_weather)
                agent = model.bind_tools([weather_tool])
                history = [HumanMessage("Weather?")]
                history.append(agent.invoke(history))
                history += [weather_tool.invoke(call) for call in history[-1].tool_calls]
                self.assertIn("rain in", history[-1].content)
                self.assertIn(ANSWER, agent.invoke(history).content)
                self.assertIsInstance(model.with_structured_output(Trip).invoke("Where?"), Trip)

    def test_pydantic_ai(self):
        for model_type in (OpenAIChatModel, OpenAIResponsesModel):
            with self.subTest(model_type.__name__):
                provider = OpenAIProvider(base_url=self.url + "/v1", api_key="-")
                model = model_type("m", provider=provider, settings={"parallel_tool_calls": False})
                result = pydantic_ai.Agent(model, tools=[get_weather]).run_sync("Weather?")
                self.assertIn("rain in", result.all_messages_json().decode())
                self.assertIn(ANSWER, result.output)
                for output_type in (Trip, pydantic_ai.NativeOutput(Trip)):
                    agent = pydantic_ai.Agent(model, output_type=output_type)
                    self.assertIsInstance(agent.run_sync("Where?").output, Trip)


if __name__ == "__main__":
    unittest.main()
