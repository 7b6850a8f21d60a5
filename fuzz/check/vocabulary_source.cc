#include "fuzz/check/vocabulary_source.h"

#include <fcntl.h>

#include "runtime/formats/gguf.h"
#include "runtime/formats/json_writer.h"
#include "runtime/text/vocabulary.h"

namespace temper::fuzz {
namespace {

using reference::Normalization;
using reference::TokenizerFamily;
using reference::TokenizerSpec;

// The values of tokenizer.ggml.token_type.
enum GgufTokenType : uint8_t {
  kNormal = 1,
  kUnknown = 2,
  kControl = 3,
  kUserDefined = 4,
  kByte = 6
};

void set_gguf_tokens(const TokenizerSpec& spec, Metadata& metadata) {
  std::vector<std::string> tokens = spec.tokens;
  std::vector<int32_t> types(tokens.size(), kNormal);
  if (spec.family == TokenizerFamily::sentence_piece) std::fill_n(types.begin(), 256, kByte);
  if (spec.family == TokenizerFamily::word_piece) {
    types.front() = kUnknown;
    for (std::string& token : std::span(tokens).subspan(1)) {
      token = token.starts_with("##") ? token.substr(2)
                                      : std::string(reference::kWordStartMark).append(token);
    }
  }
  for (const reference::AddedTokenSettings& added : spec.added_tokens) {
    tokens.push_back(added.content);
    types.push_back(added.is_special ? kControl : kUserDefined);
  }
  std::vector<float> scores(tokens.size());
  for (size_t id = 0; id < scores.size(); ++id) scores[id] = -static_cast<float>(id);
  metadata.set("tokenizer.ggml.tokens", tokens);
  metadata.set("tokenizer.ggml.token_type", types);
  metadata.set("tokenizer.ggml.scores", scores);
}

Metadata make_gguf_metadata(const TokenizerSpec& spec) {
  Metadata metadata("the case's vocabulary");
  const auto set = [&](const std::string& key, const auto& value) {
    metadata.set("tokenizer.ggml." + key, value);
  };
  set_gguf_tokens(spec, metadata);
  set("normalizer.nfc", spec.normalization == Normalization::nfc);
  if (spec.family == TokenizerFamily::word_piece) {
    set("model", std::string("bert"));
    set("normalizer.lowercase", spec.normalization == Normalization::lowercase);
  } else if (spec.family == TokenizerFamily::sentence_piece) {
    set("model", std::string("llama"));
    set("add_space_prefix", spec.adds_prefix_space);
  } else {
    constexpr std::array kPreTokenizerNames = {"gpt-2", "smollm", "llama-bpe", "qwen2"};
    set("model", std::string("gpt2"));
    set("pre", std::string(kPreTokenizerNames.at(static_cast<size_t>(spec.family))));
    std::vector<std::string> merges;
    merges.reserve(spec.merges.size());
    for (const auto& [left, right] : spec.merges)
      merges.push_back(fmt::format("{} {}", left, right));
    set("merges", merges);
  }
  return metadata;
}

JsonText write_normalizer(const TokenizerSpec& spec) {
  const bool is_word_piece = spec.family == TokenizerFamily::word_piece;
  const bool is_uncased = is_word_piece && spec.normalization == Normalization::lowercase;
  std::vector<JsonObjectText> steps;
  if (spec.normalization != Normalization::none && !is_uncased) {
    steps.push_back({{"type", get_name(spec.normalization)}});
  }
  if (is_word_piece) steps.push_back({{"type", "BertNormalizer"}, {"lowercase", is_uncased}});
  if (spec.family == TokenizerFamily::sentence_piece) {
    if (spec.adds_prefix_space) {
      steps.push_back({{"type", "Prepend"}, {"prepend", reference::kWordStartMark}});
    }
    steps.push_back({{"type", "Replace"},
                     {"pattern", JsonObjectText{{"String", " "}}},
                     {"content", reference::kWordStartMark}});
  }
  return JsonObjectText{{"type", "Sequence"}, {"normalizers", JsonText::make_array(steps)}};
}

JsonText write_pre_tokenizer(const TokenizerSpec& spec) {
  if (spec.family == TokenizerFamily::sentence_piece) return nullptr;
  if (spec.family == TokenizerFamily::word_piece) {
    return JsonObjectText{{"type", "BertPreTokenizer"}};
  }
  std::vector<JsonObjectText> steps;
  if (spec.family == TokenizerFamily::smollm) {
    steps.push_back({{"type", "Digits"}, {"individual_digits", true}});
  }
  const bool has_own_pattern =
      spec.family == TokenizerFamily::llama3 || spec.family == TokenizerFamily::qwen2;
  if (has_own_pattern) {
    const std::string pattern =
        std::string(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})") +
        (spec.family == TokenizerFamily::llama3 ? "{1,3}" : "") +
        R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
    steps.push_back({{"type", "Split"},
                     {"pattern", JsonObjectText{{"Regex", pattern}}},
                     {"behavior", "Isolated"}});
  }
  steps.push_back({{"type", "ByteLevel"},
                   {"add_prefix_space", spec.adds_prefix_space},
                   {"use_regex", !has_own_pattern}});
  return JsonObjectText{{"type", "Sequence"}, {"pretokenizers", JsonText::make_array(steps)}};
}

JsonText write_model(const TokenizerSpec& spec) {
  JsonObjectText ids;
  for (size_t id = 0; id < spec.tokens.size(); ++id) ids.add_member(spec.tokens[id], id);
  if (spec.family == TokenizerFamily::word_piece) {
    return JsonObjectText{
        {"type", "WordPiece"}, {"unk_token", reference::kUnknownWordPiece}, {"vocab", ids}};
  }
  std::vector<JsonText> merges;
  merges.reserve(spec.merges.size());
  // Older files have each merge as one string.
  const bool has_pairs = spec.merges.size() % 2 == 0;
  for (const auto& [left, right] : spec.merges) {
    merges.push_back(has_pairs ? JsonText::make_array({left, right})
                               : JsonText(fmt::format("{} {}", left, right)));
  }
  return JsonObjectText{{"type", "BPE"},
                        {"byte_fallback", spec.family == TokenizerFamily::sentence_piece},
                        {"ignore_merges", spec.family == TokenizerFamily::llama3},
                        {"vocab", ids},
                        {"merges", JsonText::make_array(merges)}};
}

std::string write_tokenizer_json(const TokenizerSpec& spec) {
  std::vector<JsonObjectText> added_tokens;
  const auto add_token = [&](size_t id, const reference::AddedTokenSettings& added) {
    added_tokens.push_back({{"id", id}, {"content", added.content}, {"normalized", false}});
    for (const auto& [name, flag] : kAddedTokenFlags)
      added_tokens.back().add_member(name, added.*flag);
  };
  if (spec.family == TokenizerFamily::word_piece) add_token(0, {spec.tokens.front(), true});
  for (size_t id = spec.tokens.size(); const auto& added : spec.added_tokens)
    add_token(id++, added);
  return JsonObjectText{{"added_tokens", JsonText::make_array(added_tokens)},
                        {"normalizer", write_normalizer(spec)},
                        {"pre_tokenizer", write_pre_tokenizer(spec)},
                        {"model", write_model(spec)}}
      .get_text();
}

}  // namespace

std::unique_ptr<const Tokenizer> load_runtime_tokenizer(const TokenizerSpec& spec,
                                                        VocabularySource source) {
  if (source == VocabularySource::gguf) {
    return load_tokenizer(ModelFile(ModelFormat::gguf, make_gguf_metadata(spec)));
  }
  const TemporaryDirectory directory;
  File(directory / "tokenizer.json", O_WRONLY | O_CREAT).write(write_tokenizer_json(spec));
  const ModelFile file(ModelFormat::hugging_face, Metadata(), directory.get_path());
  if (source == VocabularySource::json) return load_tokenizer(file);

  // An embedding matrix is often padded to a multiple of 8 rows.
  const auto row_count =
      static_cast<int64_t>(spec.tokens.size() + spec.added_tokens.size() + 7) / 8 * 8;
  Metadata metadata;
  write_gguf_vocabulary(read_hugging_face_vocabulary(file), row_count, metadata);
  write_gguf(directory / "model.gguf", ModelFile(ModelFormat::gguf, std::move(metadata)));
  return load_tokenizer(open_model_metadata(directory / "model.gguf"));
}

}  // namespace temper::fuzz
