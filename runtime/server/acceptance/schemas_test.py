"""Replies of random weights to generated schemas must validate with the `jsonschema` package.

$SCHEMA_COUNT and $SCHEMA_SEED select the sample.
"""

import collections
import concurrent.futures
import json
import os
import random
import unittest

from jsonschema import Draft202012Validator as Validator
from serving import Server, make_synthetic_weights

NAMES = ["a", "ab", "b", "", "é", 'q"', "a b", "line\n"]
VALUES = [None, True, 0, -3, 2.5, "", "a", "é\t", [1], {"a": None}]
ATOMS = [
    "a",
    r"\d",
    r"\w",
    r"\W",
    r"\S",
    r"\s",
    ".",
    "[^a-z]",
    r"[\d.-]",
    '"',
    r"\\",
    "é",
    "(ab|c)",
]
FORMATS = ["date", "time", "date-time", "email", "uuid", "ipv4", "ipv6", "uri", "duration"]


class SchemaGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def select_keywords(self, **keywords):
        return {name: value for name, value in keywords.items() if self.random.random() < 0.35}

    def select_counts(self, noun):
        low = self.random.randint(0, 2)
        high = low + self.random.choice([0, 1, 2, 4, 9, 12])
        return self.select_keywords(**{"min" + noun: low, "max" + noun: high})

    def make_number(self, _depth):
        choose = self.random.choice
        low = choose([0, 1, -1, 7, -120, 0.5, -2.25, 1e-7, 999.99, 2**53 + 1, -1e20])
        high = low + choose([0, 1, 0.01, 9, 250, 1e6])
        bounds = self.select_keywords(
            minimum=low, maximum=high, exclusiveMinimum=low - 1, exclusiveMaximum=high + 0.5
        )
        if self.random.random() < 0.2 and abs(low) < 1e9:
            bounds["multipleOf"] = choose([2, 3, 7, 10, 0.5])
        return {"type": choose(["integer", "number"]), **bounds}

    def make_string(self, _depth):
        choose = self.random.choice
        if self.random.random() < 0.2:
            return {"type": "string", "format": choose(FORMATS)}
        atoms = (
            choose(ATOMS) + choose(["", "", "?", "+", "*", "{2}", "{1,3}", "{0,9}"])
            for _ in range(2)
        )
        pattern = choose(["^", "^", ""]) + "".join(atoms) + choose(["$", "$", "", "$|^x$"])
        return (
            {"type": "string"}
            | self.select_keywords(pattern=pattern)
            | self.select_counts("Length")
        )

    def make_listed(self, _depth):
        return self.random.choice(
            [
                {"enum": self.random.sample(VALUES, 3)},
                {"const": self.random.choice(VALUES)},
                {"type": ["boolean", "null"]},
                {"type": "string", "enum": VALUES, "minLength": 1},
                {},
            ]
        )

    def make_array(self, depth):
        schema = {"type": "array", "items": self.make_schema(depth + 1)}
        if self.random.random() < 0.15:
            schema |= {"items": {"enum": self.random.sample(VALUES, 4)}, "uniqueItems": True}
        else:
            schema |= self.select_keywords(prefixItems=[self.make_schema(depth + 1), True])
        return schema | self.select_counts("Items")

    def make_object(self, depth):
        names = self.random.sample(NAMES, self.random.randint(0, 3))
        schema = {"type": "object", "properties": {n: self.make_schema(depth + 1) for n in names}}
        schema["required"] = [name for name in [*names, "z"] if self.random.random() < 0.5]
        extra = self.random.choice([False, True, self.make_schema(depth + 2)])
        if not names and not schema["required"]:
            schema |= self.select_keywords(
                propertyNames={"maxLength": 2}, patternProperties={"^a": {"type": "null"}}
            )
        return (
            schema
            | self.select_keywords(additionalProperties=extra)
            | self.select_counts("Properties")
        )

    def make_combination(self, depth):
        first, second = (self.make_schema(depth + 1) for _ in range(2))
        make_similar = self.random.choice([self.make_object, self.make_number, self.make_array])
        return self.random.choice(
            [
                {"anyOf": [first, second]},
                {"oneOf": [first, second]},
                {"allOf": [make_similar(depth + 1), make_similar(depth + 1)]},
                make_similar(depth + 1) | {"anyOf": [make_similar(depth + 1), first]},
                {"$ref": "#/$defs/list"},
            ]
        )

    def make_schema(self, depth):
        makers = [self.make_number, self.make_string, self.make_listed]
        if depth < 3:
            makers += [self.make_array, self.make_object, self.make_object, self.make_combination]
        return self.random.choice(makers)(depth)

    def make_root(self):
        properties = {"value": self.make_schema(3), "next": {"$ref": "#/$defs/list"}}
        return self.make_schema(0) | {
            "$defs": {"list": {"type": "object", "properties": properties}}
        }


class SchemaTest(unittest.TestCase):
    def check_schema(self, server, seed):
        """Returns the outcome of the request for schema number `seed`."""
        schema = SchemaGenerator(seed).make_root()
        # The byte tokens that end a string or a container are favored, so that most replies end.
        biases = {str(3 + ord(character)): 3 for character in "]}"} | {str(3 + ord('"')): 5}
        request = {
            "model": "tiny",
            "messages": [{"role": "user", "content": "hello"}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
            "logit_bias": {token: 20 * bias for token, bias in biases.items()},
            **{"temperature": 20, "top_k": 0, "top_p": 1, "seed": seed, "max_tokens": 400},
        }
        response = server.fetch("/v1/chat/completions", request)
        record = response.get_last_record()
        if response.status != 200:
            message = record["error"]["message"]
            self.assertRegex(message, "cannot be enforced|no value satisfies", schema)
            return "unenforceable" if "enforced" in message else "unsatisfiable"
        (choice,) = record["choices"]
        if choice["finish_reason"] == "stop":
            text = choice["message"]["content"]
            validator = Validator(schema, format_checker=Validator.FORMAT_CHECKER)
            self.assertTrue(validator.is_valid(json.loads(text)), f"{seed}: {text} for {schema}")
        return choice["finish_reason"]

    def test_completed_replies_validate(self):
        count = int(os.environ.get("SCHEMA_COUNT", "1000"))
        first = int(os.environ.get("SCHEMA_SEED", "0"))
        with Server() as server, concurrent.futures.ThreadPoolExecutor(4) as pool:
            server.create("tiny", make_synthetic_weights("tiny-llama"))
            seeds = range(first, first + count)
            outcomes = collections.Counter(pool.map(lambda s: self.check_schema(server, s), seeds))
        print(dict(outcomes))
        self.assertGreater(outcomes["stop"], 0.7 * count)


if __name__ == "__main__":
    unittest.main()
