// Reads a vocabulary from the tokenizer.* keys of a GGUF file.
#include <algorithm>
#include <deque>

#include "runtime/base/error.h"
#include "runtime/base/letter_case.h"
#include "runtime/formats/printable.h"
#include "runtime/text/gguf_keys.h"
#include "runtime/text/pre_tokenizer_names.h"
#include "runtime/text/tokenizer_json.h"

namespace temper {
namespace {

using gguf::make_tokenizer_key;
using Strings = std::vector<std::string_view>;

class Reader {
 public:
  explicit Reader(const Metadata& metadata) : metadata_(metadata) {}

  Vocabulary read_vocabulary() && {
    vocabulary_.owners = {std::make_shared<Metadata>(metadata_)};
    read_tokens();
    const auto model = metadata_.get<std::string_view>(make_tokenizer_key("model"));
    if (model != "gpt2" && model != "llama" && model != "bert") {
      throw_unsupported("model", fmt::format("'{}'", make_printable(model)));
    }
    if (!metadata_.get_or<std::vector<int64_t>>(make_tokenizer_key("suppress_tokens"), {})
             .empty()) {
      throw_unsupported("suppress_tokens", "suppressing tokens during sampling");
    }
    if (const auto json = metadata_.find<std::string_view>(gguf::kPipelineKey)) {
      read_stored_pipeline(*json);
    } else {
      read_standard_pipeline(model);
    }
    if (model == "gpt2") read_byte_level_merges();
    if (model == "llama") read_merges_or_scores();
    return std::move(vocabulary_);
  }

 private:
  [[noreturn]] void throw_unsupported(std::string_view name, std::string_view feature) const {
    fail(ErrorCode::unsupported, "{}: key '{}': {} is not supported", metadata_.get_source(),
         make_tokenizer_key(name), feature);
  }

  bool get_flag(std::string_view name, bool fallback) const {
    return metadata_.get_or<bool>(make_tokenizer_key(name), fallback);
  }

  // Returns the list `name`, which has an entry per token, or copies of `fallback` if it is
  // missing.
  template <class T>
  std::vector<T> read_per_token_list(std::string_view name, T fallback) const {
    const std::string key = make_tokenizer_key(name);
    const auto values =
        metadata_.get_or<std::vector<T>>(key, std::vector<T>(listed_token_count_, fallback));
    if (values.size() != listed_token_count_) {
      metadata_.throw_invalid(
          key, fmt::format("has {} entries for {} tokens", values.size(), listed_token_count_));
    }
    return values;
  }

  std::vector<Token> read_token_ids(std::string_view name) const {
    const std::string key = make_tokenizer_key(name);
    std::vector<Token> ids;
    for (const int64_t id : metadata_.get_or<std::vector<int64_t>>(key, {})) {
      if (id == -1 || id == UINT32_MAX) continue;  // Writers use these values for "no token".
      if (static_cast<uint64_t>(id) >= vocabulary_.tokens.size()) {
        metadata_.throw_invalid(
            key, fmt::format("is {}, but there are {} tokens", id, vocabulary_.tokens.size()));
      }
      ids.push_back(static_cast<Token>(id));
    }
    return ids;
  }

  TokenKind parse_token_kind(int64_t kind, std::string_view key) const {
    if (kind < 0 || kind > static_cast<int64_t>(TokenKind::byte)) {
      metadata_.throw_invalid(key, fmt::format("contains the unknown type {}", kind));
    }
    return kind == 0 ? TokenKind::unused : static_cast<TokenKind>(kind);
  }

  void read_tokens() {
    vocabulary_.tokens = metadata_.get<Strings>(make_tokenizer_key("tokens"));
    listed_token_count_ = vocabulary_.tokens.size();
    const std::string key = make_tokenizer_key("token_type");
    for (const int64_t kind : read_per_token_list<int64_t>("token_type", 1)) {
      vocabulary_.kinds.push_back(parse_token_kind(kind, key));
    }
  }

  // Returns the id in the first of the keys `names` that exists, or else the token with
  // `default_text`, if that is not empty.
  std::optional<Token> find_token(const Strings& names, std::string_view default_text) const {
    for (const std::string_view name : names) {
      if (const auto ids = read_token_ids(name); !ids.empty()) return ids.front();
    }
    if (default_text.empty()) return std::nullopt;
    const auto found = std::ranges::find(vocabulary_.tokens, default_text);
    if (found == vocabulary_.tokens.end()) return std::nullopt;
    return static_cast<Token>(found - vocabulary_.tokens.begin());
  }

  struct DefaultTexts {
    std::string_view bos;
    std::string_view eos;
    std::string_view unknown;
  };

  void read_special_tokens(const DefaultTexts& defaults) {
    SpecialTokens& special = vocabulary_.special;
    const bool is_word_piece = vocabulary_.algorithm == Vocabulary::Algorithm::word_piece;
    special.bos = find_token(
        is_word_piece ? Strings{"cls_token_id", "bos_token_id"} : Strings{"bos_token_id"},
        defaults.bos);
    special.eos = find_token(
        is_word_piece ? Strings{"seperator_token_id", "separator_token_id", "eos_token_id"}
                      : Strings{"eos_token_id"},
        defaults.eos);
    vocabulary_.unknown = find_token({"unknown_token_id"}, defaults.unknown);
    special.add_bos = get_flag("add_bos_token", special.add_bos);
    special.add_eos = get_flag("add_eos_token", false);
    for (const std::string_view name :
         {"eot_token_id", "eom_token_id", "eos_token_ids", "fim_pad_token_id", "fim_rep_token_id",
          "fim_sep_token_id"}) {
      for (const Token id : read_token_ids(name)) special.stop_tokens.push_back(id);
    }
  }

  void decode_word_pieces() {
    const auto texts = std::make_shared<std::deque<std::string>>();
    vocabulary_.owners.push_back(texts);
    for (size_t id = 0; id < listed_token_count_; ++id) {
      if (vocabulary_.kinds[id] != TokenKind::normal) continue;
      vocabulary_.tokens[id] = texts->emplace_back(
          gguf::decode_word_piece(vocabulary_.tokens[id], vocabulary_.continuation_prefix));
    }
  }

  // Reads the `json` under kPipelineKey.
  void read_stored_pipeline(std::string_view json) {
    const auto document = std::make_shared<const JsonDocument>(
        json, fmt::format("{}: {}", metadata_.get_source(), gguf::kPipelineKey));
    vocabulary_.owners.push_back(document);
    const Json root = document->get_root();
    check_known_keys(root, {"normalizer", "pre_tokenizer", "model", "added_tokens",
                            "model_token_count", "named_tokens", "token_overrides"});
    vocabulary_.pipeline = read_pipeline(root);
    read_model_options(root["model"], vocabulary_);
    if (vocabulary_.algorithm == Vocabulary::Algorithm::word_piece) decode_word_pieces();
    for (const Json token : root["token_overrides"]) {
      vocabulary_.set_token(read_token_id(token["id"]), token["content"].get_string(),
                            parse_token_kind(token["type"].get_integer(), gguf::kPipelineKey));
    }
    const int64_t token_count = std::ssize(vocabulary_.tokens);
    vocabulary_.model_token_count = read_token_id(root["model_token_count"], token_count + 1);
    for (const Json token : root["added_tokens"]) {
      vocabulary_.added_tokens.push_back(read_added_token_flags(token, true));
      vocabulary_.added_tokens.back().id = read_token_id(token["id"], token_count);
    }
    for (const Json token : root["named_tokens"]) {
      vocabulary_.special.named_tokens[std::string(token.get_key())] = token.get_string();
    }
    read_special_tokens({});
  }

  // Builds the pipeline that llama.cpp uses for the tokenizer `model`.
  void read_standard_pipeline(std::string_view model) {
    const std::string scheme_key = make_tokenizer_key("metaspace.prepend_scheme");
    const auto scheme = metadata_.get_or<std::string_view>(scheme_key, "never");
    if (scheme != "never" && scheme != "always" && (scheme != "first" || model != "llama")) {
      throw_unsupported("metaspace.prepend_scheme", fmt::format("'{}'", make_printable(scheme)));
    }
    if (get_flag("normalizer.nfc", false)) {
      vocabulary_.pipeline.normalizer.push_back({NormalizerStep::Kind::nfc});
    }
    if (model == "gpt2") {
      apply_named_pre_tokenizer(metadata_, vocabulary_);
      read_special_tokens({});
    } else if (model == "llama") {
      read_sentence_piece_pipeline(scheme == "first");
    } else {
      read_bert_pipeline();
    }
    // GGUF has no key for Phi-3's `rstrip`, so llama.cpp recognizes the model by its name.
    const std::string model_name =
        to_lower_case(metadata_.get_or<std::string_view>("general.name", ""));
    const bool is_phi3 = std::ranges::any_of(Strings{"phi-3", "phi3", "phi 3"}, [&](auto part) {
      return model_name.find(part) != std::string::npos;
    });
    for (Token id = 0; const TokenKind kind : vocabulary_.kinds) {
      if (kind >= TokenKind::unknown && kind <= TokenKind::user_defined) {
        const std::string_view text = vocabulary_.tokens[id];
        vocabulary_.added_tokens.push_back(
            {.id = id,
             .rstrip = is_phi3 && text != "<unk>" && text != "<s>" && text != "<|endoftext|>"});
      }
      ++id;
    }
    SpecialTokens& special = vocabulary_.special;
    special.add_bos_to_chat = special.add_bos;
    for (const auto& [name, id] :
         {std::pair{"bos_token", special.bos}, {"eos_token", special.eos}}) {
      special.named_tokens[name] = id ? vocabulary_.tokens[*id] : "";
    }
  }

  void read_sentence_piece_pipeline(bool is_prefix_only_first) {
    const bool is_gemma =
        metadata_.get_or<std::string_view>("general.architecture", "").starts_with("gemma");
    const bool add_space_prefix = get_flag("add_space_prefix", !is_gemma);
    PreTokenizerStep metaspace = {PreTokenizerStep::Kind::metaspace};
    if (add_space_prefix && is_prefix_only_first) {
      metaspace.prepend_scheme = PrependScheme::first;
    } else if (add_space_prefix) {
      vocabulary_.pipeline.normalizer.push_back(
          {.kind = NormalizerStep::Kind::prepend, .content = std::string(kSpaceMark)});
    }
    vocabulary_.pipeline.pre_tokenizer = {metaspace};
    vocabulary_.special.add_bos = true;
    read_special_tokens({"<s>", "</s>", "<unk>"});
  }

  void read_bert_pipeline() {
    NormalizerStep normalizer = {NormalizerStep::Kind::bert};
    normalizer.lowercase = get_flag("normalizer.lowercase", true);
    normalizer.strip_accents = get_flag("normalizer.strip_accents", normalizer.lowercase);
    vocabulary_.pipeline.normalizer.push_back(normalizer);
    vocabulary_.pipeline.pre_tokenizer = {{PreTokenizerStep::Kind::bert}};
    vocabulary_.algorithm = Vocabulary::Algorithm::word_piece;
    read_special_tokens({"[CLS]", "[SEP]", "[UNK]"});
    // llama.cpp adds both whatever the keys say.
    vocabulary_.special.add_bos = vocabulary_.special.add_eos = true;
    decode_word_pieces();
  }

  void read_byte_level_merges() {
    const std::string key = make_tokenizer_key("merges");
    const auto merges = metadata_.get<Strings>(key);
    vocabulary_.merges.reserve(merges.size());
    for (const std::string_view merge : merges) {
      const size_t space = merge.find(' ', 1);
      if (space == std::string_view::npos) {
        metadata_.throw_invalid(
            key, fmt::format("contains '{}', which is not a pair", make_printable(merge)));
      }
      vocabulary_.merges.push_back({merge.substr(0, space), merge.substr(space + 1)});
    }
  }

  void read_merges_or_scores() {
    const auto values = metadata_.find<std::vector<int64_t>>(gguf::kMergesKey);
    if (!values) {
      vocabulary_.scores = read_per_token_list<double>("scores", 0);
      vocabulary_.scores.resize(vocabulary_.tokens.size());
      return;
    }
    vocabulary_.merges.reserve(values->size() / 2);
    for (size_t index = 0; index < values->size(); index += 2) {
      const auto id = static_cast<size_t>((*values)[index]);
      const auto left_size =
          index + 1 < values->size() ? static_cast<size_t>((*values)[index + 1]) : SIZE_MAX;
      if (id >= vocabulary_.tokens.size() || left_size > vocabulary_.tokens[id].size()) {
        metadata_.throw_invalid(gguf::kMergesKey,
                                fmt::format("has an invalid merge at index {}", index));
      }
      const std::string_view merged = vocabulary_.tokens[id];
      vocabulary_.merges.push_back({merged.substr(0, left_size), merged.substr(left_size)});
    }
  }

  const Metadata& metadata_;
  Vocabulary vocabulary_;
  size_t listed_token_count_ = 0;  // In tokenizer.ggml.tokens. Token overrides may add more.
};

}  // namespace

Vocabulary read_gguf_vocabulary(const Metadata& metadata) {
  return Reader(metadata).read_vocabulary();
}

}  // namespace temper
