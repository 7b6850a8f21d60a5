"""Variations of a model's tokenizer files and chat template, compared with AutoTokenizer."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizer_files import RARE_WORDS, WORDS, draw_sentence_piece_model, draw_text, draw_tokenizer
from tokenizers import AddedToken, Tokenizer, processors
from transformers import AutoTokenizer
from variation import InvalidVariation, Model, Variation, write_json

# For each class: its alphabet, its unknown, BOS and EOS tokens, and the values of its options.
CLASSES: dict[str, tuple[str, list[str], dict[str, list[object]]]] = {
    "LlamaTokenizer": (
        "characters",
        ["<unk>", "<s>", "</s>"],
        {"legacy": [False, True], "add_prefix_space": [None, False, True]},
    ),
    "GemmaTokenizer": ("characters", ["<unk>", "<bos>", "<eos>", "<pad>", "<mask>"], {}),
    "Qwen2Tokenizer": ("bytes", ["<|endoftext|>"] * 3, {"add_prefix_space": [False, True]}),
    "GPT2Tokenizer": ("bytes", ["<|endoftext|>"] * 3, {"add_prefix_space": [False, True]}),
    "BertTokenizer": (
        "word_pieces",
        ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"],
        {
            "do_lower_case": [False, True],
            "strip_accents": [None, False, True],
            "tokenize_chinese_chars": [False, True],
        },
    ),
}
COMMON_OPTIONS: dict[str, list[object]] = {
    "add_bos_token": [False, True],
    "add_eos_token": [False, False, True],
    "clean_up_tokenization_spaces": [False, True],
    "model_max_length": [8, 4096],
    "padding_side": ["left", "right"],
    "split_special_tokens": [*[False] * 15, True],
}
ADDED_TEXTS = [
    "<turn>",
    "<tool>",
    "<think>",
    "<Mixed>",
    "<think>x",
    "[a b]",
    "hello",
    "ken",
    "\u00e9!",
]
TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}",
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
    "{% for m in messages %}{{ unk_token }}{{ turn_token }}{{ m['content'] }}{{ pad_token }}"
    "{% endfor %}{{ 'go' if add_generation_prompt and bos_token is defined }}",
]
# Temper may reject a variation only by naming one of these, and only if the files contain it.
UNSUPPORTED_FEATURES = {
    '"Nmt"': "normalizers",
    '"UnicodeScripts"': "pretokenizers",
    '"FixedLength"': "pretokenizers",
    '"BPEDecoder"': "decoder",
    '"dropout": 0.1': "dropout",
    '"</w>"': "end_of_word_suffix",
    '"replacement": "_"': "replacement",
    "[.,!?]": "Regex",
    '"split_special_tokens": true': "split_special_tokens",
}
SENTENCE_PIECE_FIELDS = [
    "model_type",
    "precompiled_charsmap",
    "remove_extra_whitespaces",
    "treat_whitespace_as_suffix",
]


@dataclass
class Expectation:
    flags: list[str]  # Of `temper tokenize`.
    text: str
    output: str


def draw_token_flags(random: Random) -> dict[str, bool]:
    return {key: random.random() < 0.3 for key in ("lstrip", "rstrip", "single_word", "normalized")}


def draw_post_processor(random: Random, tokenizer: Tokenizer, bos: str, eos: str) -> Any:
    first, last = [(text, tokenizer.token_to_id(text)) for text in (bos, eos)]
    single = random.choice([[bos, "$A"], [bos, "$A", eos], ["$A", eos], ["$A"]])
    template = processors.TemplateProcessing(single=single, special_tokens=[first, last])
    return random.choice(
        [
            None,
            template,
            template,
            processors.Sequence([processors.ByteLevel(), template]),
            processors.BertProcessing(last, first),
            processors.RobertaProcessing(last, first),
        ]
    )


def write_tokenizer_json(
    random: Random, directory: Path, class_name: str | None, special_tokens: list[str]
) -> dict[int, dict[str, Any]]:
    """Write tokenizer.json, and return its added tokens and some more by id."""
    alphabets = ["bytes", "bytes", "characters", "characters", "word_pieces"]
    alphabet = CLASSES[class_name][0] if class_name else random.choice(alphabets)
    tokenizer = draw_tokenizer(random, alphabet, class_name, special_tokens)
    tokenizer.post_processor = draw_post_processor(random, tokenizer, *special_tokens[1:3])
    if random.random() < 0.1:
        tokenizer.enable_truncation(4)
    tokenizer.add_special_tokens(special_tokens[: random.choice([0, 3, 5, 5])])
    texts = random.sample(ADDED_TEXTS, random.randint(0, 5))
    saved_count = random.randint(0, len(texts))
    for index, text in enumerate([*texts, None]):
        if index == saved_count:
            tokenizer.save(str(directory / "tokenizer.json"))
        if text:
            is_special = text.startswith("<") and random.random() < 0.6
            tokenizer.add_tokens([AddedToken(text, special=is_special, **draw_token_flags(random))])
    return {id: token.__getstate__() for id, token in tokenizer.get_added_tokens_decoder().items()}


def draw_named_tokens(random: Random, special_tokens: list[str], is_map: bool) -> dict[str, Any]:
    """Return special tokens for tokenizer_config.json, or for special_tokens_map.json."""
    unknown, bos, eos = special_tokens[:3]
    choices: dict[str, list[str | None]] = {
        "unk_token": [unknown],
        "bos_token": [bos],
        "eos_token": [eos, eos, "<turn>"],
        "pad_token": [unknown, "<new_pad>", None],
    }
    tokens: dict[str, Any] = {}
    for name, texts in choices.items():
        text = random.choice(texts)
        if random.random() < 0.6:
            as_object = text is not None and random.random() < 0.3
            tag = {} if is_map else {"__type": "AddedToken"}
            tokens[name] = (
                {"content": text, **draw_token_flags(random), **tag} if as_object else text
            )
    if random.random() < 0.4:
        key = random.choice(["additional_special_tokens", "extra_special_tokens"])
        tokens[key] = random.sample(["<tool>", "<extra>", "<turn>"], random.randint(0, 2))
    if not is_map and random.random() < 0.2:
        tokens["turn_token"] = "<turn>"
    return tokens


def write_tokenizer_files(random: Random, directory: Path) -> str:
    """Write the tokenizer's files into `directory`, and return a model type that suits them."""
    has_json = random.random() < 0.85
    class_names = [None] * 6 + list(CLASSES) if has_json else [None, "LlamaTokenizer"]
    class_name = random.choice(class_names)
    _, special_tokens, class_options = CLASSES[class_name or "LlamaTokenizer"]
    options = COMMON_OPTIONS | class_options
    config = {
        key: random.choice(values) for key, values in options.items() if random.random() < 0.5
    }
    config |= draw_named_tokens(random, special_tokens, is_map=False)
    model_type = "qwen2" if class_name == "Qwen2Tokenizer" else "llama"
    if class_name:
        config["tokenizer_class"] = class_name + random.choice(["", "Fast"])
    elif random.random() < 0.5:
        config["tokenizer_class"] = random.choice(["PreTrainedTokenizerFast", "TokenizersBackend"])
    elif random.random() < 0.3:
        config["tokenizer_class"], model_type = "LlamaTokenizer", "mistral"

    if has_json:
        added_tokens = write_tokenizer_json(random, directory, class_name, special_tokens)
    else:
        (directory / "tokenizer.model").write_bytes(draw_sentence_piece_model(random))
        added_tokens = {1000: {"content": "<think>", "special": False, **draw_token_flags(random)}}
    if random.random() < 0.6:
        config["added_tokens_decoder"] = added_tokens
    if random.random() < 0.4:
        ids = {token["content"]: id for id, token in added_tokens.items()}
        write_json(directory / "added_tokens.json", ids)
    if random.random() < 0.4:
        named_tokens = draw_named_tokens(random, special_tokens, is_map=True)
        write_json(directory / "special_tokens_map.json", named_tokens)

    template, other_template = random.sample(TEMPLATES, 2)
    config["chat_template"] = random.choice(
        [template, [{"name": "rag", "template": "x"}, {"name": "default", "template": template}]]
    )
    if random.random() < 0.3:
        (directory / "chat_template.jinja").write_text(other_template)
    write_json(directory / "tokenizer_config.json", config)
    return model_type


def write_config(directory: Path, model_type: str, vocabulary_size: int) -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 64}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    others = {"model_type": model_type, "tie_word_embeddings": True, "sliding_window": None}
    write_json(directory / "config.json", {"vocab_size": vocabulary_size} | sizes | counts | others)


def write_weights(directory: Path, model_type: str, vocabulary_size: int) -> None:
    """Write constant weights for the model of write_config(), which `create` requires."""
    layer = "model.layers.0."
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (vocabulary_size, 32)}
    shapes |= {f"{layer}self_attn.{name}_proj.weight": (32, 32) for name in "qkvo"}
    shapes |= {f"{layer}mlp.{name}_proj.weight": (32, 32) for name in ("gate", "up", "down")}
    for name in ("model.norm", f"{layer}input_layernorm", f"{layer}post_attention_layernorm"):
        shapes[f"{name}.weight"] = (32,)
    if model_type == "qwen2":
        shapes |= {f"{layer}self_attn.{name}_proj.bias": (32,) for name in "qkv"}
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, directory / "model.safetensors")


def draw_expectations(random: Random, tokenizer: Any) -> Iterator[Expectation]:
    """Yield inputs for `temper tokenize`, with the outputs of the upstream `tokenizer`."""

    def expect_ids(flags: list[str], text: str, ids: list[int]) -> Expectation:
        return Expectation(flags, text, " ".join(map(str, ids)) + "\n")

    plain_words = WORDS + RARE_WORDS
    added_texts = [*ADDED_TEXTS, *tokenizer.get_added_vocab(), "<THINK>", "<extra>", "<new_pad>"]
    words = plain_words + 2 * sorted(added_texts)
    for word_count in (400, 3, 2):
        text = draw_text(random, word_count, words)
        yield expect_ids(["--special"], text, tokenizer.encode(text, add_special_tokens=False))
    text = draw_text(random, 100, plain_words + ADDED_TEXTS[-3:])
    ids = tokenizer.encode(text)
    yield expect_ids(["--prompt"], text, ids)

    messages = [
        {"role": role, "content": draw_text(random, 3, WORDS)}
        for role in ["user", "assistant", "user"][: random.randint(1, 3)]
    ]
    is_continued = messages[-1]["role"] == "assistant"
    chat = tokenizer.apply_chat_template(
        messages, add_generation_prompt=not is_continued, continue_final_message=is_continued
    )
    yield expect_ids(["--chat"], json.dumps(messages), chat["input_ids"])

    # Temper decodes a continuation, so both sides start after a first token that is not a space.
    backend = tokenizer.backend_tokenizer
    if type(backend.model).__name__ == "BPE":
        ids = [id for id in ids if id not in tokenizer.added_tokens_decoder]
        decoded = backend.decode([tokenizer.unk_token_id or 0, *ids], skip_special_tokens=False)
        start = len(backend.decode([tokenizer.unk_token_id or 0], skip_special_tokens=False))
        yield Expectation(["--decode"], " ".join(map(str, ids)), decoded[start:])


def describe_difference(expectation: Expectation, output: str) -> str:
    expected, actual = expectation.output.split(" "), output.split(" ")
    pairs = enumerate(zip(expected, actual, strict=False))
    index = next((index for index, (left, right) in pairs if left != right), len(actual) - 1)
    window = slice(max(index - 2, 0), index + 4)
    return (
        f"tokenize {expectation.flags[0]} of {expectation.text[:60]!a}: at index {index}, "
        f"expected {expected[window]!a}, got {actual[window]!a}"
    )


def make_variation(random: Random, directory: Path) -> Variation:
    model_type = write_tokenizer_files(random, directory)
    write_config(directory, model_type, 1)
    try:
        tokenizer = AutoTokenizer.from_pretrained(directory)
        expectations = list(draw_expectations(random, tokenizer))
    except Exception as error:
        raise InvalidVariation(error) from error
    # Embedding matrices are often padded, and sometimes miss the last added token.
    vocabulary_size = len(tokenizer) + random.choice([0, 0, 13, -1])
    write_config(directory, model_type, vocabulary_size)
    write_weights(directory, model_type, vocabulary_size)

    def compare(model: Model) -> list[str]:
        outputs = [model.run("tokenize", *item.flags, stdin=item.text) for item in expectations]
        return [
            describe_difference(expectation, output)
            for expectation, output in zip(expectations, outputs, strict=True)
            if output != expectation.output
        ]

    contents = "".join(path.read_text() for path in directory.glob("tokenizer*.json"))
    keys = [key for feature, key in UNSUPPORTED_FEATURES.items() if feature in contents]
    if (directory / "tokenizer.model").exists():
        keys += SENTENCE_PIECE_FIELDS
    return Variation(keys, compare)
