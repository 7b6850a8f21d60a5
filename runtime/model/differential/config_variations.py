"""Model directories that vary config.json, generation_config.json and sentence-transformers files.

Each is a tiny model with random weights. transformers or sentence-transformers loads the directory
and gives the expected results.
"""

import json
import logging
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import sentence_transformers
import tokenizers
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from variation import InvalidVariation, Model, Variation, make_byte_tokenizer, write_json

Config = dict[str, Any]

CONTEXT_LENGTH = 64
# With an f32 KV cache, only the order of f32 sums differs from upstream.
TOLERANCE = 1e-3
RUN_FLAGS = ["--rig", "cpu", "--threads", "1", "--cache-type", "f32"]
PROMPT = "Pack my box with five dozen liquor jugs, please."
COMPLETION_LENGTH = 8
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
LAYER_TYPES = ["sliding_attention", "full_attention"]
SCALINGS: list[Config] = [
    {"rope_type": "default"},
    {"factor": 4.0},
    {"rope_type": "linear", "factor": 2.0},
    {"type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0},
    {"type": "yarn", "factor": 2.0, "beta_fast": 4.0, "beta_slow": 0.5},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5},
    {"rope_type": "yarn", "factor": 4.0, "truncate": False},
    {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 16},
]
# For each key, the values to draw from. Every architecture gets every key, because one that
# upstream ignores there must be ignored or rejected too.
CONFIG_OPTIONS: dict[str, list[Any]] = {
    "rope_theta": [100.0, 1e6],
    "rope_local_base_freq": [50.0],
    "original_max_position_embeddings": [16],
    "rms_norm_eps": [1e-5, 0.1],
    "layer_norm_eps": [0.1],
    "tie_word_embeddings": [True, False],
    "attention_bias": [True, False],
    "mlp_bias": [True],
    "head_dim": [8, 16, 32],
    "use_sliding_window": [True, False],
    "max_window_layers": [0, 1],
    "sliding_window_pattern": [1, 2, 3],
    "query_pre_attn_scalar": [4, 16],
    "final_logit_softcapping": [None, 1.0, 30.0],
    "pretraining_tp": [2],
    "attention_dropout": [0.5],
    "norm_topk_prob": [True, False],
    "swiglu_limit": [0.5],
    "swiglu_alpha": [1.0],
    "router_jitter_noise": [0.5],
}
EXPERT_TYPES = ["mixtral", "qwen3_moe", "gpt_oss"]
DECODER_TYPES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "phi3",
    *EXPERT_TYPES,
]
ENCODER_TYPES = ["bert", "nomic_bert"]
# Temper may reject these, so they are drawn less often.
RARE_CONFIG_OPTIONS: dict[str, list[Any]] = {
    "hidden_act": ["swish", "gelu", "relu"],
    "hidden_activation": ["gelu"],
    "attn_logit_softcapping": [1.0],
    "partial_rotary_factor": [1.0, 0.5],
    "is_causal": [True, False],
    "is_decoder": [True],
    "decoder_sparse_step": [1, 2],
    "mlp_only_layers": [[], [0]],
    "use_bidirectional_attention": [False, True],
}
GENERATION_OPTIONS: dict[str, list[Any]] = {
    "repetition_penalty": [1.0, 1.5, 0.5],
    "max_new_tokens": [3, 5],
    "temperature": [0.3, 2.0],
    "top_p": [0.5],
    "num_beams": [1],
    "use_cache": [False],
}
RARE_GENERATION_OPTIONS: dict[str, list[Any]] = {
    "num_beams": [3],
    "no_repeat_ngram_size": [1],
    "suppress_tokens": [[], list(range(200))],
    "bad_words_ids": [[[token] for token in range(200)]],
    "forced_eos_token_id": [7],
}
POOLING_CONFIGS: list[Config] = [
    {},
    {"pooling_mode": "cls"},
    {"pooling_mode": "lasttoken", "pooling_mode_mean_tokens": True},
    {"pooling_mode": ["mean"]},
    {"pooling_mode": "weightedmean"},
    {"pooling_mode_mean_tokens": True, "include_prompt": False},
    {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": False},
    {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    {"pooling_mode_lasttoken": True},
    {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
]


def draw_options(rng: random.Random, options: dict[str, list[Any]], probability: float) -> Config:
    return {
        key: rng.choice(values) for key, values in options.items() if rng.random() < probability
    }


def draw_rope_options(rng: random.Random, model_type: str) -> Config:
    """Returns RoPE settings in the layout of transformers 4, that of version 5, or both."""

    def draw_section() -> Config:
        extras: Config = {"rope_theta": [30.0, 5e4], "original_max_position_embeddings": [24, 32]}
        return draw_options(rng, extras, 0.5) | rng.choice(SCALINGS)

    options: Config = {}
    if rng.random() < 0.5:
        options["rope_scaling"] = draw_section()
    if rng.random() < 0.5:
        is_nested = model_type == "gemma3_text"
        options["rope_parameters"] = (
            {name: draw_section() for name in LAYER_TYPES} if is_nested else draw_section()
        )
    return options


def draw_config_options(rng: random.Random, model_type: str, layer_count: int) -> Config:
    options = draw_options(rng, CONFIG_OPTIONS, 0.25) | draw_options(rng, RARE_CONFIG_OPTIONS, 0.03)
    if model_type != "bert":
        options |= draw_rope_options(rng, model_type)
    if model_type == "phi3" and rng.random() < 0.6:
        # Both lists are equal, since upstream switches between them as a sequence grows.
        factors = [rng.uniform(1, 4) for _ in range(rng.choice([4, 8]))]
        options["partial_rotary_factor"] = len(factors) / 8
        options["rope_scaling"] = {"type": rng.choice(["longrope", "su"])} | dict.fromkeys(
            ["short_factor", "long_factor"], factors
        )
    if model_type == "gemma2":
        options |= draw_options(rng, {"attn_logit_softcapping": [None, 1.0]}, 0.6)
    if model_type in EXPERT_TYPES:
        options[rng.choice(["num_local_experts", "num_experts"])] = 4
        options |= {"num_experts_per_tok": rng.randint(1, 4), "moe_intermediate_size": 16}
    if model_type not in ("llama", *ENCODER_TYPES):
        options |= draw_options(rng, {"sliding_window": [None, 4, 9]}, 0.8)
        if rng.random() < 0.3:
            options["layer_types"] = rng.choices(LAYER_TYPES, k=layer_count)
    return options


def list_keys(value: Any) -> list[str]:
    """Returns the keys of a JSON object at every depth."""
    if not isinstance(value, dict):
        return []
    return [key for name, member in value.items() for key in (name, *list_keys(member))]


def write_weights(rng: random.Random, directory: Path, model_class: Any) -> None:
    """Writes the tensors that upstream expects for config.json. Matrices preserve magnitudes."""
    config = transformers.AutoConfig.from_pretrained(directory)
    with torch.device("meta"):
        model = model_class.from_config(config)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    tensors = {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        is_norm_weight = name.endswith("weight") and not config.model_type.startswith("gemma")
        tensors[name] = values / shape[-1] ** 0.5 if len(shape) > 1 else values / 4 + is_norm_weight
    if config.tie_word_embeddings and "lm_head.weight" in tensors:
        storage = rng.choice(["omitted", "copied", "distinct"])
        if storage == "omitted":
            del tensors["lm_head.weight"]
        elif storage == "copied":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if config.model_type == "bert" and rng.random() < 0.5:
        tensors["embeddings.position_ids"] = torch.arange(CONTEXT_LENGTH)[None]
    if config.model_type == "nomic_bert" or (
        config.model_type in EXPERT_TYPES and rng.random() < 0.7
    ):
        tensors = revert_weight_conversion(model, tensors)  # The names of the published files.
    tensors = {name: values.contiguous().clone() for name, values in tensors.items()}
    safetensors.torch.save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def write_model(rng: random.Random, directory: Path, model_type: str, options: Config) -> None:
    """Writes config.json with `options`, and a tokenizer that may add BOS and EOS."""
    tokenizer = make_byte_tokenizer()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    if model_type in ENCODER_TYPES:
        special = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=special
        )
    tokenizer.save(str(directory / "tokenizer.json"))
    config = SIZES | {
        "model_type": model_type,
        "vocab_size": tokenizer.get_vocab_size(),
        "num_key_value_heads": 2 if model_type in ENCODER_TYPES else rng.choice([1, 2]),
        "max_position_embeddings": CONTEXT_LENGTH,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    write_json(directory / "config.json", config | options)


def compare_vectors(label: str, actual: list[float], expected: torch.Tensor) -> list[str]:
    if len(actual) != len(expected):
        return [f"{label}: expected {len(expected)} values, got {len(actual)}"]
    error = float((torch.tensor(actual) - expected).norm() / expected.norm())
    return [] if error <= TOLERANCE else [f"{label}: the relative RMS error is {error:.2g}"]


def make_decoder_comparison(rng: random.Random, directory: Path) -> Callable[[Model], list[str]]:
    """Returns a comparison of the perplexity of PROMPT, and of its completion."""
    write_weights(rng, directory, transformers.AutoModelForCausalLM)
    upstream = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager"
    )
    prompt = torch.tensor([make_byte_tokenizer().encode(PROMPT).ids])
    first_scored = prompt.shape[1] // 2 + 1
    logits = upstream(prompt).logits[0, first_scored - 1 : -1]
    perplexity = torch.nn.functional.cross_entropy(logits, prompt[0, first_scored:]).exp()
    has_length = upstream.generation_config.max_new_tokens is not None
    length = {} if has_length else {"max_new_tokens": COMPLETION_LENGTH}
    completion = upstream.generate(prompt, **length)[0, prompt.shape[1] :].tolist()

    def compare(model: Model) -> list[str]:
        flags = [*RUN_FLAGS, "--json", "--context", str(CONTEXT_LENGTH)]
        measured = json.loads(model.run("perplexity", "-", *flags, stdin=PROMPT))["perplexity"]
        differences = compare_vectors("perplexity", [measured], perplexity[None])
        flags += [] if has_length else ["--max-tokens", str(COMPLETION_LENGTH)]
        tokens = json.loads(model.run("run", "--raw", PROMPT, *flags))["tokens"]
        if tokens != completion:
            differences.append(f"completion: expected {completion}, got {tokens}")
        return differences

    return compare


def write_sentence_transformers_files(rng: random.Random, directory: Path) -> Config:
    """Writes the files of a sentence-transformers model, and returns their options."""
    pooling_path = rng.choice(["1_Pooling", "pooler"])
    paths = {"Transformer": "", "Pooling": pooling_path}
    paths |= draw_options(rng, {"Normalize": ["2_Normalize"]}, 0.5)
    modules = [
        {"idx": index, "name": name, "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    write_json(directory / "modules.json", modules)
    model_options: Config = {"default_prompt_name": ["query", None], "truncate_dim": [8]}
    files: Config = {
        f"{pooling_path}/config.json": {"word_embedding_dimension": SIZES["hidden_size"]}
        | rng.choice(POOLING_CONFIGS),
        "sentence_bert_config.json": draw_options(rng, {"max_seq_length": [12, 20, None]}, 0.6),
        "config_sentence_transformers.json": {"prompts": {"query": "q: "}}
        | draw_options(rng, model_options, 0.4),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "</s>"}
        | draw_options(rng, {"model_max_length": [16, int(1e30)]}, 0.5),
    }
    (directory / pooling_path).mkdir()
    for name, options in files.items():
        write_json(directory / name, options)
    return files


def make_embedding_comparison(rng: random.Random, directory: Path) -> Callable[[Model], list[str]]:
    """Returns a comparison of the embeddings of a text within one window and of a longer one."""
    write_weights(rng, directory, transformers.AutoModel)
    upstream = sentence_transformers.SentenceTransformer(str(directory), device="cpu")
    has_normalization = len(upstream) == 3
    if has_normalization:
        del upstream[2]  # Temper normalizes after it has averaged the windows.
    prompt = upstream.prompts[upstream.default_prompt_name] if upstream.default_prompt_name else ""
    # Each character is one token.
    step = upstream.max_seq_length - len(upstream.tokenizer(prompt).input_ids)
    texts = [PROMPT[:5], PROMPT]
    expected = []
    for text in texts:
        windows = [text[start : start + step] for start in range(0, len(text), step)]
        vectors = upstream.encode(windows, convert_to_tensor=True)
        mean = torch.tensor([len(window) / len(text) for window in windows]) @ vectors
        expected.append(mean / mean.norm() if has_normalization else mean)

    def compare(model: Model) -> list[str]:
        flags = RUN_FLAGS + ([] if has_normalization else ["--no-normalize"])
        lines = model.run("embed", *texts, *flags).splitlines()
        return [
            difference
            for text, line, vector in zip(texts, lines, expected, strict=True)
            for difference in compare_vectors(f"embedding of {text!r}", json.loads(line), vector)
        ]

    return compare


def make_variation(rng: random.Random, directory: Path) -> Variation:
    is_embedding = rng.random() < 0.35
    model_type = rng.choice(ENCODER_TYPES if is_embedding and rng.random() < 0.6 else DECODER_TYPES)
    layer_count = rng.choice([1, 2, 3])
    options = draw_config_options(rng, model_type, layer_count)
    if is_embedding:
        varied = write_sentence_transformers_files(rng, directory)
    else:
        varied = draw_options(rng, RARE_GENERATION_OPTIONS, 0.03)
        varied = draw_options(rng, GENERATION_OPTIONS, 0.3) | varied
        # Both choices leave one candidate token, so that the completion is deterministic.
        varied |= rng.choice([{"do_sample": False}, {"do_sample": True, "top_k": 1}])
        if rng.random() < 0.8:
            write_json(directory / "generation_config.json", varied)
        else:
            options |= varied
    write_model(rng, directory, model_type, options | {"num_hidden_layers": layer_count})

    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    make_comparison = make_embedding_comparison if is_embedding else make_decoder_comparison
    try:
        with torch.no_grad():
            compare = make_comparison(rng, directory)
    except Exception as error:  # Upstream rejects a config with exceptions of many types.
        raise InvalidVariation(f"{type(error).__name__}: {error}") from error
    # Temper quotes the key that it rejects.
    return Variation([f"'{key}" for key in list_keys(options | varied)], compare)
