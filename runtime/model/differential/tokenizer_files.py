"""Seeded tokenizer.json and tokenizer.model files, made from the options of upstream."""

import functools
import io
from random import Random
from typing import Any

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

SPACE_MARK = "\u2581"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLIT_PATTERNS = [
    QWEN_PATTERN,
    QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
    r"\p{N}{1,3}",
    r"\s+",
    r"\w+",
    r"[\p{P}$+<=>^~|]+",
    r"\s+$",
    r"(?=(\d{3})+(?!\d))",
    r" ?[^(\s|[.,!?])]+",
]
SPLIT_BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]

# Vocabularies are trained on the first list. The second has characters that they do not contain.
WORDS = (
    "the The then there HELLO hello world token tokens it's DON'T 1 12 2024 1234567 3.14 , . !? -- "
    "(a) # ## _ $5 caf\u00e9 cafe\u0301 \u00c9T\u00c9 \u4e2d\u6587 \u041c\u0438\u0440 \ufb01n"
).split(" ")
RARE_WORDS = (
    "\u0130z \u03a3\u039f\u03a3 \ud55c\uae00 \u1112\u1161\u11ab \U0001f600 \u00bd \uff21\uff11 "
    "a\u0323\u0307 a\u0307\u0323 \u0915\u093f \u200b \u200d \x00 \x1f \ufffd \u180e \u00ad \u2019 "
    f"\u0663 {SPACE_MARK} {'x' * 120} \u212b"
).split(" ")
SEPARATORS = [" "] * 8 + [""] * 3 + ["  ", "   ", "\n", "\n\n", " \n", "\t", "\r\n"]
SEPARATORS += ["\u00a0", "\u3000"]


def draw_text(random: Random, word_count: int, words: list[str]) -> str:
    """Return `word_count` of `words`, with random whitespace around each."""
    text = random.choice(["", "", "", " ", "\n"])
    return text + "".join(
        random.choice(words) + random.choice(SEPARATORS) for _ in range(word_count)
    )


def draw_normalizer(random: Random) -> Any:
    options = [
        normalizers.NFC(),
        normalizers.NFD(),
        normalizers.NFKC(),
        normalizers.NFKD(),
        normalizers.Lowercase(),
        normalizers.StripAccents(),
        normalizers.Strip(left=random.random() < 0.7, right=random.random() < 0.7),
        normalizers.Replace(Regex(" {2,}"), " "),
        normalizers.Replace("--", random.choice(["", "\u2014"])),
        normalizers.Prepend(" "),
        draw_bert_normalizer(random),
    ]
    return random.choice([*options, *options, normalizers.Nmt()])


def draw_bert_normalizer(random: Random) -> Any:
    return normalizers.BertNormalizer(
        clean_text=random.random() < 0.7,
        handle_chinese_chars=random.random() < 0.7,
        strip_accents=random.choice([None, False, True]),
        lowercase=random.random() < 0.5,
    )


def draw_splitter(random: Random) -> Any:
    behavior = random.choice(SPLIT_BEHAVIORS)
    invert = random.random() < 0.2
    options = [
        pre_tokenizers.Split(Regex(random.choice(SPLIT_PATTERNS[:2])), "isolated"),
        pre_tokenizers.Split(Regex(random.choice(SPLIT_PATTERNS)), behavior, invert),
        pre_tokenizers.Split(random.choice([" ", ".", "e"]), behavior, invert),
        pre_tokenizers.Digits(individual_digits=random.random() < 0.5),
        pre_tokenizers.Punctuation(behavior),
        pre_tokenizers.Whitespace(),
        pre_tokenizers.WhitespaceSplit(),
        pre_tokenizers.BertPreTokenizer(),
        pre_tokenizers.CharDelimiterSplit(random.choice(" ,")),
    ]
    unsupported = random.choice([pre_tokenizers.UnicodeScripts(), pre_tokenizers.FixedLength(4)])
    return random.choice([*options, *options, unsupported])


def draw_pipeline(random: Random, alphabet: str) -> tuple[list[Any], list[Any]]:
    """Return arbitrary normalizer and pre-tokenizer steps for a model with `alphabet`."""
    normalizer = [draw_normalizer(random) for _ in range(random.choice([0, 0, 1, 1, 2]))]
    splitters = [draw_splitter(random) for _ in range(random.choice([0, 0, 1, 1, 2]))]
    if alphabet == "bytes":
        add_prefix_space, use_regex = random.random() < 0.4, random.random() < 0.6
        splitters.append(pre_tokenizers.ByteLevel(add_prefix_space, use_regex=use_regex))
    elif alphabet == "word_pieces":
        normalizer += [draw_bert_normalizer(random)] * (random.random() < 0.7)
        splitters = splitters or [pre_tokenizers.BertPreTokenizer()]
    elif random.random() < 0.3:
        normalizer += [normalizers.Prepend(SPACE_MARK)] * (random.random() < 0.7)
        normalizer.append(normalizers.Replace(" ", SPACE_MARK))
    else:
        metaspace = pre_tokenizers.Metaspace(
            replacement=SPACE_MARK if random.random() < 0.95 else "_",
            prepend_scheme=random.choice(["never", "first", "always"]),
            split=random.random() < 0.5,
        )
        splitters.insert(random.randint(0, len(splitters)), metaspace)
    return normalizer, splitters


def draw_class_pipeline(random: Random, class_name: str) -> tuple[list[Any], list[Any]]:
    """Return the steps that the class `class_name` saves, for some values of its options."""
    is_set = random.random() < 0.5
    replace_spaces = normalizers.Replace(" ", SPACE_MARK)
    if class_name == "LlamaTokenizer" and is_set:
        return [normalizers.Prepend(SPACE_MARK), replace_spaces], []
    if class_name == "LlamaTokenizer":
        scheme = random.choice(["never", "first", "always"])
        return [], [pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)]
    if class_name == "GemmaTokenizer":
        return [replace_spaces], [pre_tokenizers.Split(" ", "merged_with_previous")]
    if class_name == "Qwen2Tokenizer":
        split = pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated")
        return [normalizers.NFC()], [split, pre_tokenizers.ByteLevel(is_set, use_regex=False)]
    if class_name == "GPT2Tokenizer":
        return [], [pre_tokenizers.ByteLevel(is_set)]
    return [normalizers.BertNormalizer(lowercase=is_set)], [pre_tokenizers.BertPreTokenizer()]


def draw_merges(random: Random, words: list[str], tokens: list[str]) -> list[tuple[str, str]]:
    """Return merges of adjacent symbols of `words`, and append their results to `tokens`."""
    symbol_lists = [list(word) for word in words if len(word) > 1]
    merges: dict[tuple[str, str], None] = {}
    for _ in range(6 * len(symbol_lists)):
        symbols = random.choice(symbol_lists)
        if len(symbols) > 1:
            index = random.randrange(len(symbols) - 1)
            left, right = symbols[index : index + 2]
            symbols[index : index + 2] = [left + right]
            merges[left, right] = None
    tokens += [left + right for left, right in merges]
    return list(merges)


def draw_model(
    random: Random, alphabet: str, words: list[str], tokens: list[str], vary: bool
) -> Any:
    """Return a model that covers `words` and starts with `tokens`, whose first is the unknown one.

    Unless `vary` is set, the model has the options that the tokenizer classes use.
    """

    def chance(probability: float) -> bool:
        return vary and random.random() < probability

    def number_tokens() -> dict[str, int]:
        return {text: index for index, text in enumerate(dict.fromkeys(tokens))}

    unknown, characters = tokens[0], sorted(set("".join(words)))
    if alphabet == "word_pieces":
        prefix = random.choice(["@@", ""]) if chance(0.2) else "##"
        tokens += [*characters, *(prefix + character for character in characters)]
        for word in words:
            index = random.randint(1, len(word))
            tokens += [word[:index], prefix + (word[index:] or word)]
        return models.WordPiece(
            number_tokens(),
            unk_token=unknown,
            continuing_subword_prefix=prefix,
            max_input_chars_per_word=random.choice([4, 200]) if chance(0.3) else 100,
        )
    is_byte_level = alphabet == "bytes"
    has_byte_fallback = not is_byte_level and not chance(0.4)
    if is_byte_level and not chance(0.15):
        characters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += BYTE_TOKENS * has_byte_fallback + characters
    merges = draw_merges(random, words, tokens)
    tokens += words[::3]  # Some are reachable only with ignore_merges.
    options: dict[str, Any] = {"unk_token": unknown} if is_byte_level == chance(0.3) else {}
    if chance(0.03):
        options["dropout"] = 0.1
    if chance(0.03):
        options["end_of_word_suffix"] = "</w>"
    return models.BPE(
        number_tokens(),
        merges,
        byte_fallback=has_byte_fallback,
        fuse_unk=is_byte_level == chance(0.5),
        ignore_merges=chance(0.4),
        **options,
    )


def draw_tokenizer(
    random: Random, alphabet: str, class_name: str | None, special_tokens: list[str]
) -> Tokenizer:
    """Return a tokenizer with no added tokens, whose vocabulary starts with `special_tokens`."""
    normalizer, splitters = (
        draw_class_pipeline(random, class_name) if class_name else draw_pipeline(random, alphabet)
    )
    tokenizer = Tokenizer(models.BPE())
    corpus = draw_text(random, 60, WORDS)
    if normalizer:
        tokenizer.normalizer = normalizers.Sequence(normalizer)
        corpus = tokenizer.normalizer.normalize_str(corpus)
    words = [corpus]
    if splitters:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
        words = [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(corpus)]
    # Short overlapping words give merges at every position.
    words = [word[start : start + 7] for word in words for start in range(0, len(word), 5)]
    tokenizer.model = draw_model(random, alphabet, words, list(special_tokens), not class_name)
    llama_steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = {
        "bytes": decoders.ByteLevel(),
        "characters": decoders.Sequence(llama_steps),
        "word_pieces": decoders.WordPiece(),
    }[alphabet]
    if not class_name and random.random() < 0.03:
        tokenizer.decoder = decoders.BPEDecoder()
    return tokenizer


def draw_sentence_piece_model(random: Random) -> bytes:
    """Return the contents of a tokenizer.model file."""
    unsupported = [
        ("model_type", "unigram"),
        ("normalization_rule_name", "nmt_nfkc"),
        ("remove_extra_whitespaces", True),
        ("treat_whitespace_as_suffix", True),
    ]
    return train_sentence_piece_model(
        ("add_dummy_prefix", random.random() < 0.7),
        ("user_defined_symbols", random.choice(["", "<tool>,(a)"])),
        ("control_symbols", random.choice(["", "<turn>"])),
        *[random.choice(unsupported)] * (random.random() < 0.15),
    )


@functools.cache
def train_sentence_piece_model(*options: tuple[str, object]) -> bytes:
    defaults = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    output = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(draw_text(Random(0), 400, WORDS).split("\n")),
        model_writer=output,
        vocab_size=400,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **(defaults | dict(options)),
    )
    return output.getvalue()
