// Writes a vocabulary to the tokenizer.* keys of a GGUF file.
#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>

#include "runtime/text/gguf_keys.h"
#include "runtime/text/pre_tokenizer_names.h"
#include "runtime/text/tokenizer_json.h"

namespace temper {
namespace {

using gguf::make_tokenizer_key;

class Writer {
 public:
  Writer(const Vocabulary& vocabulary, int64_t row_count, Metadata& metadata)
      : vocabulary_(vocabulary), row_count_(static_cast<size_t>(row_count)), metadata_(metadata) {}

  void write_vocabulary() {
    write_tokens();
    write_special_tokens();
    if (is_word_piece()) {
      write_word_piece_keys();
    } else if (vocabulary_.pipeline.is_byte_level()) {
      write_byte_level_keys();
    } else {
      write_sentence_piece_keys();
    }
    if (find_normalizer_step(NormalizerStep::Kind::nfc) != nullptr) set_key("normalizer.nfc", true);
    write_stored_pipeline();
  }

 private:
  bool is_word_piece() const { return vocabulary_.algorithm == Vocabulary::Algorithm::word_piece; }

  template <class T>
  void set_key(std::string_view name, const T& value) {
    metadata_.set(make_tokenizer_key(name), value);
  }

  const NormalizerStep* find_normalizer_step(NormalizerStep::Kind kind) const {
    const std::vector<NormalizerStep>& steps = vocabulary_.pipeline.normalizer;
    const auto found = std::ranges::find(steps, kind, &NormalizerStep::kind);
    return found == steps.end() ? nullptr : &*found;
  }

  // Returns the text that tokenizer.ggml.tokens has for token `id`, or "" if it cannot have one.
  std::string encode_token_text(size_t id) const {
    const std::string_view text = vocabulary_.tokens[id];
    if (!is_word_piece() || vocabulary_.kinds[id] != TokenKind::normal) return std::string(text);
    const std::string_view prefix = vocabulary_.continuation_prefix;
    const bool is_continuation = !prefix.empty() && text.starts_with(prefix) && text != prefix;
    std::string encoded = is_continuation ? std::string(text.substr(prefix.size()))
                                          : std::string(kSpaceMark).append(text);
    return gguf::decode_word_piece(encoded, prefix) == text ? encoded : "";
  }

  void add_token_override(size_t id) {
    token_overrides_.push_back(JsonObjectText{{"id", id},
                                              {"content", vocabulary_.tokens[id]},
                                              {"type", static_cast<int>(vocabulary_.kinds[id])}});
  }

  // llama.cpp requires one token per row, and distinct texts. Any other token is an override.
  void write_tokens() {
    const size_t token_count = vocabulary_.tokens.size();
    std::vector<std::string> texts(row_count_);
    std::vector<int32_t> kinds(row_count_, static_cast<int32_t>(TokenKind::unused));
    boost::unordered_flat_set<std::string_view, std::hash<std::string_view>> used_texts;
    for (size_t id = 0; id < token_count; ++id) {
      if (vocabulary_.tokens[id].empty()) continue;
      if (id < row_count_) texts[id] = encode_token_text(id);
      if (id < row_count_ && !texts[id].empty() && used_texts.insert(texts[id]).second) {
        kinds[id] = static_cast<int32_t>(vocabulary_.kinds[id]);
      } else {
        if (id < row_count_) texts[id].clear();
        add_token_override(id);
      }
    }
    for (size_t id = 0; id < row_count_; ++id) {
      if (!texts[id].empty()) continue;
      texts[id] = fmt::format("[PAD{}]", id);
      while (used_texts.contains(texts[id])) texts[id] += '_';
    }
    set_key("tokens", texts);
    set_key("token_type", kinds);
  }

  void set_token_id(std::string_view name, std::optional<Token> id) {
    if (id) set_key(name, static_cast<uint32_t>(*id));
  }

  void write_special_tokens() {
    const SpecialTokens& special = vocabulary_.special;
    set_token_id("bos_token_id", special.bos);
    set_token_id("eos_token_id", special.eos);
    set_token_id("unknown_token_id", vocabulary_.unknown);
    set_key("add_bos_token", special.add_bos && special.bos);
    set_key("add_eos_token", special.add_eos && special.eos);
    if (!special.stop_tokens.empty()) set_key("eos_token_ids", special.stop_tokens);
  }

  void write_word_piece_keys() {
    const NormalizerStep* bert = find_normalizer_step(NormalizerStep::Kind::bert);
    set_key("model", std::string("bert"));
    set_key("normalizer.lowercase",
            (bert != nullptr && bert->lowercase) ||
                find_normalizer_step(NormalizerStep::Kind::lowercase) != nullptr);
    set_key("normalizer.strip_accents",
            (bert != nullptr && bert->strip_accents) ||
                find_normalizer_step(NormalizerStep::Kind::strip_accents) != nullptr);
    set_token_id("seperator_token_id", vocabulary_.special.eos);
  }

  void write_byte_level_keys() {
    std::vector<std::string> merges;
    merges.reserve(vocabulary_.merges.size());
    for (const auto& [left, right] : vocabulary_.merges) {
      // The byte-level alphabet has no space, so such a merge never applies.
      if (left.empty() || left.find(' ') != std::string_view::npos) continue;
      merges.push_back(fmt::format("{} {}", left, right));
    }
    set_key("model", std::string("gpt2"));
    set_key("merges", merges);
    // Without a name, llama.cpp loads the file and warns that its pre-tokenizer is a guess.
    if (const auto name = find_pre_tokenizer_name(vocabulary_)) set_key("pre", std::string(*name));
  }

  // Writes the merges, and returns scores under which llama.cpp approximates their order.
  std::vector<float> write_merges() {
    boost::unordered_flat_map<std::string_view, Token, std::hash<std::string_view>> id_by_text;
    for (Token id = 0; const std::string_view text : vocabulary_.tokens) id_by_text[text] = id++;
    const auto lowest_score = -static_cast<float>(vocabulary_.merges.size());
    std::vector<float> scores(vocabulary_.tokens.size(), lowest_score);
    std::vector<int32_t> values;
    std::string merged;
    for (const auto& [left, right] : vocabulary_.merges) {
      const auto found = id_by_text.find(merged.assign(left).append(right));
      if (found == id_by_text.end()) continue;
      const size_t rank = values.size() / 2;
      scores[found->second] = std::max(scores[found->second], -static_cast<float>(rank));
      values.insert(values.end(), {found->second, static_cast<int32_t>(left.size())});
    }
    metadata_.set(std::string(gguf::kMergesKey), values);
    return scores;
  }

  void write_sentence_piece_keys() {
    std::vector<float> scores =
        vocabulary_.scores.empty()
            ? write_merges()
            : std::vector<float>(vocabulary_.scores.begin(), vocabulary_.scores.end());
    scores.resize(row_count_);
    set_key("model", std::string("llama"));
    set_key("scores", scores);

    const std::vector<PreTokenizerStep>& steps = vocabulary_.pipeline.pre_tokenizer;
    const auto metaspace =
        std::ranges::find(steps, PreTokenizerStep::Kind::metaspace, &PreTokenizerStep::kind);
    PrependScheme scheme =
        metaspace == steps.end() ? PrependScheme::never : metaspace->prepend_scheme;
    if (find_normalizer_step(NormalizerStep::Kind::prepend) != nullptr) {
      scheme = PrependScheme::always;
    }
    set_key("add_space_prefix", scheme != PrependScheme::never);
    if (scheme == PrependScheme::first) set_key("metaspace.prepend_scheme", std::string("first"));
  }

  void write_stored_pipeline() {
    std::vector<JsonText> added_tokens;
    added_tokens.reserve(vocabulary_.added_tokens.size());
    for (const AddedToken& token : vocabulary_.added_tokens) {
      added_tokens.push_back(write_added_token(token));
    }
    JsonObjectText named_tokens;
    for (const auto& [name, text] : vocabulary_.special.named_tokens) {
      named_tokens.add_member(name, text);
    }
    const auto token_count = static_cast<Token>(vocabulary_.tokens.size());
    JsonObjectText root = {
        {"model", write_model_options(vocabulary_)},
        {"model_token_count", vocabulary_.model_token_count.value_or(token_count)},
        {"added_tokens", JsonText::make_array(added_tokens)},
        {"named_tokens", named_tokens},
        {"token_overrides", JsonText::make_array(token_overrides_)}};
    write_pipeline(vocabulary_.pipeline, root);
    metadata_.set(std::string(gguf::kPipelineKey), root.get_text());
  }

  const Vocabulary& vocabulary_;
  size_t row_count_;
  Metadata& metadata_;
  std::vector<JsonText> token_overrides_;
};

}  // namespace

void write_gguf_vocabulary(const Vocabulary& vocabulary, int64_t row_count, Metadata& metadata) {
  Writer(vocabulary, row_count, metadata).write_vocabulary();
}

}  // namespace temper
