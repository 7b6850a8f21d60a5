#include "runtime/text/pre_tokenizer_names.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/formats/printable.h"
#include "runtime/text/gguf_keys.h"

namespace temper {
namespace {

constexpr std::string_view kNameKey = "tokenizer.ggml.pre";

struct Family {
  std::vector<std::string_view> names;  // The first is the one that Temper writes.
  std::vector<std::string> patterns;
  bool ignore_merges = false;
  bool add_bos = false;
};

std::vector<Family> make_families() {
  const std::string gpt2(kByteLevelPattern);
  const std::string contraction = R"((?i:'s|'t|'re|'ve|'m|'ll|'d))";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto make_uncased_pattern = [&](const std::string& digits) {
    return contraction + "|" + lead + R"(\p{L}+|)" + digits + R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)" +
           spaces;
  };
  const auto make_cased_pattern = [&](const std::string& suffix, const std::string& digits) {
    return lead + upper + "*" + lower + "+" + suffix + "|" + lead + upper + "+" + lower + "*" +
           suffix + "|" + digits + R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + spaces;
  };
  const std::string llama3 = make_uncased_pattern(R"(\p{N}{1,3})");
  const std::string deepseek_words =
      R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+)"
      R"(| ?[\p{P}\p{S}]+[\r\n]*)";
  return {
      {{"gpt-2", "phi-2", "mpt", "olmo", "jais", "roberta-bpe"}, {gpt2}},
      {{"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone"}, {R"(\p{N})", gpt2}},
      {{"llama-bpe", "llama3", "llama-v3", "falcon3"}, {llama3}, true, true},
      {{"dbrx", "smaug-bpe", "chatglm-bpe"}, {llama3}},
      {{"glm4"}, {llama3}, true},
      {{"qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"}, {make_uncased_pattern(R"(\p{N})")}},
      {{"tekken", "pixtral"}, {make_cased_pattern("", R"(\p{N})")}, true, true},
      {{"gpt-4o", "llama4"}, {make_cased_pattern(contraction + "?", R"(\p{N}{1,3})")}},
      {{"deepseek-v3"},
       {R"(\p{N}{1,3})", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", deepseek_words + spaces}},
  };
}

std::optional<Family> find_family(std::string_view name) {
  for (Family& family : make_families()) {
    if (std::ranges::count(family.names, name) > 0) return std::move(family);
  }
  return std::nullopt;
}

// Returns the first name of each family, for messages.
std::string list_family_names() {
  std::vector<std::string_view> names;
  for (const Family& family : make_families()) names.push_back(family.names.front());
  return fmt::format("{}", fmt::join(names, ", "));
}

bool selects_pre_tokenizer_by_name(const ModelFile& model) {
  const Metadata& metadata = model.get_metadata();
  return model.get_format() == ModelFormat::gguf && !metadata.contains(gguf::kPipelineKey) &&
         metadata.get_or<std::string_view>(gguf::make_tokenizer_key("model"), "") == "gpt2";
}

// Returns the name in `metadata`. Early converters and Ollama's omitted it, so it is inferred for
// the vocabularies that can be recognized.
std::optional<std::string_view> resolve_name(const Metadata& metadata) {
  const auto name = metadata.get_or<std::string_view>(kNameKey, "");
  const auto architecture = metadata.get_or<std::string_view>("general.architecture", "");
  if (architecture == "gptoss") return "gpt-4o";  // As in Ollama, whose file names another.
  if (!name.empty() && name != "default") return name;
  if (architecture.starts_with("qwen")) return "qwen2";
  if (architecture == "gpt-oss") return "gpt-4o";
  constexpr size_t kLlama3Bos = 128'000;
  const auto tokens =
      metadata.get_or<std::vector<std::string_view>>(gguf::make_tokenizer_key("tokens"), {});
  if (tokens.size() > kLlama3Bos && tokens[kLlama3Bos] == "<|begin_of_text|>") return "llama-bpe";
  return std::nullopt;
}

// Returns the regular expressions at which `steps` split, or nullopt if they do anything else that
// changes the word boundaries.
std::optional<std::vector<std::string>> get_split_patterns(
    const std::vector<PreTokenizerStep>& steps) {
  std::vector<std::string> patterns;
  for (const PreTokenizerStep& step : steps) {
    if (step.kind == PreTokenizerStep::Kind::byte_level) {
      if (step.use_builtin_split) patterns.emplace_back(kByteLevelPattern);
      continue;
    }
    // The named patterns match every character, so keeping only the matches drops nothing.
    const bool keeps_matches = step.behavior == SplitBehavior::isolated ||
                               (step.behavior == SplitBehavior::removed && step.invert);
    if (step.kind != PreTokenizerStep::Kind::split || !keeps_matches) return std::nullopt;
    patterns.push_back(step.pattern.text);
  }
  return patterns;
}

}  // namespace

void check_pre_tokenizer_name(std::string_view name) {
  if (!name.empty() && !find_family(name)) {
    fail(ErrorCode::invalid_argument, "--pre-tokenizer is '{}'; use one of {}",
         make_printable(name), list_family_names());
  }
}

bool needs_pre_tokenizer(const ModelFile& model) {
  return selects_pre_tokenizer_by_name(model) && !resolve_name(model.get_metadata());
}

void set_pre_tokenizer(ModelFile& model, std::string_view name) {
  if (name.empty()) return;
  check_pre_tokenizer_name(name);
  if (!selects_pre_tokenizer_by_name(model)) {
    fail(ErrorCode::invalid_argument,
         "{}: --pre-tokenizer does not apply, because this model's files define its tokenizer "
         "completely",
         model.get_name());
  }
  model.get_mutable_metadata().set(std::string(kNameKey), std::string(name));
}

void apply_named_pre_tokenizer(const Metadata& metadata, Vocabulary& vocabulary) {
  const std::optional<std::string_view> name = resolve_name(metadata);
  const std::optional<Family> family = find_family(name.value_or(""));
  if (!family) {
    fail(ErrorCode::unsupported,
         "{}: key '{}' {}. Name the one that the model was trained with by --pre-tokenizer NAME "
         "({}); `temper create` stores it in the model",
         metadata.get_source(), kNameKey,
         name ? fmt::format("names the unknown pre-tokenizer '{}'", make_printable(*name))
              : "names no pre-tokenizer, and the vocabulary is not recognized",
         list_family_names());
  }
  std::vector<PreTokenizerStep>& steps = vocabulary.pipeline.pre_tokenizer;
  for (const std::string& pattern : family->patterns) {
    steps.push_back({PreTokenizerStep::Kind::split, {pattern}});
  }
  steps.push_back({PreTokenizerStep::Kind::byte_level});
  vocabulary.ignore_merges = family->ignore_merges;
  vocabulary.special.add_bos = family->add_bos;
}

std::optional<std::string_view> find_pre_tokenizer_name(const Vocabulary& vocabulary) {
  const auto patterns = get_split_patterns(vocabulary.pipeline.pre_tokenizer);
  std::optional<std::string_view> name;
  for (const Family& family : make_families()) {
    if (family.patterns != patterns) continue;
    name = family.names.front();
    if (family.ignore_merges == vocabulary.ignore_merges) break;
  }
  return name;
}

}  // namespace temper
