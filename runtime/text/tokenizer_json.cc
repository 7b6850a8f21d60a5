#include "runtime/text/tokenizer_json.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"

namespace temper {
namespace {

using NormalizerKind = NormalizerStep::Kind;
using PreTokenizerKind = PreTokenizerStep::Kind;

constexpr size_t kMaxStepCount = 16;

// Each in the order of its enumerators.
constexpr auto kNormalizerTypes =
    std::to_array<std::string_view>({"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents",
                                     "Strip", "Prepend", "Replace", "BertNormalizer"});
constexpr auto kPreTokenizerTypes =
    std::to_array<std::string_view>({"Split", "ByteLevel", "Metaspace", "BertPreTokenizer"});
constexpr auto kSplitBehaviors = std::to_array<std::string_view>(
    {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"});
constexpr auto kPrependSchemes = std::to_array<std::string_view>({"never", "first", "always"});

// Returns the enumerator whose entry in `names` is `name`. An error names the key of `context`.
template <class Enum>
Enum parse_enum(std::span<const std::string_view> names, std::string_view name, Json context) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) throw_unsupported_key(context, name);
  return static_cast<Enum>(found - names.begin());
}

template <class Enum>
std::string_view get_enum_name(std::span<const std::string_view> names, Enum value) {
  return names[static_cast<size_t>(value)];
}

PatternSource read_pattern(Json pattern) {
  check_known_keys(pattern, {"Regex", "String"});
  const bool is_regex = !pattern["Regex"].is_null();
  return {std::string(pattern[is_regex ? "Regex" : "String"].get_string()), is_regex};
}

JsonObjectText write_pattern(const PatternSource& pattern) {
  return {{pattern.is_regex ? "Regex" : "String", pattern.text}};
}

SplitBehavior read_behavior(Json behavior) {
  return parse_enum<SplitBehavior>(kSplitBehaviors, behavior.get_string_or("Isolated"), behavior);
}

NormalizerStep read_normalizer_step(Json json) {
  NormalizerStep step = {
      parse_enum<NormalizerKind>(kNormalizerTypes, json["type"].get_string(), json)};
  if (step.kind == NormalizerKind::strip) {
    check_known_keys(json, {"type", "strip_left", "strip_right"});
    step.strip_left = json["strip_left"].get_boolean();
    step.strip_right = json["strip_right"].get_boolean();
  } else if (step.kind == NormalizerKind::prepend) {
    check_known_keys(json, {"type", "prepend"});
    step.content = json["prepend"].get_string();
  } else if (step.kind == NormalizerKind::replace) {
    check_known_keys(json, {"type", "pattern", "content"});
    step.pattern = read_pattern(json["pattern"]);
    step.content = json["content"].get_string();
  } else if (step.kind == NormalizerKind::bert) {
    check_known_keys(json,
                     {"type", "clean_text", "handle_chinese_chars", "strip_accents", "lowercase"});
    step.clean_text = json["clean_text"].get_boolean_or(true);
    step.handle_chinese_chars = json["handle_chinese_chars"].get_boolean_or(true);
    step.lowercase = json["lowercase"].get_boolean_or(true);
    step.strip_accents = json["strip_accents"].get_boolean_or(step.lowercase);
  } else {
    check_known_keys(json, {"type"});
  }
  return step;
}

JsonObjectText write_normalizer_step(const NormalizerStep& step) {
  JsonObjectText json = {{"type", get_enum_name(kNormalizerTypes, step.kind)}};
  if (step.kind == NormalizerKind::strip) {
    json.add_member("strip_left", step.strip_left).add_member("strip_right", step.strip_right);
  } else if (step.kind == NormalizerKind::prepend) {
    json.add_member("prepend", step.content);
  } else if (step.kind == NormalizerKind::replace) {
    json.add_member("pattern", write_pattern(step.pattern)).add_member("content", step.content);
  } else if (step.kind == NormalizerKind::bert) {
    json.add_member("clean_text", step.clean_text)
        .add_member("handle_chinese_chars", step.handle_chinese_chars)
        .add_member("strip_accents", step.strip_accents)
        .add_member("lowercase", step.lowercase);
  }
  return json;
}

// Returns the Split step that is equivalent to `json`, if its `type` is a special case of Split.
std::optional<PreTokenizerStep> read_split_equivalent(Json json, std::string_view type) {
  const auto make_split = [](std::string regex, SplitBehavior behavior, bool invert = false) {
    return PreTokenizerStep{PreTokenizerKind::split, {std::move(regex)}, behavior, invert};
  };
  if (type == "Digits") {
    check_known_keys(json, {"type", "individual_digits"});
    const bool is_individual = json["individual_digits"].get_boolean_or(false);
    return make_split(is_individual ? R"(\p{N})" : R"(\p{N}+)", SplitBehavior::isolated);
  }
  if (type == "Punctuation") {
    check_known_keys(json, {"type", "behavior"});
    return make_split(R"([!-/:-@\[-`{-~\p{P}])", read_behavior(json["behavior"]));
  }
  if (type == "CharDelimiterSplit") {
    check_known_keys(json, {"type", "delimiter"});
    return PreTokenizerStep{PreTokenizerKind::split,
                            {std::string(json["delimiter"].get_string()), false},
                            SplitBehavior::removed};
  }
  if (type != "Whitespace" && type != "WhitespaceSplit") return std::nullopt;
  check_known_keys(json, {"type"});
  if (type == "WhitespaceSplit") return make_split(R"(\s+)", SplitBehavior::removed);
  // Rust's \w includes the two join controls.
  return make_split(R"([\w\x{200c}\x{200d}]+|[^\w\x{200c}\x{200d}\s]+)", SplitBehavior::removed,
                    true);
}

PreTokenizerStep read_pre_tokenizer_step(Json json) {
  const std::string_view type = json["type"].get_string();
  if (auto split = read_split_equivalent(json, type)) return *std::move(split);
  PreTokenizerStep step = {parse_enum<PreTokenizerKind>(kPreTokenizerTypes, type, json)};
  switch (step.kind) {
    case PreTokenizerKind::split:
      check_known_keys(json, {"type", "pattern", "behavior", "invert"});
      step.pattern = read_pattern(json["pattern"]);
      step.behavior = read_behavior(json["behavior"]);
      step.invert = json["invert"].get_boolean_or(false);
      break;
    case PreTokenizerKind::byte_level:
      check_known_keys(json, {"type", "add_prefix_space", "use_regex", "trim_offsets"});
      step.use_builtin_split = json["use_regex"].get_boolean_or(true);
      if (json["add_prefix_space"].get_boolean_or(true))
        step.prepend_scheme = PrependScheme::always;
      break;
    case PreTokenizerKind::metaspace:
      check_known_keys(
          json, {"type", "replacement", "str_rep", "prepend_scheme", "add_prefix_space", "split"});
      if (json["replacement"].get_string() != kSpaceMark) {
        throw_unsupported_key(json["replacement"], "a character other than U+2581");
      }
      step.use_builtin_split = json["split"].get_boolean_or(true);
      if (json["add_prefix_space"].get_boolean_or(true)) {
        const Json scheme = json["prepend_scheme"];
        step.prepend_scheme =
            parse_enum<PrependScheme>(kPrependSchemes, scheme.get_string_or("always"), scheme);
      }
      break;
    case PreTokenizerKind::bert: check_known_keys(json, {"type"}); break;
  }
  return step;
}

JsonObjectText write_pre_tokenizer_step(const PreTokenizerStep& step) {
  JsonObjectText json = {{"type", get_enum_name(kPreTokenizerTypes, step.kind)}};
  switch (step.kind) {
    case PreTokenizerKind::split:
      return json.add_member("pattern", write_pattern(step.pattern))
          .add_member("behavior", get_enum_name(kSplitBehaviors, step.behavior))
          .add_member("invert", step.invert);
    case PreTokenizerKind::byte_level:
      return json.add_member("add_prefix_space", step.prepend_scheme == PrependScheme::always)
          .add_member("use_regex", step.use_builtin_split);
    case PreTokenizerKind::metaspace:
      return json.add_member("replacement", kSpaceMark)
          .add_member("prepend_scheme", get_enum_name(kPrependSchemes, step.prepend_scheme))
          .add_member("split", step.use_builtin_split);
    case PreTokenizerKind::bert: break;
  }
  return json;
}

template <class Step>
JsonObjectText write_sequence(std::string_view list_key, const std::vector<Step>& steps,
                              JsonObjectText (*write_step)(const Step&)) {
  std::vector<JsonText> items;
  items.reserve(steps.size());
  for (const Step& step : steps) items.push_back(write_step(step));
  return {{"type", "Sequence"}, {list_key, JsonText::make_array(items)}};
}

void read_bpe_options(Json model, Vocabulary& vocabulary) {
  check_known_keys(model,
                   {"type", "vocab", "merges", "unk_token", "byte_fallback", "dropout", "fuse_unk",
                    "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"});
  for (const std::string_view key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[key].get_string_or("").empty())
      throw_unsupported_key(model[key], "BPE with affixes");
  }
  if (!model["dropout"].is_null() && model["dropout"].get_number() != 0) {
    throw_unsupported_key(model["dropout"], "randomized BPE");
  }
  vocabulary.algorithm = Vocabulary::Algorithm::bpe;
  vocabulary.ignore_merges = model["ignore_merges"].get_boolean_or(false);
  vocabulary.fuse_unknown = model["fuse_unk"].get_boolean_or(false);
}

void read_word_piece_options(Json model, Vocabulary& vocabulary) {
  check_known_keys(model, {"type", "vocab", "unk_token", "continuing_subword_prefix",
                           "max_input_chars_per_word"});
  vocabulary.algorithm = Vocabulary::Algorithm::word_piece;
  vocabulary.continuation_prefix = model["continuing_subword_prefix"].get_string_or("##");
  if (const Json length = model["max_input_chars_per_word"]; !length.is_null()) {
    if (length.get_integer() < 0) length.throw_invalid("is negative");
    vocabulary.max_word_length = static_cast<size_t>(length.get_integer());
  }
}

}  // namespace

void throw_unsupported_key(Json value, std::string_view feature) {
  fail(ErrorCode::unsupported, "{}: key '{}': {} is not supported", value.get_source(),
       make_printable(value.get_key()), make_printable(feature));
}

void check_known_keys(Json object, std::initializer_list<std::string_view> known_keys) {
  for (const Json member : object) {
    if (std::ranges::count(known_keys, member.get_key()) == 0) {
      throw_unsupported_key(member, "this option");
    }
  }
}

std::vector<Json> get_steps(Json stage, std::string_view list_key) {
  if (stage.is_null()) return {};
  if (stage["type"].get_string() != "Sequence") return {stage};
  check_known_keys(stage, {"type", list_key});
  std::vector<Json> steps;
  for (const Json child : stage[list_key]) {
    for (const Json step : get_steps(child, list_key)) steps.push_back(step);
    if (steps.size() > kMaxStepCount) {
      stage.throw_invalid(fmt::format("has more than {} steps", kMaxStepCount));
    }
  }
  return steps;
}

Token read_token_id(Json value, int64_t token_count) {
  const int64_t id = value.get_integer();
  if (id < 0 || id >= token_count) {
    value.throw_invalid(fmt::format("has the id {}; the limit is {}", id, token_count));
  }
  return static_cast<Token>(id);
}

Pipeline read_pipeline(Json root) {
  Pipeline pipeline;
  for (const Json step : get_steps(root["normalizer"], "normalizers")) {
    pipeline.normalizer.push_back(read_normalizer_step(step));
  }
  for (const Json step : get_steps(root["pre_tokenizer"], "pretokenizers")) {
    if (pipeline.is_byte_level()) throw_unsupported_key(step, "a step after ByteLevel");
    pipeline.pre_tokenizer.push_back(read_pre_tokenizer_step(step));
    if (std::ranges::count(pipeline.pre_tokenizer, PreTokenizerKind::metaspace,
                           &PreTokenizerStep::kind) > 1) {
      throw_unsupported_key(step, "a second Metaspace step");
    }
  }
  return pipeline;
}

void write_pipeline(const Pipeline& pipeline, JsonObjectText& root) {
  root.add_member("normalizer",
                  write_sequence("normalizers", pipeline.normalizer, write_normalizer_step));
  root.add_member("pre_tokenizer", write_sequence("pretokenizers", pipeline.pre_tokenizer,
                                                  write_pre_tokenizer_step));
}

void read_model_options(Json model, Vocabulary& vocabulary) {
  // Old files have no type.
  const std::string_view type =
      model["type"].get_string_or(model["merges"].is_null() ? "WordPiece" : "BPE");
  if (type == "BPE") return read_bpe_options(model, vocabulary);
  if (type != "WordPiece") throw_unsupported_key(model, type);
  if (vocabulary.pipeline.is_byte_level()) throw_unsupported_key(model, "WordPiece with ByteLevel");
  read_word_piece_options(model, vocabulary);
}

JsonObjectText write_model_options(const Vocabulary& vocabulary) {
  if (vocabulary.algorithm == Vocabulary::Algorithm::word_piece) {
    return {{"type", "WordPiece"},
            {"continuing_subword_prefix", vocabulary.continuation_prefix},
            {"max_input_chars_per_word", vocabulary.max_word_length}};
  }
  return {{"type", "BPE"},
          {"ignore_merges", vocabulary.ignore_merges},
          {"fuse_unk", vocabulary.fuse_unknown}};
}

AddedToken read_added_token_flags(Json token, bool is_special) {
  // "control" marks the tokens to escape in messages, which is done for every special token.
  check_known_keys(token, {"id", "content", "special", "lstrip", "rstrip", "single_word",
                           "normalized", "control", "__type"});
  return {.lstrip = token["lstrip"].get_boolean_or(false),
          .rstrip = token["rstrip"].get_boolean_or(false),
          .single_word = token["single_word"].get_boolean_or(false),
          .normalized = token["normalized"].get_boolean_or(!is_special)};
}

JsonObjectText write_added_token(const AddedToken& token) {
  JsonObjectText json = {{"id", token.id}};
  for (const auto& [key, is_set] : {std::pair{"lstrip", token.lstrip},
                                    {"rstrip", token.rstrip},
                                    {"single_word", token.single_word},
                                    {"normalized", token.normalized}}) {
    if (is_set) json.add_member(key, true);
  }
  return json;
}

}  // namespace temper
